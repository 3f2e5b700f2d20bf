"""Puts off SIGTERM and Ctrl-C until the loop has saved."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], int]]:
    """Gives a function that returns the signal received, or 0. A second Ctrl-C acts at once."""
    received = 0

    def note(number: int, _: object) -> None:
        nonlocal received
        if received == number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    # Only the main thread may set handlers.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def act_on(number: int) -> NoReturn:
    """Ends as that signal would have, but through Python's clean-up."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    sys.exit(128 + number)
