"""Sequences that a program hands to `train`, as a `Source`."""

import collections
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from srwm_smt.data import arrays, batches
from srwm_smt.data.sequences import ALL, Sequences, Window, cut_windows
from srwm_smt.data.streams import spread
from srwm_smt.errors import InputError

Example = tuple[np.ndarray, Any]
"""Inputs [T] or [T, F], and targets as they were given, or None."""

# The sequences that are read to measure a source, and the most of an iterator that are held out.
_SAMPLE = 4096
_MOST_REPEATED_BYTES = 1 << 28


def _numbers(value: Any, where: str) -> np.ndarray:
    """A copy, since a generator may write its next batch into the same array."""
    try:
        array = np.array(value)
        return array.astype(np.int64) if array.dtype.kind in "biu" else array + np.float32(0)
    except (TypeError, ValueError):
        raise InputError(f"{where} must hold arrays of numbers; got {value!r:.60}.") from None


def _example(inputs: Any, targets: Any, where: str) -> Example:
    x = _numbers(inputs, where)
    if x.ndim not in (1, 2) or not x.size:
        raise InputError(
            f"A sequence of {where} must be [T] or [T, features], and its batch [B, T] or "
            f"[B, T, features]; got a sequence of shape {list(x.shape)}."
        )
    x = x if x.ndim == 1 and x.dtype.kind == "i" else x.reshape(len(x), -1) + 0.0
    return x, None if targets is None else _numbers(targets, where)


def _read(source: Any, where: str) -> Iterator[Example]:
    return (_example(*pair, where) for pair in batches.examples(source, where))


def _endless(source: Any, where: str) -> Iterator[Example]:
    """Pass after pass. An iterator has only one, so a short one is repeated from memory."""
    held, size = list[Example](), 0
    for example in _read(source, where):
        size += example[0].nbytes + getattr(example[1], "nbytes", 0) + 256
        held.append(example)
        if size > _MOST_REPEATED_BYTES:
            held.clear()
        yield example
    if held or not size:
        yield from itertools.cycle(held)
        return
    while not isinstance(source, Iterator):
        yield from _read(source, where)
    raise InputError(
        f"{where} ended, and was too long to keep and repeat. Make it endless, or "
        "pass a function that returns a new iterator. Then train again to resume."
    )


