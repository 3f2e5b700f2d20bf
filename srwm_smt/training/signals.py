"""Defers SIGTERM, SIGHUP and Ctrl-C until the loop has saved."""

import contextlib
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], int]]:
    """Yields a function that returns the signal received, or 0. A second Ctrl-C acts at once."""
    received = 0

    def note(number: int, _: object) -> None:
        nonlocal received
        if received == number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number
        if number == signal.SIGHUP:
            _leave_terminal()

    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As `nohup` leaves it.
        numbers.append(signal.SIGHUP)
    # Only the main thread may set handlers.
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, note) for number in numbers if is_main}
    try:
        yield lambda: received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _leave_terminal() -> None:
    """Drops output that goes to no file: a write to a closed terminal or pipe would raise."""
    with open(os.devnull, "wb") as nowhere:
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
                os.dup2(nowhere.fileno(), stream.fileno())


def act_on(number: int) -> NoReturn:
    """Ends as that signal would have, but through Python's clean-up."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    sys.exit(128 + number)
