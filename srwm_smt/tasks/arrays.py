"""Tasks on a user's own arrays: token ids in .npy or .bin, and real vectors in .npy."""

import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import NonNegativeInt

from srwm_smt import fields
from srwm_smt.data import overlap
from srwm_smt.data.arrays import blocks, id_range, open_array, token_ids, units
from srwm_smt.data.folders import cached
from srwm_smt.data.sources import (
    HELD_OUT_FRACTION,
    Part,
    Rows,
    Source,
    Stream,
    divide,
    masked,
    spread,
)
from srwm_smt.errors import InputError, NoData
from srwm_smt.tasks import labels
from srwm_smt.tasks.kinds import Ids
from srwm_smt.tasks.task import Context, Files, Task, Units, last_value, unscored

_FEWEST_TOKENS, _FEWEST_ROWS = 200, 3
# Past this, an embedding alone takes gigabytes, and more likely the ids were misread.
_LARGEST_GUESSED_VOCABULARY = 1 << 21
_NO_FILE = "Name your array's file with --config.task.path."


class Tokens(Files):
    """Ids in a stream [N] or in rows [N, T], each with a target or else followed by it."""

    targets_path: fields.Path = ""
    """Targets in the inputs' shape; a negative one is not scored. Empty predicts the next id."""
    test_targets_path: fields.Path = ""
    """The same for `test_path`."""
    valid_targets_path: fields.Path = ""
    """The same for `valid_path`."""
    vocabulary: Annotated[NonNegativeInt, fields.MEASURED] = 0
    """0 takes the largest id in the files, plus 1."""
    separator: int = -1
    """The id that separates a stream's documents. −1 means none."""
    bin_type: str = "uint16"
    """The type of a `.bin` file's numbers."""

    def _files(self) -> list[Path]:
        return [*self.paths().values(), *self.paths("targets_path").values()]

    def measured(self) -> dict[str, Any]:
        if not self.path:
            raise NoData(_NO_FILE)
        if self.vocabulary:
            return {}
        greatest = max(0, *(id_range(x, self.bin_type)[1] for x in self._files()))
        if greatest >= _LARGEST_GUESSED_VOCABULARY:
            raise InputError(
                f"The ids go up to {greatest}. Check task.bin_type, or if they are right, "
                "set task.vocabulary."
            )
        return {"vocabulary": greatest + 1}

    def build(self, context: Context) -> Task:
        paths, targets = self.paths(), self.paths("targets_path")
        for split in overlap.HELD_OUT:
            if (split in targets) != ("train" in targets and split in paths):
                raise InputError(
                    f"task.{split}_targets_path goes with task.targets_path and task.{split}_path."
                )
        source, ids = Source(self.splits, self.length), Ids(self.vocabulary)
        return (
            Task(source, ids, ids, "step", baselines=unscored)
            if targets
            else Task(source, ids, ids)
        )

    def splits(self) -> Mapping[str, Part]:
        """One that has no file is cut from the first."""
        self._check_ids()
        paths, targets = self.paths(), self.paths("targets_path")
        separator = self.separator if self.separator >= 0 else None
        ids = {split: _padded_ids(path, self.bin_type) for split, path in paths.items()}
        alike = {split: x for split, x in ids.items() if x.ndim == ids["train"].ndim}
        if not self.as_given and ids["train"].ndim == 1:
            own = overlap.apart(alike, paths, separator, list(paths.values()))
            if targets and any(len(own[k]) < len(ids[k]) for k in own):
                raise InputError(f"{paths['train']} also holds held-out ids. Take those out of it.")
            ids |= own
        pairs = {
            k: _with_targets(x, paths[k], targets.get(k), self.bin_type) for k, x in ids.items()
        }
        if targets and not self.as_given:
            _check_targets(pairs["train"][1], targets["train"])
        parts: dict[str, Any] = {
            k: Stream(x, y, separator) if x.ndim == 1 else _rows(x, y, np.arange(len(x)))
            for k, (x, y) in pairs.items()
        }
        if ids["train"].ndim == 1:
            _check_size(len(parts["train"]), _FEWEST_TOKENS, "ids", paths["train"])
            return divide(parts.pop("train"), **parts)
        return parts | {
            split: _rows(*pairs.get(split, pairs["train"]), rows, is_jittered=not self.as_given)
            for split, rows in _rows_by_split(alike, paths, self.as_given).items()
        }

    def _check_ids(self) -> None:
        if self.separator >= self.vocabulary:
            raise InputError(
                f"task.separator must be below the vocabulary, {self.vocabulary}; "
                f"got {self.separator}."
            )
        for file in self._files():
            if (greatest := id_range(file, self.bin_type)[1]) >= self.vocabulary:
                raise InputError(
                    f"{file} holds the id {greatest}, so task.vocabulary must be larger than "
                    f"that; got {self.vocabulary}."
                )