class Given:
    """The three sources. `measure` completes a config's `task` section, which batches then obey."""

    def __init__(self, data: Any, held_out: Mapping[str, int]) -> None:
        """`held_out` has how many sequences to take from an iterator, by split."""
        self.task: Mapping[str, Any] = {}
        self._arrays: dict[str, tuple[Any, Any]] = {}
        self._samples: dict[str, list[Example]] = {}
        self._stream: Iterator[Example] | None = None
        for split, source in batches.by_split(data).items():
            where = f"data[{split!r}]"
            if batches.is_arrays(source):
                self._arrays[split] = batches.pair(source, where)
                sample = self._rows(split, spread(len(self._arrays[split][0]), _SAMPLE))
            elif split == "train":
                stream = _endless(source, where)
                sample = list(itertools.islice(stream, _SAMPLE))
                self._stream = itertools.chain(sample, stream)
            else:
                sample = list(itertools.islice(_read(source, where), held_out[split] or _SAMPLE))
            if not sample:
                raise InputError(f"{where} holds no sequences. A generator can be read only once.")
            self._samples[split] = sample
        self.is_ordered = self._stream is not None

    def _rows(self, split: str, index: Iterable[int]) -> list[Example]:
        (x, y), where = self._arrays[split], f"data[{split!r}]"
        return [_example(x[i], None if y is None else y[i], where) for i in index]

    def _all(self, split: str) -> Iterable[Example]:
        if split in self._arrays:
            return _read(self._arrays[split], f"data[{split!r}]")
        return self._samples[split]

    def measure(self, task: Mapping[str, Any]) -> dict[str, Any]:
        """`task` with its unset fields measured. Every sequence in sight is checked against it."""
        train = self._samples["train"]
        found = {"targets_per": task["targets_per"] or _targets_per(train)}
        largest: dict[str, int] = collections.defaultdict(int)
        for split in self._samples:
            for example in self._all(split):
                x, y = _aligned(example, found["targets_per"], f"data[{split!r}]")
                sizes = {"length": len(x), "vocabulary": _id_count(x), "classes": _id_count(y)}
                largest.update({name: max(largest[name], n) for name, n in sizes.items()})
        aligned = [_aligned(example, found["targets_per"], "data['train']") for example in train]
        if found["targets_per"] == "next":
            largest["vocabulary"] = largest["classes"] = max(
                largest["vocabulary"], largest["classes"]
            )
        measured: dict[str, Any] = found | largest
        for side, (prefix, ids) in enumerate((("", "vocabulary"), ("target_", "classes"))):
            if (first := aligned[0][side]).ndim == 2:
                alike = [x[side] for x in aligned if x[side].shape[1:] == first.shape[1:]]
                units = arrays.units(np.concatenate(alike))
                measured |= {ids: 0} | {prefix + name: x for name, x in units.items()}
                if np.isnan(units["mean"]).any():
                    raise InputError("A target of data['train'] is NaN in every sequence.")
        is_set = {"origin": task["mean"], "target_origin": task["target_mean"]}
        self.task = {**task, **{k: x for k, x in measured.items() if not is_set.get(k, task[k])}}
        for split in self._samples:
            for example in self._all(split):
                self._fitted(example, f"data[{split!r}]")
        return dict(self.task)

    def digests(self) -> dict[str, str]:
        """Of each source that is arrays, by its name in a message."""
        found = {}
        for split in self._arrays:
            total = hashlib.sha256()
            for x in (x for example in self._all(split) for x in example if x is not None):
                total.update(ascii(x.shape).encode() + x.astype(np.float64).tobytes())
            found[f"data[{split!r}]"] = total.hexdigest()
        return found

    def _fitted(self, example: Example, where: str) -> Example:
        x, y = _aligned(example, self.task["targets_per"], where)
        return fitted(x, self.task, "input", where), fitted(y, self.task, "target", where)

    def _batch(self, split: str, examples: list[Example]) -> Sequences:
        inputs, targets = zip(*(self._fitted(x, f"data[{split!r}]") for x in examples), strict=True)
        length = max(self.task["length"], *map(len, inputs))
        (x, real), (y, _) = stacked(inputs, length), stacked(targets, length)
        asked = real & (np.isfinite(y).any(-1) if y.ndim == 3 else y >= 0)
        return Sequences(x, y if y.ndim == 3 else y.clip(0), real, asked)

    def windows(
        self, rng: np.random.Generator, at_start: np.ndarray, window: Window, rows: Any = ALL
    ) -> Sequences:
        """As `Source.windows`. An iterator's sequences come in its order."""
        if self._stream:
            drawn = list(itertools.islice(self._stream, len(at_start)))
        else:
            drawn = self._rows(
                "train", rng.integers(len(self._arrays["train"][0]), size=len(at_start))
            )
        batch = Sequences(*(x[rows] for x in self._batch("train", drawn)))
        return cut_windows(rng, batch, at_start, window, rows)

    def held_out(self, split: str, count: int) -> Sequences:
        """As `Source.held_out`."""
        if split in self._arrays:
            return self._batch(split, self._rows(split, spread(len(self._arrays[split][0]), count)))
        return self._batch(split, self._samples[split][: count or None])


def _id_count(x: np.ndarray) -> int:
    return int(x.max()) + 1 if x.ndim == 1 else 0


def _targets_per(examples: list[Example]) -> str:
    if examples[0][1] is None:
        return "next"
    return "step" if all(np.shape(y)[:1] == x.shape[:1] for x, y in examples) else "sequence"


