"""Keeps a second run out of a folder, in a way that a killed run does not leave behind."""

import contextlib
import errno
import itertools
import threading
import time
import uuid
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
    """The kernel drops this lock with the process. A disk with no locks gets a lease."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The fallback of filelock is a marker file, which a run killed on another host leaves behind.
    lock = filelock.FileLock(path, fallback_to_soft=False)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(lock.acquire(timeout=0))
        except filelock.Timeout:
            raise _in_use(path) from None
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
        yield (lambda: None) if lock.is_locked else held.enter_context(_lease(path))


@contextlib.contextmanager
def _lease(path: Path) -> Iterator[Callable[[], None]]:
    """For storage with no locks. The holder keeps changing a file, so no two clocks need agree."""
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
                storage.write_whole(path, b"%s %d" % (name, count))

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