class Vectors(Units, Files):
    """Rows of vectors [N, T, F]. Each vector's target is the next."""

    def measured(self) -> dict[str, Any]:
        if not self.path:
            raise NoData(_NO_FILE)
        if self.mean:
            return {}
        vectors, rows = self._arrays()["train"]
        return units(vectors[:, :-1], rows)

    def build(self, context: Context) -> Task:
        reals = self.reals()
        return Task(Source(self.splits), reals, reals, baselines=last_value)

    def splits(self) -> dict[str, Rows]:
        """One that has no file is cut from the first."""
        origin, paths = np.array(self.origin) if self.origin else 0, self.paths()
        parts = {
            split: _rows(x[:, :-1], x[:, 1:], rows, origin, is_jittered=not self.as_given)
            for split, (x, rows) in self._arrays().items()
        }
        for split in paths.keys() - {"train"}:
            sample = parts[split].pieces(self.length, 256)
            self.reals().check_units([sample.inputs[sample.input_mask]], str(paths[split]))
        return parts

    def _arrays(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each split's file, and the numbers of the rows that it holds."""
        paths = self.paths()
        found = {split: _vectors(path, len(self.mean)) for split, path in paths.items()}
        for split in (k for k, x in found.items() if x.shape[-1] != found["train"].shape[-1]):
            raise InputError(
                f"{paths['train']} and {paths[split]} differ in their number of features."
            )
        rows = _rows_by_split(found, paths, self.as_given)
        return {split: (found.get(split, found["train"]), x) for split, x in rows.items()}


def _with_targets(
    inputs: np.ndarray, path: Path, targets_path: Path | None, bin_type: str
) -> tuple[np.ndarray, np.ndarray]:
    if not targets_path:
        if inputs.shape[-1] < 2:
            raise InputError(f"{path} is {list(inputs.shape)}, so no token has one after it.")
        return inputs[..., :-1], inputs[..., 1:]
    if (targets := token_ids(targets_path, bin_type)).shape != inputs.shape:
        raise InputError(
            f"{path} is {list(inputs.shape)}, but its targets in {targets_path} are "
            f"{list(targets.shape)}."
        )
    return inputs, targets


def _rows(
    x: np.ndarray, y: np.ndarray, rows: np.ndarray, origin: Any = 0, is_jittered: bool = False
) -> Rows:
    """Some `rows` of inputs and targets. Vectors lose `origin` before they become float32."""
    pick = functools.partial(spread, is_jittered=is_jittered)
    return Rows(lambda i: masked(x[rows[i]] - origin, y[rows[i]] - origin), len(rows), pick)


def _rows_by_split(
    whole: dict[str, np.ndarray], paths: dict[str, Path], as_given: bool
) -> dict[str, np.ndarray]:
    """Numbers of rows, so that none is in two splits. One with no path takes the first file's."""
    train, missing = whole["train"], [x for x in overlap.HELD_OUT if x not in paths]
    _check_size(len(train), _FEWEST_ROWS, "rows", paths["train"])
    if as_given:
        rows = {split: np.arange(len(x)) for split, x in whole.items()}
        return rows | overlap.from_the_end(len(train), missing, HELD_OUT_FRACTION)
    keys = {split: _keys(x, paths[split]) for split, x in whole.items()}
    rows = overlap.unseen(keys, {split: str(x) for split, x in paths.items()})
    if lost := len(train) - len(own := rows["train"]):
        print(f"Left out {lost} rows of {paths['train']} that are held out too.", file=sys.stderr)
    cut = overlap.cut(keys["train"][own], lambda i: train[own[i]], missing, HELD_OUT_FRACTION)
    _check_size(sum(len(x) > 0 for x in cut.values()), len(cut), "different rows", paths["train"])
    return rows | {split: own[x] for split, x in cut.items()}


def _padded_ids(path: Path, bin_type: str) -> np.ndarray:
    ids = token_ids(path, bin_type)
    if id_range(path, bin_type)[0] < 0:
        if ids.ndim == 1:
            raise InputError(f"{path} holds a negative id. Only rows [N, T] may be padded.")
        for block in blocks(ids):
            _check_padding(block < 0, path, "negative id")
    return ids


def _check_targets(targets: np.ndarray, path: Path) -> None:
    found, unscored = set[int](), 0
    for block in blocks(targets):
        found.update(np.unique(block).tolist())
        unscored += (block < 0).sum()
    labels.check_masks(found, str(path), "number them from 0; if not, mark with −1 alone.")
    if unscored:
        note = f"{unscored} of {targets.size} targets of {path} are negative: not scored."
        print(note, file=sys.stderr)


def _check_padding(absent: np.ndarray, path: Path, mark: str) -> None:
    if (absent[:, :-1] & ~absent[:, 1:]).any():
        raise InputError(f"{path} has a {mark} inside a sequence. Those may only pad a row's end.")


def _vectors(path: Path, features: int) -> np.ndarray:
    array = open_array(path)
    if array.dtype.kind != "f" or array.ndim != 3 or array.shape[1] < 2 or not array.size:
        raise InputError(
            f"{path} holds {array.dtype} {list(array.shape)}. It must be floats [sequences, time, "
            "features] with two or more steps. Cut one long series into rows, and give single "
            "numbers a last axis of 1."
        )
    if features and array.shape[-1] != features:
        raise InputError(f"{path} has {array.shape[-1]} features, and the model has {features}.")
    for block in blocks(array):
        missing = np.isnan(block)
        if (np.abs(block) > np.float64(np.finfo(np.float32).max)).any():
            raise InputError(f"{path} holds a value that is infinite in float32.")
        if (missing.any(-1) != missing.all(-1)).any():
            raise InputError(f"{path} has a step with some features NaN. Fill those in.")
        _check_padding(missing[..., 0], path, "NaN")
    return array


def _check_size(count: int, least: int, unit: str, path: Path) -> None:
    if count < least:
        raise InputError(f"{path} is too small: the splits need {least} {unit}, got {count}.")


def _keys(array: np.ndarray, path: Path) -> np.ndarray:
    def write(out: Path) -> None:
        rows = (row for block in blocks(array) for row in block)
        np.fromiter(map(overlap.key, rows), float).tofile(out)

    return np.fromfile(cached([path], "keys-1", write))