def unpadded(x: np.ndarray, where: str) -> np.ndarray:
    """A sequence of inputs without the negative ids or NaNs at its end."""
    absent = x < 0 if x.ndim == 1 else np.isnan(x).all(-1)
    x = x[: len(x) - absent[::-1].argmin()]
    if absent[: len(x)].any() or not np.isfinite(x).all():
        raise InputError(
            f"{where} has a negative id, a NaN or an infinity inside a sequence, or a sequence "
            "that is all padding. Negative ids and NaNs may only pad a sequence's end."
        )
    return x


def _aligned(example: Example, targets_per: str, where: str) -> Example:
    """Inputs, and a target for each: ids [T] or reals [T, ·], negative or NaN where not scored."""
    (whole, y), x = example, unpadded(example[0], where)
    if (y is None) != (targets_per == "next"):
        raise InputError(f"{where} must give targets with every sequence, or with none.")
    if y is None:
        if len(x) < 2:
            raise InputError(f"{where} has a sequence of one step, so nothing follows it.")
        return x[:-1], x[1:]
    per_step = targets_per == "step"
    if y.ndim > 1 + per_step or (per_step and y.shape[:1] != whole.shape[:1]):
        raise InputError(
            f"{where} has targets {list(y.shape)} for inputs {list(whole.shape)}, where it has one "
            f"target a {targets_per}."
        )
    are_classes = y.dtype.kind == "i" and y.ndim == per_step
    if per_step:
        return x, y[: len(x)] if are_classes else y.reshape(len(y), -1)[: len(x)] + 0.0
    if y.dtype.kind == "i" and not are_classes:
        raise InputError(
            f"{where} has {len(y)} classes for a sequence of {len(whole)} steps. Give one for each "
            "step, or one alone; or for real values, floats."
        )
    each = np.full(len(x), -1) if are_classes else np.full((len(x), y.size), np.nan)
    each[-1] = y
    return x, each


def fitted(x: np.ndarray, task: Mapping[str, Any], side: str, where: str) -> np.ndarray:
    """A sequence's "input" or "target" as the model takes it: int32, or float32 less its origin."""
    prefix, field = ("", "vocabulary") if side == "input" else ("target_", "classes")
    shape = () if task[field] else (len(task[f"{prefix}mean"]),)
    x = x[:, None] if x.ndim == 1 and shape == (1,) else x
    if x.shape[1:] != shape:
        found, wanted = (f"{s[0]} real values" if s else "one id" for s in (x.shape[1:], shape))
        raise InputError(f"{where} has {found} as an {side}, and the model takes {wanted}.")
    if shape:
        x = x - np.array(task[f"{prefix}origin"] or 0)
        if (np.abs(x) > np.float64(np.finfo(np.float32).max)).any():
            raise InputError(f"{where} has a value that is infinite in float32.")
        return x.astype(np.float32)
    if x.max() >= task[field]:
        raise InputError(f"{where} has the id {x.max()}, and task.{field} is {task[field]}.")
    return x.astype(np.int32)


def inputs_of(sequences: Any, task: Mapping[str, Any]) -> list[np.ndarray]:
    """A batch of inputs, as `fitted` gives them."""
    where = "`inputs`"
    if isinstance(sequences, str) or not (np.iterable(sequences) and (sequences := [*sequences])):
        raise InputError(f"{where} must be an array [B, T, ...], or a list of B sequences.")
    read = (unpadded(_example(x, None, where)[0], where) for x in sequences)
    return [fitted(x, task, "input", where) for x in read]


def stacked(sequences: Any, length: int) -> tuple[np.ndarray, np.ndarray]:
    """N arrays [≤ length, ...] → [N, length, ...] padded with zeros, and the mask [N, length]."""
    real = np.arange(length) < np.array([len(x) for x in sequences])[:, None]
    padded = np.zeros(real.shape + sequences[0].shape[1:], sequences[0].dtype)
    padded[real] = np.concatenate(sequences)
    return padded, real
