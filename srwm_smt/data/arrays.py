"""A user's own arrays: token ids in .npy or .bin, and real vectors in .npy."""

import codecs
import json
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from srwm_smt.data.folders import cached, check_is_file
from srwm_smt.data.streams import Rows, Stream, divide
from srwm_smt.errors import InputError, summary, unknown_name

_BIN_TYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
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


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(_NUMBERS_AT_ONCE // array[0].size, 1)
    return (np.asarray(array[i : i + rows]) for i in range(0, len(array), rows))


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
    files: Sequence[tuple[Any, Any]], *, vocabulary: int, separator: int | None, bin_type: str
) -> dict[str, Stream | Rows]:
    """`files` has the inputs and any targets of training, then of testing and of validation.

    A path of None, or a missing pair, leaves that split to be cut from the first.
    """
    if separator is not None and separator >= vocabulary:
        raise InputError(
            f"task.separator must be below the vocabulary, {vocabulary}; got {separator}."
        )
    parts = []
    for path, targets_path in files:
        for file in filter(None, (path, targets_path)):
            if (greatest := id_range(file, bin_type)[1]) >= vocabulary:
                raise InputError(
                    f"{file} holds the id {greatest}, so task.vocabulary must be larger than that; "
                    f"got {vocabulary}."
                )
        parts.append(path and _token_part(path, targets_path, separator, bin_type))
    return _divide(parts, files[0][0])


def _token_part(
    path: Path, targets_path: Path | None, separator: int | None, bin_type: str
) -> Stream | Rows:
    inputs = _token_ids(path, bin_type)
    if id_range(path, bin_type)[0] < 0:
        if inputs.ndim == 1:
            raise InputError(f"{path} holds a negative id. Only rows [N, T] may be padded.")
        for block in _blocks(inputs):
            _check_padding(block < 0, path, "negative id")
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
    return Stream(inputs, targets, separator) if inputs.ndim == 1 else Rows(inputs, targets)


def _check_padding(absent: np.ndarray, path: Path, mark: str) -> None:
    if (absent[:, :-1] & ~absent[:, 1:]).any():
        raise InputError(f"{path} has a {mark} inside a sequence. Those may only pad a row's end.")


def _vectors(path: Path, features: int, origin: Sequence[float]) -> Rows:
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
    return Rows(array[:, :-1], array[:, 1:], np.array(origin) if len(origin) else 0)


def vector_splits(
    path: Path, *held_out: Path | None, features: int = 0, origin: Sequence[float] = ()
) -> dict[str, Stream | Rows]:
    """Each vector's target is the next. `held_out` are the files of testing and of validation."""
    parts = [file and _vectors(file, features, origin) for file in (path, *held_out)]
    for file, part in zip(held_out, parts[1:], strict=True):
        if part and part.inputs.shape[-1] != parts[0].inputs.shape[-1]:  # type: ignore[union-attr]
            raise InputError(f"{path} and {file} differ in their number of features.")
    return _divide(parts, path)


def moments(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and deviation in float64, over [..., D]. A constant feature gets 1."""

    def total(term: Callable[[np.ndarray], np.ndarray]) -> Any:
        blocks = (x.reshape(-1, x.shape[-1]) for array in arrays for x in _blocks(array))
        return sum(np.nansum(term(block.astype(np.float64)), 0) for block in blocks)

    count = total(lambda x: ~np.isnan(x))
    mean = total(lambda x: x) / np.where(count, count, np.nan)
    error = total(lambda x: x - mean) / count.clip(1)  # Or a constant would seem to vary.
    mean = mean + error
    deviation = np.sqrt(total(lambda x: np.square(x - mean)) / count.clip(1))
    return mean, np.where(deviation > 1e-15 * np.abs(mean), deviation, 1.0)


def units(*arrays: np.ndarray) -> dict[str, list[float]]:
    """The `mean` and `deviation` for a model, and an `origin` where float32 would lose the signal.

    The origin is subtracted first, in float64. It is left out if it is all 0.
    """
    mean, deviation = moments(*arrays)
    is_far = (np.abs(mean) > _FAR_FROM_ZERO * deviation) & (arrays[0].dtype != np.float32)
    origin = np.where(is_far, mean, 0)
    found = {"mean": mean - origin, "deviation": deviation}
    rounded = {name: x.astype(np.float32).tolist() for name, x in found.items()}
    return rounded | ({"origin": origin.tolist()} if is_far.any() else {})


def _divide(parts: list, path: Path) -> dict[str, Stream | Rows]:
    least, unit = (_FEWEST_ROWS, "rows") if isinstance(parts[0], Rows) else (_FEWEST_TOKENS, "ids")
    if len(parts[0]) < least:
        raise InputError(
            f"{path} is too small: the splits need {least} {unit}, got {len(parts[0])}."
        )
    return divide(*parts)
