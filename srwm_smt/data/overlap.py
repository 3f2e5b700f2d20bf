"""Keeps held-out sequences out of training. A sequence is known by its content."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from srwm_smt.data import folders
from srwm_smt.errors import InputError

HELD_OUT = ("test", "valid")
"""In the order in which they are cut."""

_LEAST_SHARE_LEFT = 0.1
_SCANNED_AT_ONCE = 1 << 20


def key(x: np.ndarray) -> float:
    """A number in [0, 1) from a sequence's content, whatever its type and its padding."""
    absent = (x < 0 if x.dtype.kind == "i" and x.ndim == 1 else np.isnan(x)).reshape(len(x), -1)
    x = x[~absent.all(1)].astype(np.float64) + 0.0
    # A copy in float32 is the same sequence, unless that would round all sequences to one.
    x = x.astype(np.float32) if np.abs(x).max(initial=0) < 1e4 else x
    return (int.from_bytes(hashlib.blake2b(x.tobytes(), digest_size=8).digest()) >> 11) / 2**53


def same(first: str, second: str) -> InputError:
    """The error for two splits that have next to nothing of their own."""
    return InputError(
        f"{first} and {second} hold the same examples. Give the training data alone, and the "
        "other splits are cut from it."
    )


def unseen(keys: Mapping[str, np.ndarray], titles: Mapping[str, str]) -> dict[str, np.ndarray]:
    """The rows of each split that no split before it holds, in the order test, valid, train."""
    rows: dict[str, np.ndarray] = {}
    for split in (x for x in (*HELD_OUT, "train") if x in keys):
        shared = {other: np.isin(keys[split], keys[other]) for other in rows}
        rows[split] = np.flatnonzero(~np.any([np.zeros(len(keys[split])), *shared.values()], 0))
        if len(rows[split]) < _LEAST_SHARE_LEFT * len(keys[split]):
            raise same(titles[split], titles[max(shared, key=lambda x: shared[x].sum())])
    return rows


def cut(
    keys: np.ndarray, row: Callable[[int], np.ndarray], splits: Sequence[str], share: float
) -> dict[str, np.ndarray]:
    """Of rows with these `keys`, those of "train", and about `share` for each of `splits`.

    The keys decide, so the order of the rows and their labels do not, and equal rows stay together.
    But windows that slide along one series share their steps, so those are cut from the end.
    """
    if shared := _sliding(len(keys), row):
        return from_the_end(len(keys), splits, share, gap=min(shared, int(len(keys) * share)))
    rows, low = {}, 0.0
    for split in splits:
        high = max(low + share, np.nextafter(keys.min(where=keys >= low, initial=1), 2))
        rows[split], low = np.flatnonzero((low <= keys) & (keys < high)), high
    return rows | {"train": np.flatnonzero(keys >= low)}


def from_the_end(
    count: int, splits: Sequence[str], share: float, gap: int = 0
) -> dict[str, np.ndarray]:
    """As `cut`, by position. Before each held-out split, `gap` rows belong to none."""
    rows = {}
    for split in splits:
        start = count - max(int(count * share), 1)
        rows[split], count = np.arange(max(start, 0), count), start - gap
    return rows | {"train": np.arange(count)}


def _sliding(count: int, row: Callable[[int], np.ndarray]) -> int:
    """How many later rows share steps with a row, if each starts inside the one before."""
    if count < 3:
        return 0
    pairs = [(row(i), row(i + 1)) for i in np.linspace(0, count - 2, 8).astype(int)]
    length = len(pairs[0][0])
    for step in range(1, length - max(length // 4, 2) + 1):
        if (
            sum(np.array_equal(a[step:], b[:-step]) and (a[step:] != a[-1]).any() for a, b in pairs)
            > 4
        ):
            return length // step
    return 0


def apart(
    streams: Mapping[str, np.ndarray],
    titles: Mapping[str, Any],
    separator: int | None,
    files: list[Path],
) -> dict[str, np.ndarray]:
    """As `unseen`, for memory-mapped tokens from `files`: each split's, less others' documents."""
    found: dict[str, np.ndarray] = {}
    for split in (x for x in (*HELD_OUT, "train") if x in streams):
        tokens = streams[split]
        own = _without(tokens, list(found.values()), separator, files) if found else tokens
        if len(own) < min(len(tokens), 3):
            raise same(titles[split], " or ".join(str(titles[x]) for x in found))
        if len(own) < len(tokens):
            print(f"Left out the held-out part of {titles[split]}.", file=sys.stderr)
        found[split] = own
    return found


def _without(
    tokens: np.ndarray, held_out: list[np.ndarray], separator: int | None, files: list[Path]
) -> np.ndarray:
    """It is cached. A held-out stream of one document is also found inside a longer one."""

    def write(path: Path) -> None:
        streams = [x.astype(tokens.dtype, copy=False) for x in held_out]
        documents = [[x[a:b] for a, b in _documents(x, separator)] for x in streams]
        known = {hashlib.blake2b(x.data).digest() for each in documents for x in each}
        spans = _documents(tokens, separator)
        dropped = [x for x in spans if hashlib.blake2b(tokens[slice(*x)].data).digest() in known]
        for (only,) in (each for each in documents if len(each) == 1):
            if not any(b - a == len(only) for a, b in dropped):
                dropped += _found(tokens, only[int(only[0] == separator) :])
        with path.open("wb") as out:  # Left empty, it says that nothing was dropped.
            start = 0
            for a, b in [*sorted(dropped), (len(tokens), 0)] if dropped else []:
                out.write(tokens[start : max(a, start)].data)
                start = max(b, start)
            out.write(bytes(tokens.itemsize * bool(dropped)))

    sizes = [(x.dtype, len(x)) for x in (tokens, *held_out)]
    path = folders.cached(files, f"without-1-{separator}-{sizes}", write)
    return np.memmap(path, tokens.dtype, "r")[:-1] if path.stat().st_size else tokens


def _documents(tokens: np.ndarray, separator: int | None) -> Iterator[tuple[int, int]]:
    start = 0
    for i in range(0, len(tokens) * (separator is not None), _SCANNED_AT_ONCE):
        for end in (i + np.flatnonzero(tokens[i : i + _SCANNED_AT_ONCE] == separator)).tolist():
            if end > start:
                yield start, end
            start = end
    yield start, len(tokens)


def _found(tokens: np.ndarray, part: np.ndarray) -> list[tuple[int, int]]:
    """Where `part` first stands in `tokens`."""
    wanted, step = part.tobytes(), max(_SCANNED_AT_ONCE, len(part))
    for i in range(0, len(tokens) - len(part) + 1, step):
        start, rest = divmod(tokens[i : i + step + len(part)].tobytes().find(wanted), part.itemsize)
        if start >= 0 and not rest:
            return [(i + start, i + start + len(part))]
    return []
