"""A user's own arrays: token ids in .npy or .bin, and real vectors in .npy."""

import codecs
import dataclasses
import json
import re
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from srwm_smt.data import labels, overlap
from srwm_smt.data.folders import cached, check_is_file
from srwm_smt.data.streams import HELD_OUT_FRACTION, Rows, Stream, divide
from srwm_smt.errors import InputError, summary, unknown_name

_BIN_TYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
_ORDER = ("train", *overlap.HELD_OUT)
_NUMBERS_AT_ONCE = 1 << 20
_FEWEST_TOKENS, _FEWEST_ROWS = 200, 3
_BYTES_CHECKED = 1 << 16
_LLM_C_SHARDS = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
# A mean of this many deviations costs float32 a thousandth of a deviation.
_FAR_FROM_ZERO = 1e4
# Formats that are often given by mistake, by their first bytes.
_OTHER_FORMATS = {b"PK\x03\x04": "a zip, as .npz and PyTorch files are", b"\x1f\x8b\x08": "gzipped"}


def open_array(path: Path, bin_type: str = "") -> np.ndarray:
    """Memory-maps a .npy file, or given `bin_type`, bare little-endian numbers too."""
    check_is_file(path)
    with path.open("rb") as file:
        start = file.read(6)
    if not start:
        raise InputError(f"{path} is empty.")
    if start == b"\x93NUMPY":
        try:
            array = np.load(path, mmap_mode="r")
        except Exception as error:  # The header's parser raises many kinds.
            raise InputError(
                f"{path} is cut short, damaged, or no plain array: {summary(error)}."
            ) from None
        if path.stat().st_size > array.offset + array.nbytes:
            raise InputError(
                f"{path} is longer than its array, {list(array.shape)}, as if numpy.save wrote to "
                "it several times. Join the parts with numpy.concatenate, and save them once."
            )
        return array
    for magic, kind in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {kind}. Save one array with numpy.save.")
    # A link named .bin may lead to a file with no suffix, as in a download cache.
    if not bin_type or path.suffix.lower() not in (".bin", ""):
        raise InputError(f"{path} is not a .npy file{' or named .bin' if bin_type else ''}.")
    if bin_type not in _BIN_TYPES:
        raise unknown_name("task.bin_type", bin_type, _BIN_TYPES)
    if path.stat().st_size % np.dtype(bin_type).itemsize:
        raise InputError(f"{path} is cut short, or does not hold {bin_type}: see task.bin_type.")
    return _bare_numbers(path, np.dtype(bin_type).newbyteorder("<"))


