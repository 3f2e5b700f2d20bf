"""Paths on a disk or in a Cloud Storage bucket, atomic writes, and locks."""

import contextlib
import csv
import functools
import io
import itertools
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from srwm_smt.errors import InputError, summary

PathLike = str | os.PathLike[str]

_BUCKET = "gs://"
_RENEW_SECONDS = 10.0
_MISSED_RENEWALS = 6


def is_remote(path: PathLike) -> bool:
    """Whether `path` lies in a bucket."""
    return os.fspath(path).startswith(_BUCKET)


def as_path(path: PathLike) -> Path:
    """A local `Path`, or for gs://, etils's. Use only the methods that both have."""
    text = os.fspath(path)
    if is_remote(text):
        return _in_bucket(text)
    if "://" in text or text.startswith("gs:/"):  # `Path("gs://…")` drops a slash.
        raise InputError(
            f"A path must be local, or a string that starts with {_BUCKET}; got {text}."
        )
    return Path(text).expanduser()


def _in_bucket(text: str) -> Any:
    import fsspec  # Imported late, to keep local commands quick.
    from etils import epath
    from etils.epath import gpath

    # Where TensorFlow is installed, as on Colab, etils would import it and use its client, for
    # Orbax too. It remembers that choice from the first path that it sees, even a local one.
    if "EPATH_USE_TF" not in os.environ:
        os.environ["EPATH_USE_TF"] = "0"
        gpath._is_tf_installed.cache_clear()
    # Other hosts write here too, so a listing must not be remembered.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(text)


def absolute(path: PathLike) -> Path:
    """`as_path`, made absolute."""
    return as_path(path) if is_remote(path) else as_path(path).resolve()


def write_whole(path: Path, content: str | bytes) -> None:
    """Replaces a file atomically: a kill or a full disk leaves the old content or the new."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    with writing(path):
        if is_remote(path):  # An object appears only once it is whole.
            path.write_bytes(data)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def copy(source: Path, target: Path) -> None:
    """Copies a file or a folder, to or from a bucket too."""
    if not source.is_dir():
        return write_whole(target, source.read_bytes())
    for child in set(source.iterdir()) - {source}:  # A bucket may list a folder in itself.
        copy(child, target / child.name)


def check_replaceable(path: Path, kind: str, start: bytes) -> None:
    """Raises if `path` holds a file whose first bytes do not match `start`, as `kind`'s do."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file for {kind}.")
    if path.exists():
        with path.open("rb") as file:
            found = file.read(1 << 20)
        if found and not re.match(start, found, re.DOTALL):
            raise InputError(
                f"{path} exists, and is not {kind}. Choose another name, or remove it."
            )


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a quotation mark before it."""

    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if is_formula else value

    content = io.StringIO()
    csv.writer(content).writerows(map(inert, row) for row in rows)
    write_whole(path, content.getvalue())


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Raises any failure as an `OSError` that names `path`. A full disk's error names no file."""
    try:
        yield
    except Exception as error:  # A bucket's clients raise their own kinds.
        reason = getattr(error, "strerror", None) or summary(error)
        raise OSError(f"{path} could not be written: {reason}.") from error


@contextlib.contextmanager
def lock(path: Path, refusal: str = "") -> Iterator[Callable[[], None]]:
    """An inter-process lock that is freed even if its holder is killed.

    Args:
        path: the lock's file. In a bucket, or on a disk with no locks, it holds a lease.
        refusal: the message of an `InputError` for a lock that is taken. By default this waits.

    Yields:
        A function that raises if another process has taken the lock since.
    """
    if not is_remote(path):
        import filelock  # Imported late, to keep `--help` quick.

        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:  # Not `FileLock`, which would erase another's lease.
            try:
                is_ours = filelock.lock_descriptor(file.fileno(), blocking=not refusal)
            except OSError:  # The disk has no locks: ENOLCK on NFS, ENOSYS on Lustre, and others.
                pass
            else:
                if not is_ours:
                    raise InputError(refusal)
                try:
                    yield lambda: None
                finally:  # Merely closing the file would leave the lock to any forked child.
                    filelock.unlock_descriptor(file.fileno())
                return
    yield from _lease(_InBucket(path) if is_remote(path) else _OnDisk(path), refusal)


class _InBucket:
    """A lease's object. The service refuses to change it unless its `version` is still current."""

    def __init__(self, path: Path) -> None:
        # Not through gcsfs, whose older releases ignore `if_generation_match`.
        from google.cloud.storage import Blob, Client

        self.path = path
        with writing(path):
            self._blob = functools.partial(Blob.from_uri, os.fspath(path), Client(project=None))

    def read(self) -> tuple[bytes, Any]:
        """Its content and its version, which is 0 if there is no such object."""
        from google.api_core.exceptions import NotFound

        with writing(self.path), contextlib.suppress(NotFound):
            blob = self._blob()
            return blob.download_as_bytes(), blob.generation
        return b"", 0

    def replace(self, version: Any, content: bytes) -> None:
        """Does nothing if `version` is out of date. No `content` removes the object."""
        from google.api_core.exceptions import PreconditionFailed

        with writing(self.path), contextlib.suppress(PreconditionFailed):
            if content:
                self._blob().upload_from_string(content, if_generation_match=version)
            else:
                self._blob().delete(if_generation_match=version)


class _OnDisk:
    """As `_InBucket`, for a disk with no locks. There a write cannot be made conditional."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> tuple[bytes, Any]:
        with contextlib.suppress(FileNotFoundError):
            return self.path.read_bytes(), None
        return b"", None

    def replace(self, version: Any, content: bytes) -> None:
        if not content:
            return self.path.unlink()
        with writing(self.path):
            self.path.touch()
            with self.path.open("r+b") as file:  # An empty file would pass for a free lock.
                file.write(content)
        time.sleep(_RENEW_SECONDS / 5)  # Of two that start together, the later write wins.


def _lease(file: _InBucket | _OnDisk, refusal: str) -> Iterator[Callable[[], None]]:
    """A lock whose holder keeps rewriting the file, so that clocks need not agree."""
    name, released = uuid.uuid4().hex.encode(), threading.Event()

    def is_ours() -> bool:
        return file.read()[0].startswith(name)

    def replace_ours(content: bytes) -> None:
        found, version = file.read()
        if found.startswith(name):
            file.replace(version, content)

    def take() -> bool:
        first, version = file.read()
        for _ in range(_MISSED_RENEWALS * 10 if first else 0):
            time.sleep(_RENEW_SECONDS / 10)
            found, version = file.read()
            if not found:
                break
            if found != first:
                return False
        file.replace(version, name)
        return is_ours()

    def check() -> None:
        if not is_ours():
            raise InputError(refusal or f"Another process has taken {file.path}.")

    def renew() -> None:
        for count in itertools.count():
            if released.wait(_RENEW_SECONDS):
                return
            with contextlib.suppress(OSError):  # The next renewal may get through.
                replace_ours(b"%s %d" % (name, count))

    while not take():
        if refusal:
            raise InputError(refusal)
    renewer = threading.Thread(target=renew, name="lease", daemon=True)
    renewer.start()
    try:
        yield check
    finally:
        released.set()
        renewer.join()
        replace_ours(b"")
