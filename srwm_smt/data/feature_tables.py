"""A user's own features, each with its class: a table, a .npz or a .npy file."""

import functools
import json
import re
import sys
from pathlib import Path
from typing import IO, Any

import numpy as np

from srwm_smt.data import archives, arrays, cells, files, folders, tables
from srwm_smt.data.image_sets import class_rows
from srwm_smt.errors import InputError

_ROWS_AT_ONCE = 256


def is_features(path: Path) -> bool:
    """Whether its name says that it is a file of features."""
    return files.kind(path) in (*tables.SUFFIXES, ".npy", ".npz") and not path.is_dir()


def vectors(rows: Any, where: str, features: int = 0) -> np.ndarray:
    """`rows` as float32 [N, F], after checking them."""
    try:
        found = np.array(rows, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{where} must hold vectors of numbers, all of one size.") from None
    if found.ndim != 2 or not found.size or found.shape[1] != (features or found.shape[1]):
        wanted = f"[examples, {features or 'features'}]"
        raise InputError(f"{where} must have the shape {wanted}; got {list(found.shape)}.")
    if not (np.abs(found) <= np.finfo(np.float32).max).all():
        raise InputError(f"{where} has a feature that is missing or infinite.")
    return found.astype(np.float32)


def read(section: Any) -> tuple[np.ndarray, dict[str, range]]:
    """Memory-mapped features [N, F] and each class's rows, for a config's `data` section."""
    folders.check_is_file(path := Path(section.path))
    convert = {".npy": _from_npy, ".npz": _from_npz}.get(files.kind(path))
    convert = convert or functools.partial(
        _from_table, label=section.label, decimal=section.decimal
    )

    def write(folder: Path) -> None:
        folder.mkdir()
        with (folder / "features").open("wb") as out:
            (folder / "classes.json").write_text(json.dumps(convert(path, out)))

    folder = folders.cached([path], f"features-1-{section.label}-{section.decimal}", write)
    rows = class_rows(dict(json.loads((folder / "classes.json").read_text())))
    count = sum(map(len, rows.values()))
    return np.memmap(folder / "features", np.float32, "r").reshape(count, -1), rows


def _from_npy(path: Path, out: IO[bytes]) -> list[tuple[str, int]]:
    array = arrays.open_array(path)
    if array.ndim != 3 or array.dtype.kind != "f" or not array.size:
        raise InputError(
            f"{path} holds {array.dtype} {list(array.shape)}, and no classes. Save floats "
            "[classes, examples, features], or numpy.savez(path, features=…, labels=…)."
        )
    out.writelines(vectors(x, f"Class {i} of {path}").tobytes() for i, x in enumerate(array))
    return [(str(i), array.shape[1]) for i in range(len(array))]


def _from_npz(path: Path, out: IO[bytes]) -> list[tuple[str, int]]:
    with archives.reading(path), np.load(path) as saved:
        if not {"features", "labels"} <= set(saved):
            raise InputError(f"{path} must hold 'features' and 'labels'; got {list(saved)}.")
        features, labels = vectors(saved["features"], str(path)), saved["labels"].astype(str)
    if labels.shape != features.shape[:1]:
        raise InputError(f"{path} has {len(features)} examples, and labels {list(labels.shape)}.")
    out.write(features[labels.argsort(kind="stable")].tobytes())
    return list(zip(*(x.tolist() for x in np.unique(labels, return_counts=True)), strict=True))


def _from_table(path: Path, out: IO[bytes], label: str, decimal: str) -> list[tuple[str, int]]:
    """The features are a column of lists, or else every column of numbers but the label."""
    with tables.opened(path) as table:
        name = f"nfc_normalize({table.column(label, 'data.label')}::VARCHAR)"
        table.refuse_any(f"{name} IS NULL", label, "names no class.")
        first = table.one("SELECT COLUMNS('^c')::VARCHAR FROM source") or ()
        pairs = zip(table.types, first, strict=False)
        used = [x for x, cell in pairs if x != label and re.match(r"\[\s*[-+.\d]", cell or "")]
        if len(used) > 1:
            raise InputError(f"{path} has several columns of vectors, {used}. Keep one.")
        if used:
            vector = f"try_cast({table.column(used[0], '')} AS DOUBLE[])"
        else:
            used = [x for x in cells.numeric_columns(table) if x.lower() not in ("id", "index")]
            used = [x for x in used if x != label]
            if not used:
                raise InputError(f"{path} has no column of numbers beside {label!r}.")
            vector = f"[{', '.join(cells.numbers(table, used, 'data.label', decimal))}]"
        print(
            f"Features of {path}: {', '.join(used[:3])}{', …' * (len(used) > 3)}", file=sys.stderr
        )
        table.db.execute(
            f"CREATE TABLE found AS SELECT line, {name} AS name, {vector} v FROM source"
        )
        size = table.one("SELECT mode(len(v)) FROM found")[0] or 1
        finite = "coalesce(len(list_filter(v, lambda x: isfinite(x))), 0)"
        if bad := table.one(f"SELECT line FROM found WHERE {finite} <> {size} OR len(v) <> {size}"):
            raise InputError(f"{table.place(bad[0])} does not have {size} finite features.")
        for block in table.blocks("SELECT v FROM found ORDER BY name, line", _ROWS_AT_ONCE):
            out.write(vectors([v for (v,) in block], str(path)).tobytes())
        counts = table.db.execute(
            "SELECT name, count(*) FROM found GROUP BY 1 ORDER BY 1"
        ).fetchall()
    if not counts:
        raise InputError(f"{path} has no rows.")
    return counts
