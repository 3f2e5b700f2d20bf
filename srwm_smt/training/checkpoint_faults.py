"""Turns what Orbax raises and logs into one error, and tells damage from a transient fault."""

import contextlib
import functools
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from srwm_smt.errors import InputError, summary

Read = TypeVar("Read")

_MISSING = (FileNotFoundError, NotADirectoryError)
# What missing or altered bytes raise. Any other error says nothing about the checkpoint.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, *_MISSING)
# TensorStore raises ValueError for everything. These of its codes blame the storage or the network,
# as does any error of the system but a missing file.
_STORAGE_FAULT = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|RESOURCE_EXHAUSTED):|os_error_code='(?!2')|curl_code"
)


@functools.cache
def quiet() -> None:
    """Drops the tracebacks that Orbax's threads and tasks print of an error that it also raises.

    When one array fails, it abandons the others, which fail as late as at exit. So this stays in
    force.
    """
    earlier = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        code = getattr(unraisable.object, "cr_code", None)
        # TensorStore reports a late result to that loop, from a thread with no Python frames.
        is_late = unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed"
        if not (is_late or (code and _is_orbax(code.co_filename))):
            earlier(unraisable)

    sys.unraisablehook = hook
    logging.getLogger("absl").addFilter(lambda x: not (x.exc_info and _is_orbax(x.pathname)))
    with_traceback = logging.Formatter().format
    logging.getLogger("asyncio").addFilter(lambda record: not _is_orbax(with_traceback(record)))


def _is_orbax(text: str) -> bool:
    """Whether `text` names a source file of Orbax, or the database that it keeps arrays in."""
    return os.path.join("orbax", "checkpoint") in text or "OCDBT" in text


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


def reason(error: Exception) -> str:
    """The operating system's message, if any, which TensorStore puts after several paths."""
    cause: Any = _first_cause(error)
    code = re.search(r"os_error_code='(\d+)'", str(cause))
    return os.strerror(int(code[1])) if code else summary(cause)


def reading(read: Callable[..., Read]) -> Callable[..., Read]:
    """Makes `read(folder, ...)` raise `InputError` for damage, and `OSError` for any other fault.

    A fault can look like damage, as when `exists` is false for a file that it cannot reach. So
    damage counts only if all files can be fetched, and a second reading finds it again.
    """

    @functools.wraps(read)
    def classified(path: Path, *arguments: Any) -> Read:
        quiet()
        try:
            with contextlib.suppress(InputError), _damage_as_input_error():
                return read(path, *arguments)
            _fetch_all(path)
            with _damage_as_input_error():
                return read(path, *arguments)
        except InputError:
            raise
        except Exception as error:
            raise OSError(
                f"{path} could not be read ({reason(error)}). Nothing was discarded: try again. "
                "If the fault lasts, move that step's folder away to use the checkpoint before it."
            ) from error

    return classified


@contextlib.contextmanager
def _damage_as_input_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps an array's error in a bare Exception.
        cause = _first_cause(error)
        if isinstance(cause, _DAMAGE) and not _STORAGE_FAULT.search(str(cause)):
            raise InputError(summary(error)) from error
        raise


def _fetch_all(path: Path) -> None:
    """Reads every byte under `path`, for the errors alone. A missing file is no error."""
    with contextlib.suppress(*_MISSING):
        if path.is_dir():
            for child in set(path.iterdir()) - {path}:  # A bucket may list a folder in itself.
                _fetch_all(child)
            return
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
