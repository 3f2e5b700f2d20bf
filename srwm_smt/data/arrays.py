"""A user's own arrays: token ids in .npy or .bin, and real vectors in .npy."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from srwm_smt.data.folders import cached, check_is_file
from srwm_smt.data.streams import Rows, Stream, divide
from srwm_smt.errors import InputError, summary, unknown_name

_BIN_TYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
_NUMBERS_AT_ONCE = 1 << 20
_FEWEST_TOKENS, _FEWEST_ROWS = 200, 3
# Formats that are often given by mistake, by their first bytes.
_OTHER_FORMATS = {b"PK\x03\x04": "a zip, as .npz and PyTorch files are", b"\x1f\x8b\x08": "gzipped"}


def _open(path: Path, bin_type: str = "") -> np.ndarray:
    """Memory-maps a .npy file, or given `bin_type`, bare little-endian numbers too."""
    check_is_file(path)
    with path.open("rb") as file:
        start = file.read(6)
    if not start:
        raise InputError(f"{path} is empty.")
    if start == b"\x93NUMPY":
        try:
            return np.load(path, mmap_mode="r")
        except Exception as error:  # The header's parser raises many kinds.
            raise InputError(
                f"{path} is cut short, damaged, or no plain array: {summary(error)}."
            ) from None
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
    return np.memmap(path, np.dtype(bin_type).newbyteorder("<"), "r")


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(_NUMBERS_AT_ONCE // array[0].size, 1)
    return (np.asarray(array[i : i + rows]) for i in range(0, len(array), rows))


def _token_ids(path: Path, bin_type: str) -> np.ndarray:
    ids = _open(path, bin_type)
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or not ids.size:
        raise InputError(
            f"{path} holds {ids.dtype} {list(ids.shape)}. Token ids are whole numbers, [N] or "
            "[N, T]; smt/vectors takes real ones."
        )
    return ids


def id_range(path: Path, bin_type: str) -> tuple[int, int]:
    """The smallest and largest token id in a file. Cached, since it reads the whole file."""
    ids = _token_ids(path, bin_type)

    def write(out: Path) -> None:
        out.write_text(json.dumps([int(ids.min()), int(ids.max())]))

    least, greatest = json.loads(cached([path], f"id-range-1-{bin_type}", write).read_text())
    return least, greatest


def token_splits(
    files: list[tuple[Path, Path | None]], *, vocabulary: int, separator: int | None, bin_type: str
) -> dict[str, Stream | Rows]:
    """`files` has the inputs and any targets of training, and then perhaps of testing."""
    parts = []
    for path, targets_path in files:
        for file in filter(None, (path, targets_path)):
            if (greatest := id_range(file, bin_type)[1]) >= vocabulary:
                raise InputError(
                    f"{file} holds the id {greatest}, so task.vocabulary must be larger than that; "
                    f"got {vocabulary}."
                )
        parts.append(_token_part(path, targets_path, separator, bin_type))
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


def _vectors(path: Path) -> Rows:
    array = _open(path)
    if array.dtype.kind != "f" or array.ndim != 3 or array.shape[1] < 2 or not array.size:
        raise InputError(
            f"{path} holds {array.dtype} {list(array.shape)}. It must be floats [sequences, time, "
            "features] with two or more steps. Cut one long series into rows, and give single "
            "numbers a last axis of 1."
        )
    for block in _blocks(array):
        missing = np.isnan(block)
        if (np.abs(block) > np.float64(np.finfo(np.float32).max)).any():
            raise InputError(f"{path} holds a value that is infinite in float32.")
        if (missing.any(-1) != missing.all(-1)).any():
            raise InputError(f"{path} has a step with some features NaN. Fill those in.")
        _check_padding(missing[..., 0], path, "NaN")
    return Rows(array[:, :-1], array[:, 1:])


def vector_splits(path: Path, test_path: Path | None) -> dict[str, Stream | Rows]:
    """Each vector's target is the next."""
    parts = [_vectors(file) for file in filter(None, (path, test_path))]
    if len({part.inputs.shape[-1] for part in parts}) > 1:
        raise InputError(f"{path} and {test_path} differ in their number of features.")
    return _divide(parts, path)


def moments(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and standard deviation over [N, T, D]. A constant feature gets 1."""
    count = max(sum((~np.isnan(block[..., 0])).sum() for block in _blocks(vectors)), 1)
    mean = sum(np.nansum(block, (0, 1), np.float64) for block in _blocks(vectors)) / count
    squares = sum(np.nansum(np.square(block - mean), (0, 1)) for block in _blocks(vectors))
    deviation = np.sqrt(squares / count)
    return np.asarray(mean), np.where(deviation > 1e-7 * np.abs(mean), deviation, 1.0)


def _divide(parts: list, path: Path) -> dict[str, Stream | Rows]:
    least, unit = (_FEWEST_ROWS, "rows") if isinstance(parts[0], Rows) else (_FEWEST_TOKENS, "ids")
    if len(parts[0]) < least:
        raise InputError(
            f"{path} is too small: the splits need {least} {unit}, got {len(parts[0])}."
        )
    return divide(*parts)
