"""Data frames and dictionaries of columns, as Parquet files that `tables.opened` reads."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from srwm_smt.data import csv_files, folders
from srwm_smt.errors import InputError, summary

TITLE = "The data frame"
_NAME = "data frame.parquet"


def is_frame(data: Any) -> bool:
    """Whether `data` is a data frame, or a dictionary of columns and not of splits or a batch."""
    if isinstance(data, Mapping):
        return "train" not in data and "inputs" not in data
    return hasattr(data, "columns")


def is_copy(path: Path | str) -> bool:
    """Whether `write` made this file."""
    return Path(path).name == _NAME


def write(data: Any, folder: Path) -> Path:
    """Writes `data` into `folder`, with an index of names or times as its first columns."""
    try:
        if isinstance(data, Mapping):
            data = pd.DataFrame({k: list(x) if np.ndim(x[:1]) > 1 else x for k, x in data.items()})
        frame = data if isinstance(data, pd.DataFrame) else data.to_pandas()
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(f"{TITLE} must have columns of one length ({summary(error)}).") from None
    levels = [
        list(map(str, frame.columns.get_level_values(i))) for i in range(frame.columns.nlevels)
    ]
    frame = frame.set_axis(csv_files.column_names(levels, TITLE), axis=1)
    names = [x or f"{csv_files.UNNAMED}index {i}" for i, x in enumerate(frame.index.names)]
    index = {str(x): frame.index.get_level_values(i) for i, x in enumerate(names)}
    columns = {k: pd.Series(x) for k, x in index.items() if k not in frame}
    columns |= dict(frame.reset_index(drop=True).items())
    pd.DataFrame({k: _plain(x) for k, x in columns.items()}).to_parquet(folder / _NAME, index=False)
    return folder / _NAME


def _plain(column: pd.Series) -> pd.Series:
    """Parquet needs one type in a column, so Python's objects become their text."""
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if column.dtype.kind == "m":
        return column.dt.total_seconds()
    if column.dtype != object or column.dropna()[:1].map(np.ndim).any():
        return column
    return column.map(str, na_action="ignore").astype("string")


def kept(data: Any) -> Path:
    """A copy in the cache, whose path depends on its content alone."""
    with folders.scratch() as scratch:
        with write(data, scratch).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()

        def move(folder: Path) -> None:
            folder.mkdir()
            (scratch / _NAME).rename(folder / _NAME)

        return folders.cached([], f"frame-{digest}", move) / _NAME
