"""A user's own features, each with its class: a table, a .npz or a .npy file."""

import collections
import functools
import json
import re
import warnings
from pathlib import Path
from typing import IO, Any

import numpy as np

from srwm_smt.data import archives, arrays, cells, columns, files, folders, tables, time_columns
from srwm_smt.data.image_sets import class_rows
from srwm_smt.errors import InputError

EVERY_COLUMN = "*"

_ROWS_AT_ONCE = 256
_LEAST_VECTOR = 8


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
    """Memory-mapped features [N, F] and each class's rows, of a `ClassSource`."""
    path = Path(section.path)
    convert: Any = {".npy": _from_npy, ".npz": _from_npz}.get(files.kind(path))
    if convert:
        folders.check_is_file(path)
    fields = {name: getattr(section, name) for name in ("label", "decimal", "encoding")}
    fields["used"] = [] if convert else feature_columns(section)
    convert = convert or functools.partial(_from_table, **fields)

    def write(folder: Path) -> None:
        folder.mkdir()
        with (folder / "features").open("wb") as out:
            (folder / "classes.json").write_text(json.dumps(convert(path, out)))

    folder = tables.cached(path, f"features-2-{fields}", write)
    rows = class_rows(dict(json.loads((folder / "classes.json").read_text())))
    count = sum(map(len, rows.values()))
    return np.memmap(folder / "features", np.float32, "r").reshape(count, -1), rows


def feature_columns(section: Any) -> list[str]:
    """Those of a table: the section's own `columns`, a column of lists, or its measurements."""
    path, label, wanted = Path(section.path), section.label, list(section.columns)
    if files.kind(path) not in tables.SUFFIXES or wanted not in ([], [EVERY_COLUMN]):
        return wanted

    def write(out: Path) -> None:
        with tables.opened(path, section.encoding) as table:
            out.write_text(json.dumps(_chosen(table, label, is_every=bool(wanted))))

    recipe = f"feature-columns-1-{label}-{section.encoding}-{wanted}"
    used, unused = json.loads(tables.cached(path, recipe, write).read_text())
    if unused:
        note = f"{tables.title(path)}: {columns.left_out(unused)} data.columns can name them."
        warnings.warn(note, stacklevel=1)
    return used


def _list_columns(table: tables.Table) -> list[str]:
    pairs = zip(table.types, table.one("SELECT COLUMNS('^c')::VARCHAR FROM source"), strict=True)
    return [name for name, cell in pairs if re.match(r"\[\s*[-+.\d]", cell or "")]


def _chosen(table: tables.Table, label: str, is_every: bool) -> tuple[list[str], dict[str, str]]:
    table.column(label, "data.label")
    lists = [x for x in _list_columns(table) if x != label]
    if len(lists) > 1:
        raise InputError(
            f"{table.title} has several columns of vectors, {lists}. Set data.columns."
        )
    numeric = [] if lists else [x for x in cells.numeric_columns(table) if x != label]
    unused = {x: columns.ID for x in numeric if x.lower() in ("id", "index")}
    if not is_every:
        # An embedding's dead units stay, so that `classify` takes the same vectors.
        stems = collections.Counter(re.sub(r"\d+$", "#", x) for x in numeric)
        parts = [x for x in numeric if stems[re.sub(r"\d+$", "#", x)] >= _LEAST_VECTOR]
        others = [x for x in numeric if x not in parts]
        unused |= columns.kinds(table, others, label, "data.label")
        unused |= dict.fromkeys(time_columns.date_columns(table, others, others, ""), columns.TIME)
        unused |= dict.fromkeys(columns.naming(table, parts, label), columns.ID)
    if not (used := lists or [x for x in numeric if x not in unused]):
        raise InputError(f"{table.title} has no measurements beside {label!r}. Set data.columns.")
    return used, unused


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


def _from_table(
    path: Path, out: IO[bytes], label: str, decimal: str, encoding: str, used: list[str]
) -> list[tuple[str, int]]:
    with tables.opened(path, encoding) as table:
        name = f"nfc_normalize({table.column(label, 'data.label')}::VARCHAR)"
        table.refuse_any(f"{name} IS NULL", label, "names no class.")
        if len(used) == 1 and used[0] in _list_columns(table):
            vector = f"try_cast({table.column(used[0])} AS DOUBLE[])"
        else:
            vector = f"[{', '.join(cells.numbers(table, used, 'data.columns', decimal))}]"
        table.db.execute(
            f"CREATE TABLE found AS SELECT line, {name} AS name, {vector} v FROM source"
        )
        size = table.one("SELECT mode(len(v)) FROM found")[0] or 1
        finite = "coalesce(len(list_filter(v, lambda x: isfinite(x))), 0)"
        if bad := table.one(f"SELECT line FROM found WHERE {finite} <> {size} OR len(v) <> {size}"):
            raise InputError(f"{table.place(bad[0])} does not have {size} finite features.")
        for block in table.blocks("SELECT v FROM found ORDER BY name, line", _ROWS_AT_ONCE):
            out.write(vectors([v for (v,) in block], str(path)).tobytes())
        return table.all("SELECT name, count(*) FROM found GROUP BY 1 ORDER BY 1")
