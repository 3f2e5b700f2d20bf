"""A stand-in for Cloud Storage: all its clients see gs://, and a folder holds it."""

import base64
import email
import functools
import http.server
import json
import os
import re
import threading
import zlib
from pathlib import Path
from urllib import parse

import fsspec
import google.auth
import google_crc32c
import pytest
from etils.epath import backend, gpath
from orbax.checkpoint._src.path import gcs_utils

from srwm_smt import storage


class Bucket(fsspec.AbstractFileSystem):
    """Like the real one it cannot append, and an object appears whole."""

    protocol, cachable = ("gs", "gcs"), False

    def __init__(self, root, **_):
        super().__init__()
        self.root, self.mutex = root, threading.Lock()

    def local(self, path):
        return self.root / self._strip_protocol(path)

    def fetch(self, path):
        """An object's content and its generation, which is 0 if it does not exist."""
        with self.mutex:
            return self._fetch(path)

    def _fetch(self, path):
        if not self.local(path).exists():
            return b"", 0
        content = self.local(path).read_bytes()
        return content, self.local(path).stat().st_mtime_ns + zlib.crc32(content)

    def store(self, path, content, generation=None):
        """Whether it was written, or removed for None. A `generation` must be the object's."""
        with self.mutex:
            if generation not in (None, self._fetch(path)[1]):
                return False
            if content is None:
                self.local(path).unlink()
                return True
            self.local(path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / "upload").write_bytes(content)
            (self.root / "upload").replace(self.local(path))
            return True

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
            self.fs.store(self.path, self.buffer.getvalue())
        return final


class _Api(http.server.BaseHTTPRequestHandler):
    """The three requests of the JSON API that a lock makes, on the objects of `server.system`."""

    def do_GET(self):
        content, generation = self.server.system.fetch(self.named())
        self.reply(200 if generation else 404, content, generation)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        whole = f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body
        about, content = (
            x.get_payload(decode=True) for x in email.message_from_bytes(whole).get_payload()
        )
        self.change(self.named(json.loads(about)["name"]), content)

    def do_DELETE(self):
        self.change(self.named(), None)

    def named(self, name=""):
        found = re.search(r"/b/([^/?]+)(?:/o/([^?]+))?", self.path)
        return f"{found[1]}/{name or parse.unquote(found[2] or 'no object')}"

    def change(self, path, content):
        condition = re.search(r"ifGenerationMatch=(\d+)", self.path)
        is_done = self.server.system.store(path, content, condition and int(condition[1]))
        checksum = base64.b64encode(google_crc32c.value(content or b"").to_bytes(4)).decode()
        self.reply(200 if is_done else 412, json.dumps({"crc32c": checksum}).encode())

    def reply(self, status, content, generation=0):
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.send_header("X-Goog-Generation", generation)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Its address. Every way to the real service is replaced, or fails the test."""
    if not hasattr(gcs_utils, "_get_bucket_info"):
        pytest.skip("this Orbax reaches Cloud Storage in ways that the stand-in does not replace")
    system = Bucket(tmp_path / "buckets")
    system.makedirs("gs://stand-in")

    def no_client(*_, **__):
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
    monkeypatch.setattr(google.auth, "default", no_client)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Api) as server:
        server.system = system
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield "gs://stand-in"
        server.shutdown()
