"""Paths on a disk or in a Cloud Storage bucket, atomic writes, and locks."""

import contextlib
import csv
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

from srwm_smt.errors import InputError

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
    """Adds `path` to the message of an `OSError`. A full disk's error names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{path} could not be written: {error.strerror or error}.") from error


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
    yield from _lease(path, refusal)


def _lease(path: Path, refusal: str) -> Iterator[Callable[[], None]]:
    """A lock whose holder keeps rewriting the file, so that clocks need not agree."""
    name, released = uuid.uuid4().hex.encode(), threading.Event()

    def read() -> bytes:
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return b""

    def take() -> bool:
        found = read()
        for _ in range(_MISSED_RENEWALS * 10 if found else 0):
            time.sleep(_RENEW_SECONDS / 10)
            if not (now := read()):
                break
            if now != found:
                return False
        with writing(path):
            path.write_bytes(name)
        time.sleep(_RENEW_SECONDS / 5)  # Of two that start together, the later write wins.
        return read().startswith(name)

    def check() -> None:
        if not read().startswith(name):
            raise InputError(refusal or f"Another process has taken {path}.")

    def renew() -> None:
        for count in itertools.count():
            if released.wait(_RENEW_SECONDS):
                return
            with contextlib.suppress(Exception):  # The next renewal may get through.
                check()
                write_whole(path, b"%s %d" % (name, count))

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
        if read().startswith(name):
            path.unlink()