def _bare_numbers(path: Path, dtype: np.dtype) -> np.ndarray:
    """A .bin file does not say what it holds, so refuse one that is plainly something else."""
    content = np.memmap(path, np.uint8, "r")
    start = content[:_BYTES_CHECKED].tobytes()
    if stored := _LLM_C_SHARDS.get(start[:8]):
        if len(content) != 1024 + int.from_bytes(start[8:12], "little") * np.dtype(stored).itemsize:
            raise InputError(f"{path} is a shard of llm.c, and not as long as its header says.")
        return content[1024:].view(stored)
    if re.fullmatch(rb"[\d\s,;\[\]]{32,}", start.removeprefix(codecs.BOM_UTF8)):
        raise InputError(f"{path} holds ids as text. Save them as an array, with numpy.save.")
    ids = content.view(dtype)
    first = ids[: _BYTES_CHECKED // 8 * 8]
    for ratio in (x for x in (8, 4, 2) if x * dtype.itemsize <= 8 and len(first) >= 64):
        parts = first[: len(first) // ratio * ratio].reshape(-1, ratio)
        # The upper half of each wider number is 0, but for the 17th and 18th bits of a large id.
        upper = parts[:, ratio // 2 :]
        if upper.max() <= 3 * (ratio * dtype.itemsize == 4) and parts[:, 0].max() > 4 * upper.max():
            raise InputError(
                f"{path} seems to hold numbers of {8 * ratio * dtype.itemsize} bits, not {dtype}: "
                f"set task.bin_type=int{8 * ratio * dtype.itemsize}. If it does hold {dtype}, save "
                "it with numpy.save."
            )
    return ids


def _blocks(array: np.ndarray, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    step = max(_NUMBERS_AT_ONCE // array[0].size, 1)
    parts = (slice(i, i + step) for i in range(0, len(array if rows is None else rows), step))
    return (np.asarray(array[x if rows is None else rows[x]]) for x in parts)


def _token_ids(path: Path, bin_type: str) -> np.ndarray:
    ids = open_array(path, bin_type)
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or not ids.size:
        raise InputError(
            f"{path} holds {ids.dtype} {list(ids.shape)}. Token ids are whole numbers, [N] or "
            "[N, T]; smt/vectors takes real ones."
        )
    return ids[0] if ids.shape[:-1] == (1,) else ids


def id_range(path: Path, bin_type: str) -> tuple[int, int]:
    """The smallest and largest token id in a file. Cached, since it reads the whole file."""
    ids = _token_ids(path, bin_type)

    def write(out: Path) -> None:
        out.write_text(json.dumps([int(ids.min()), int(ids.max())]))

    least, greatest = json.loads(cached([path], f"id-range-2-{bin_type}", write).read_text())
    return least, greatest


def token_splits(
    files: Sequence[tuple[Any, Any]],
    *,
    vocabulary: int,
    separator: int | None,
    bin_type: str,
    as_given: bool = False,
) -> Mapping[str, Stream | Rows]:
    """`files` has the inputs and any targets of training, then of testing and of validation.

    A path of None, or a missing pair, leaves that split to be cut from the first.
    """
    if separator is not None and separator >= vocabulary:
        raise InputError(
            f"task.separator must be below the vocabulary, {vocabulary}; got {separator}."
        )
    pairs = {k: x for k, x in zip(_ORDER, files, strict=False) if x[0]}
    for file in filter(None, (file for pair in pairs.values() for file in pair)):
        if (greatest := id_range(file, bin_type)[1]) >= vocabulary:
            raise InputError(
                f"{file} holds the id {greatest}, so task.vocabulary must be larger than that; "
                f"got {vocabulary}."
            )
    paths = {split: path for split, (path, _) in pairs.items()}
    ids = {split: _padded_ids(path, bin_type) for split, path in paths.items()}
    alike = {split: x for split, x in ids.items() if x.ndim == ids["train"].ndim}
    if not as_given and ids["train"].ndim == 1:
        own = overlap.apart(alike, paths, separator, list(paths.values()))
        if files[0][1] and any(len(own[k]) < len(ids[k]) for k in own):
            raise InputError(f"{paths['train']} also holds held-out ids. Take those out of it.")
        ids |= own
    parts = {k: _token_part(ids[k], *pair, separator, bin_type) for k, pair in pairs.items()}
    if files[0][1] and not as_given:
        _check_targets(parts["train"].targets, files[0][1])
    if isinstance(parts["train"], Rows):
        return _divide_rows(parts, alike, paths, as_given)
    _check_size(len(parts["train"]), _FEWEST_TOKENS, "ids", paths["train"])
    return divide(parts.pop("train"), **parts)


def _padded_ids(path: Path, bin_type: str) -> np.ndarray:
    ids = _token_ids(path, bin_type)
    if id_range(path, bin_type)[0] < 0:
        if ids.ndim == 1:
            raise InputError(f"{path} holds a negative id. Only rows [N, T] may be padded.")
        for block in _blocks(ids):
            _check_padding(block < 0, path, "negative id")
    return ids


def _token_part(
    inputs: np.ndarray, path: Path, targets_path: Path | None, separator: int | None, bin_type: str
) -> Any:
    if targets_path:
        targets = _token_ids(targets_path, bin_type)
        if targets.shape != inputs.shape:
            raise InputError(
                f"{path} is {list(inputs.shape)}, but its targets in {targets_path} are "
                f"{list(targets.shape)}."
            )
    elif inputs.shape[-1] < 2:
        raise InputError(f"{path} is {list(inputs.shape)}, so no token has one after it.")
    else:
        inputs, targets = inputs[..., :-1], inputs[..., 1:]
    if inputs.ndim == 1:
        return Stream(inputs, targets, separator)
    return Rows(inputs, targets, np.arange(len(inputs)))


def _check_targets(targets: np.ndarray, path: Path) -> None:
    found, unscored = set[int](), 0
    for block in _blocks(targets):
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
    for block in _blocks(array):
        missing = np.isnan(block)
        if (np.abs(block) > np.float64(np.finfo(np.float32).max)).any():
            raise InputError(f"{path} holds a value that is infinite in float32.")
        if (missing.any(-1) != missing.all(-1)).any():
            raise InputError(f"{path} has a step with some features NaN. Fill those in.")
        _check_padding(missing[..., 0], path, "NaN")
    return array


def vector_splits(
    *files: Path | None, features: int = 0, origin: Sequence[float] = (), as_given: bool = False
) -> dict[str, Rows]:
    """Each vector's target is the next. `files` are of training, testing and validation."""
    paths = {split: path for split, path in zip(_ORDER, files, strict=False) if path}
    found = {split: _vectors(path, features) for split, path in paths.items()}
    for split in (k for k, x in found.items() if x.shape[-1] != found["train"].shape[-1]):
        raise InputError(f"{paths['train']} and {paths[split]} differ in their number of features.")
    shift = np.array(origin) if len(origin) else 0
    parts = {k: Rows(x[:, :-1], x[:, 1:], np.arange(len(x)), shift) for k, x in found.items()}
    return _divide_rows(parts, found, paths, as_given)


def moments(
    *arrays: np.ndarray, rows: np.ndarray | None = None, flat: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and deviation in float64, over [..., D]. A constant's is `flat`."""

    def total(term: Callable[[np.ndarray], np.ndarray]) -> Any:
        blocks = (x.reshape(-1, x.shape[-1]) for array in arrays for x in _blocks(array, rows))
        return sum(np.nansum(term(block.astype(np.float64)), 0) for block in blocks)

    count = total(lambda x: ~np.isnan(x))
    mean = total(lambda x: x) / np.where(count, count, np.nan)
    error = total(lambda x: x - mean) / count.clip(1)  # Or a constant would seem to vary.
    mean = mean + error
    deviation = np.sqrt(total(lambda x: np.square(x - mean)) / count.clip(1))
    return mean, np.where(deviation > 1e-15 * np.abs(mean), deviation, flat)


def units(array: np.ndarray, rows: np.ndarray | None = None) -> dict[str, list[float]]:
    """The `mean`, `deviation` and `limits` of an array or of some of its `rows`, for a model.

    Where float32 would lose the signal there is also an `origin`, which is subtracted first.
    """
    rows = np.arange(len(array)) if rows is None else rows
    mean, deviation = moments(array, rows=rows)
    is_far = (np.abs(mean) > _FAR_FROM_ZERO * deviation) & (array.dtype != np.float32)
    origin = np.where(is_far, mean, 0)
    shifted = ((x - origin).ravel() for x in _blocks(array, rows))
    ends = [(np.fmin.reduce(x), np.fmax.reduce(x)) for x in shifted]
    limits = np.array([np.fmin.reduce(ends, None), np.fmax.reduce(ends, None)])
    found = {"mean": mean - origin, "deviation": deviation, "limits": limits}
    rounded = {name: x.astype(np.float32).tolist() for name, x in found.items()}
    return rounded | ({"origin": origin.tolist()} if is_far.any() else {})


def _check_size(count: int, least: int, unit: str, path: Path) -> None:
    if count < least:
        raise InputError(f"{path} is too small: the splits need {least} {unit}, got {count}.")


def _divide_rows(
    parts: dict[str, Rows], whole: dict[str, np.ndarray], paths: dict[str, Path], as_given: bool
) -> dict[str, Rows]:
    """The three splits, with no row of `whole` in two of them."""
    train, missing = parts["train"], [x for x in overlap.HELD_OUT if x not in parts]
    _check_size(len(train), _FEWEST_ROWS, "rows", paths["train"])
    if as_given:
        rows = {k: parts[k].rows for k in whole}
        rows |= overlap.from_the_end(len(train), missing, HELD_OUT_FRACTION)
    else:
        keys = {k: _keys(x, paths[k]) for k, x in whole.items()}
        rows = overlap.unseen(keys, {k: str(x) for k, x in paths.items()})
        if lost := len(train) - len(own := rows["train"]):
            print(
                f"Left out {lost} rows of {paths['train']} that are held out too.", file=sys.stderr
            )
        cut = overlap.cut(
            keys["train"][own], lambda i: whole["train"][own[i]], missing, HELD_OUT_FRACTION
        )
        _check_size(
            sum(len(x) > 0 for x in cut.values()), len(cut), "different rows", paths["train"]
        )
        rows |= {split: own[x] for split, x in cut.items()}
    return parts | {
        split: dataclasses.replace(parts.get(split, train), rows=x, is_jittered=not as_given)
        for split, x in rows.items()
    }


def _keys(array: np.ndarray, path: Path) -> np.ndarray:
    def write(out: Path) -> None:
        rows = (row for block in _blocks(array) for row in block)
        np.fromiter(map(overlap.key, rows), float).tofile(out)

    return np.fromfile(cached([path], "keys-1", write))
