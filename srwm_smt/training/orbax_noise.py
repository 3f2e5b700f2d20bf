"""Drops the hundreds of tracebacks that Orbax prints of one error that it also raises."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Stays in force only after an error: the arrays that Orbax abandons fail as late as exit."""
    earlier, loggers = sys.unraisablehook, [logging.getLogger(x) for x in ("absl", "asyncio")]

    def hook(unraisable: Any) -> None:
        code = getattr(unraisable.object, "cr_code", None)
        # TensorStore reports a late result to a closed loop, from a thread with no Python frames.
        is_late = unraisable.object is None and unraisable.exc_type is RuntimeError
        if not (is_late or (code and _is_orbax(code.co_filename))):
            earlier(unraisable)

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR or not _is_orbax(logging.Formatter().format(record))

    sys.unraisablehook = hook
    for logger in loggers:
        logger.addFilter(is_shown)
    yield
    sys.unraisablehook = earlier
    for logger in loggers:
        logger.removeFilter(is_shown)


def _is_orbax(text: str) -> bool:
    """Whether `text` names a source file of Orbax, or the database that it keeps arrays in."""
    return os.path.join("orbax", "checkpoint") in text or "OCDBT" in text
