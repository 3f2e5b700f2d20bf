"""Sequences that a program hands to `train`, as a `Source`."""

import collections
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from srwm_smt.data import arrays, examples, given_sources, labels
from srwm_smt.data.examples import Example
from srwm_smt.data.image_sets import SPLITS
from srwm_smt.data.sequences import ALL, Sequences, Window, cut_windows
from srwm_smt.data.streams import spread
from srwm_smt.errors import InputError

_SAMPLE = 4096
"""The sequences from which real values are standardised."""


class Given:
    """The three splits. `measure` completes a config's `task` section, which batches then obey.

    Attributes:
        notes: what is left out or not scored, for the run to say.
        first_seen: the classes, in the order in which the data first shows them.
        is_ordered: whether training takes an iterator's sequences as they come.
    """

    def __init__(self, data: Any, as_given: bool = False) -> None:
        self.task: Mapping[str, Any] = {}
        self.first_seen: list[int] = []
        self._classes: dict[Any, int] = {}
        self._parts, self.notes = given_sources.split(data, as_given)
        train, self._as_given = self._parts["train"], as_given
        self.is_ordered = bool(train.later) or (as_given and not train.is_arrays)
        self._stream = given_sources.in_order(train)

    def _aligned(self, split: str, targets_per: str, index: Any = ALL) -> Iterator[Example]:
        found = self._parts[split].examples(index)
        return (examples.aligned(x, targets_per, f"data[{split!r}]") for x in found)

    def measure(self, task: Mapping[str, Any], is_stored: bool = False) -> dict[str, Any]:
        """`task` with its unset fields measured, unless it `is_stored`. The data must fit it."""
        self.task = dict(task) if is_stored else self._measured(task)
        self._classes = {label: i for i, label in enumerate(self.task["labels"])}
        seen: dict[int, None] = {}
        for split in SPLITS:
            where, inputs, total, unscored = f"data[{split!r}]", [], 0, 0
            every = max(len(self._parts[split].rows) // 256, 1)
            for i, found in enumerate(self._parts[split].examples()):
                x, y = self._fitted(found, where)
                inputs += [x] * (i % every == 0)
                total, unscored = total + len(y), unscored + len(y) - _asked(y).sum()
                seen |= dict.fromkeys(y[y >= 0].tolist() if y.ndim == 1 else ())
            examples.check_units(inputs, self.task, where)
            if unscored:
                kind = "negative" if self.task["classes"] else "NaN"
                self.notes += [f"{unscored} of {total} targets of {where} are {kind}: not scored."]
        self.first_seen = list(seen | dict.fromkeys(range(self.task["classes"])))
        return dict(self.task)

    def _measured(self, task: Mapping[str, Any]) -> dict[str, Any]:
        sample = spread(len(self._parts["train"].rows), _SAMPLE)
        per = task["targets_per"] or _targets_per([*self._parts["train"].examples(sample)])
        found: dict[str, Any] = {"targets_per": per, "length": 0, "vocabulary": 0}
        counts = collections.Counter[Any]()
        for x, y in (pair for split in SPLITS for pair in self._aligned(split, per)):
            ids = max(x.max(), y.max() if per == "next" else 0) + 1 if x.ndim == 1 else 0
            found |= {"length": max(found["length"], len(x))}
            found |= {"vocabulary": max(found["vocabulary"], int(ids))}
            counts.update(y.tolist() if y.ndim == 1 and per != "next" else ())
        sides = zip(
            ("", "target_"), zip(*self._aligned("train", per, sample), strict=True), strict=True
        )
        for prefix, side in sides:
            if side[0].ndim == 2:
                units = arrays.units(
                    np.concatenate([x for x in side if x.shape[1:] == side[0].shape[1:]])
                )
                if np.isnan(units["mean"]).any():
                    raise InputError("A target of data['train'] is NaN in every sequence.")
                found |= {prefix + k: x for k, x in units.items() if prefix + k in task}
        found["vocabulary"] *= "mean" not in found
        found["classes"] = found["vocabulary"] * (per == "next")
        is_set = {"origin": task["mean"], "target_origin": task["target_mean"]}
        task = {**task, **{k: x for k, x in found.items() if not is_set.get(k, task[k])}}
        if counts and "target_mean" not in found:
            is_whole = not any(part.later for part in self._parts.values())
            task |= labels.measured(counts, task, is_whole, "data")
        return task

    def digests(self) -> dict[str, str]:
        """Of each split that is arrays, or finite and held out, by its name in a message."""

        def content(example: Example) -> bytes:
            return b"".join(_bytes(x) for x in example if x is not None)

        found = {}
        for split, part in ((k, x) for k, x in self._parts.items() if x.is_fixed):
            total, contents = hashlib.sha256(), map(content, part.examples())
            for x in contents if part.is_arrays else sorted(contents):  # A loader may shuffle.
                total.update(x)
            found[f"data[{split!r}]"] = total.hexdigest()
        return found

    def _fitted(self, given: Example, where: str) -> Example:
        x, y = examples.aligned(given, self.task["targets_per"], where)
        y = labels.encoded(y, self._classes, where) if y.ndim == 1 else y
        task = self.task
        return examples.fitted(x, task, "input", where), examples.fitted(y, task, "target", where)

    def _batch(self, split: str, given: Iterable[Example]) -> Sequences:
        inputs, targets = zip(*(self._fitted(x, f"data[{split!r}]") for x in given), strict=True)
        x, real = examples.stacked(inputs, max(self.task["length"], *map(len, inputs)))
        counts = np.array([len(y) for y in targets])
        has_target = real & (real.cumsum(1) > (real.sum(1) - counts)[:, None])
        y = np.zeros(real.shape + targets[0].shape[1:], targets[0].dtype)
        y[real] = np.nan if y.ndim == 3 else -1
        y[has_target] = np.concatenate(targets)
        asked = real & _asked(y.reshape(-1, *y.shape[2:])).reshape(real.shape)
        return Sequences(x, y if y.ndim == 3 else y.clip(0), real, asked)

    def windows(
        self, rng: np.random.Generator, at_start: np.ndarray, window: Window, rows: Any = ALL
    ) -> Sequences:
        """As `Source.windows`."""
        train, count = self._parts["train"], len(at_start)
        if self.is_ordered:
            drawn: Iterable[Example] = itertools.islice(self._stream, count)
        else:
            drawn = train.examples(rng.integers(len(train.rows), size=count))
        batch = Sequences(*(x[rows] for x in self._batch("train", drawn)))
        return cut_windows(rng, batch, at_start, window, rows)

    def held_out(self, split: str, count: int) -> Sequences:
        """As `Source.held_out`."""
        part = self._parts[split]
        return self._batch(split, part.examples(spread(len(part.rows), count, not self._as_given)))


def _bytes(x: np.ndarray) -> bytes:
    content = ascii(x.tolist()).encode() if x.dtype.kind == "U" else x.astype(float).tobytes()
    return ascii(x.shape).encode() + content


def _asked(targets: np.ndarray) -> np.ndarray:
    return targets >= 0 if targets.ndim == 1 else np.isfinite(targets).any(-1)


def _targets_per(found: list[Example]) -> str:
    if found[0][1] is None:
        return "next"
    return "step" if all(np.shape(y)[:1] == x.shape[:1] for x, y in found) else "sequence"
