"""Paths on a disk or in a Cloud Storage bucket, and files that are written whole."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from srwm_smt.errors import InputError

PathLike = str | os.PathLike[str]

_BUCKET = "gs://"


def is_remote(path: PathLike) -> bool:
    """Whether `path` lies in a bucket."""
    return os.fspath(path).startswith(_BUCKET)


def as_path(path: PathLike) -> Path:
    """A local `Path`, or for gs://, etils's. Use only the methods that both have."""
    text = os.fspath(path)
    if is_remote(text):
        return _in_bucket(text)
    if "://" in text or text.startswith("gs:/"):  # `Path("gs://…")` drops a slash.
        raise InputError(f"A path is local, or text that starts with {_BUCKET}, got {text}.")
    return Path(text).expanduser()


def _in_bucket(text: str) -> Any:
    import fsspec  # Not for every command.
    from etils import epath

    # Other hosts write here too, so a listing must not be remembered.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(text)


def absolute(path: PathLike) -> Path:
    """`as_path`, in the form that means the same from any working folder."""
    return as_path(path) if is_remote(path) else as_path(path).resolve()


def is_file(path: Path) -> bool:
    """`Path.is_file`, which etils lacks."""
    return path.exists() and not path.is_dir()


def write_whole(path: Path, content: str | bytes) -> None:
    """Replaces a file in one move, so that a kill or a full disk leaves the old one or the new."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    with writing(path):
        if is_remote(path):  # An object appears only once it is whole.
            path.write_bytes(data)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(path.name + ".partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in a failure to write, which a full disk's error does not."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{path} could not be written: {error.strerror or error}.") from error
