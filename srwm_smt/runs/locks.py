"""Keeps a second run out of a folder, in a way that a killed run does not leave behind."""

import contextlib
import itertools
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from srwm_smt import storage
from srwm_smt.errors import InputError

_RENEW_SECONDS = 10.0
_MISSED_RENEWALS = 6


def locked(folder: Path) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Holds `folder` or raises. Gives a function that raises if another run has taken it since."""
    return (_lease if storage.is_remote(folder) else _file_lock)(folder / ".lock")


def _in_use(path: Path) -> InputError:
    return InputError(f"Another run is training in {path.parent}. Stop it, or use another folder.")


@contextlib.contextmanager
def _file_lock(path: Path) -> Iterator[Callable[[], None]]:
    """The kernel drops this lock with the process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise _in_use(path) from None
    except NotImplementedError:
        message = f"The file system of {path.parent} has no locks: a second run is not refused."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    try:
        yield lambda: None
    finally:
        lock.release()


@contextlib.contextmanager
def _lease(path: Path) -> Iterator[Callable[[], None]]:
    """A bucket has no locks. Its holder keeps changing a file, so no two clocks need agree."""
    name, released = uuid.uuid4().hex.encode(), threading.Event()

    def read() -> bytes:
        return path.read_bytes() if path.exists() else b""

    def check() -> None:
        if not read().startswith(name):
            raise _in_use(path)

    def renew() -> None:
        for count in itertools.count():
            if released.wait(_RENEW_SECONDS):
                return
            with contextlib.suppress(Exception):  # The next renewal may get through.
                check()
                path.write_bytes(b"%s %d" % (name, count))

    if found := read():
        for _ in range(_MISSED_RENEWALS):
            time.sleep(_RENEW_SECONDS)
            if read() not in (found, b""):
                raise _in_use(path)
    path.write_bytes(name)
    time.sleep(_RENEW_SECONDS / 5)  # Of two that start together, the later write wins.
    check()
    renewer = threading.Thread(target=renew, name="lease", daemon=True)
    renewer.start()
    try:
        yield check
    finally:
        released.set()
        renewer.join()
        if read().startswith(name):
            path.unlink()
