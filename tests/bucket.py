"""A stand-in for Cloud Storage: etils, Orbax and TensorStore see gs://, and a folder holds it."""

import functools
import os
from pathlib import Path

import fsspec
import pytest
from etils.epath import backend, gpath
from orbax.checkpoint._src.path import gcs_utils

from srwm_smt import storage


class Bucket(fsspec.AbstractFileSystem):
    """Like the real one it cannot append, and an object appears whole."""

    protocol, cachable = ("gs", "gcs"), False

    def __init__(self, root, **_):
        super().__init__()
        self.root = root

    def local(self, path):
        return self.root / self._strip_protocol(path)

    def info(self, path, **_):
        kind = "directory" if self.local(path).is_dir() else "file"
        size = self.local(path).stat().st_size
        return {"name": self._strip_protocol(path), "size": size, "type": kind}

    def ls(self, path, detail=False, **_):
        names = [str(x.relative_to(self.root)) for x in self.local(path).iterdir()]
        return [self.info(name) for name in names] if detail else names

    def makedirs(self, path, exist_ok=False):
        self.local(path).mkdir(parents=True, exist_ok=True)

    def mkdir(self, path, **_):
        self.makedirs(path)

    def mv(self, source, destination, **_):
        self.local(source).rename(self.local(destination))

    def rm_file(self, path):
        (Path.rmdir if self.local(path).is_dir() else Path.unlink)(self.local(path))

    def _open(self, path, mode="rb", **_):
        assert mode in ("rb", "wb")
        if mode == "rb":
            return self.local(path).open("rb")
        return _Upload(self, path, mode)


class _Upload(fsspec.spec.AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        if final:
            target, scratch = self.fs.local(self.path), self.fs.root / f"upload-{id(self)}"
            target.parent.mkdir(parents=True, exist_ok=True)
            scratch.write_bytes(self.buffer.getvalue())
            scratch.replace(target)
        return final


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Its address. Every way to the real service is replaced, or fails the test."""
    if not hasattr(gcs_utils, "_get_bucket_info"):
        pytest.skip("this Orbax reaches Cloud Storage in ways that the stand-in does not replace")
    system = Bucket(tmp_path / "buckets")
    system.makedirs("gs://stand-in")

    def no_client(*_):
        pytest.fail("This would have reached the real Cloud Storage.")

    def kvstore(path):
        slash = "/" if os.fspath(path).endswith("/") else ""
        return {"driver": "file", "path": f"{system.local(os.fspath(path))}{slash}"}

    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: system)
    # As on Colab: TensorFlow is installed, and etils has noticed.
    monkeypatch.setenv("EPATH_USE_TF", "")  # So that it is put back.
    monkeypatch.delenv("EPATH_USE_TF")
    assert hasattr(gpath._is_tf_installed, "cache_clear")
    monkeypatch.setattr(gpath, "_is_tf_installed", functools.cache(gpath._epath_use_tf))
    assert gpath._is_tf_installed()
    monkeypatch.setattr(backend, "tf_backend", None)
    monkeypatch.setattr(gpath, "_is_zonal_gcs_bucket", no_client, raising=False)
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", kvstore)
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo())
    for name in ("get_bucket", "_get_storage_client", "_get_storage_control_client"):
        monkeypatch.setattr(gcs_utils, name, no_client)
    monkeypatch.setattr(storage, "_RENEW_SECONDS", 0.2)
    return "gs://stand-in"
