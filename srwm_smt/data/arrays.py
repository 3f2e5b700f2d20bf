"""A user's own arrays: token ids in .npy or .bin, and real vectors in .npy."""

import codecs
import json
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from srwm_smt.data.folders import cached, check_is_file
from srwm_smt.errors import InputError, summary, unknown_name

_BIN_TYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
_NUMBERS_AT_ONCE = 1 << 20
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


def blocks(array: np.ndarray, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """An array, or some of its `rows`, a few rows at a time."""
    step = max(_NUMBERS_AT_ONCE // array[0].size, 1)
    parts = (slice(i, i + step) for i in range(0, len(array if rows is None else rows), step))
    return (np.asarray(array[x if rows is None else rows[x]]) for x in parts)


def token_ids(path: Path, bin_type: str) -> np.ndarray:
    """A file of ids: a stream [N], or rows [N, T]."""
    ids = open_array(path, bin_type)
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or not ids.size:
        raise InputError(
            f"{path} holds {ids.dtype} {list(ids.shape)}. Token ids are whole numbers, [N] or "
            "[N, T]; smt/vectors takes real ones."
        )
    return ids[0] if ids.shape[:-1] == (1,) else ids


def id_range(path: Path, bin_type: str) -> tuple[int, int]:
    """The smallest and largest token id in a file. Cached, since it reads the whole file."""
    ids = token_ids(path, bin_type)

    def write(out: Path) -> None:
        out.write_text(json.dumps([int(ids.min()), int(ids.max())]))

    least, greatest = json.loads(cached([path], f"id-range-2-{bin_type}", write).read_text())
    return least, greatest


def moments(
    *arrays: np.ndarray, rows: np.ndarray | None = None, flat: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and deviation in float64, over [..., D]. A constant's is `flat`."""

    def total(term: Callable[[np.ndarray], np.ndarray]) -> Any:
        parts = (x.reshape(-1, x.shape[-1]) for array in arrays for x in blocks(array, rows))
        return sum(np.nansum(term(block.astype(np.float64)), 0) for block in parts)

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
    shifted = ((x - origin).ravel() for x in blocks(array, rows))
    ends = [(np.fmin.reduce(x), np.fmax.reduce(x)) for x in shifted]
    limits = np.array([np.fmin.reduce(ends, None), np.fmax.reduce(ends, None)])
    found = {"mean": mean - origin, "deviation": deviation, "limits": limits}
    rounded = {name: x.astype(np.float32).tolist() for name, x in found.items()}
    return rounded | ({"origin": origin.tolist()} if is_far.any() else {})
