"""Keeps a second run out of a folder, in a way that a killed run does not leave behind."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from srwm_smt import storage


def locked(folder: Path) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Holds `folder` or raises. Gives a function that raises if another run has taken it since."""
    refusal = f"Another run is training in {folder}. Stop it, or use another folder."
    return storage.lock(folder / ".lock", refusal)
