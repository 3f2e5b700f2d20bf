"""Where sequences come from: one stream of documents, stored rows, or a generator."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from srwm_smt.data.sequences import ALL, Sequences, Window, cut_windows

HELD_OUT_FRACTION = 0.05
_MOST_HELD_OUT_TOKENS = 10_000_000
# How far to look for a document's beginning near a given position.
_SEARCH_TOKENS = 4096
_SCANNED_AT_ONCE = 1 << 20
_GENERATED_COUNT = 4096


@dataclasses.dataclass(frozen=True)
class Stream:
    """Documents end to end, as `inputs` and `targets` [N]. A negative target is not scored.

    A document begins at each input that is the `separator`, or else every `period` inputs.
    """

    inputs: np.ndarray
    targets: np.ndarray
    separator: int | None = None
    period: int = 0

    def __len__(self) -> int:
        return len(self.inputs)

    def split_off(self, fraction: float) -> tuple["Stream", "Stream"]:
        """Cuts about this fraction from the end, between documents if a boundary is near."""
        size = min(int(len(self) * fraction), _MOST_HELD_OUT_TOKENS)
        cut = self._document_near(len(self) - size, size // 2)
        first, second = (
            dataclasses.replace(self, inputs=self.inputs[part], targets=self.targets[part])
            for part in (slice(cut), slice(cut, None))
        )
        return first, second

    def windows(
        self, rng: np.random.Generator, at_start: np.ndarray, window: Window, rows: Any = ALL
    ) -> Sequences:
        """As `Source.windows`."""
        offsets = rng.integers(0, len(self), len(at_start))[rows]
        # A sequence may begin with a document, as a prompt does, or inside one, as a piece does.
        with_document = (rng.random(len(at_start))[rows] < 0.5) | bool(self.period)
        at_start = at_start[rows]
        for row in np.flatnonzero(at_start & with_document):
            offsets[row] = self._document_near(offsets[row], _SEARCH_TOKENS)
        relative = np.arange(-window.before, window.after)
        return self._gather(offsets[:, None] + relative, ~at_start[:, None] | (relative >= 0))

    def pieces(self, length: int, count: int) -> Sequences:
        """The documents, cut into [count or all, length]."""
        bounds = np.union1d([0, len(self)], self._documents())
        each = -(-np.diff(bounds) // length)
        ends = each.cumsum()
        chosen = spread(ends[-1], count)
        document = np.searchsorted(ends, chosen, "right")
        starts = bounds[document] + (chosen - (ends - each)[document]) * length
        positions = starts[:, None] + np.arange(length)
        return self._gather(positions, positions < bounds[document + 1, None])

    def _documents(self) -> np.ndarray:
        if self.separator is None:
            return np.arange(0, len(self), self.period or len(self))
        blocks = range(0, len(self), _SCANNED_AT_ONCE)
        found = (self.inputs[i : i + _SCANNED_AT_ONCE] == self.separator for i in blocks)
        return np.concatenate([i + np.flatnonzero(x) for i, x in zip(blocks, found, strict=True)])

    def _document_near(self, position: int, reach: int) -> int:
        """Where a document begins within `reach` of `position`, or `position` if none does."""
        if self.separator is None:
            return position - position % (self.period or 1)
        return position + int(np.argmax(self.inputs[position : position + reach] == self.separator))

    def _gather(self, positions: np.ndarray, mask: np.ndarray) -> Sequences:
        mask = mask & (positions >= 0) & (positions < len(self))
        positions = positions.clip(0, len(self) - 1)
        return masked(self.inputs[positions], self.targets[positions], mask)


@dataclasses.dataclass(frozen=True)
class Rows:
    """Whole sequences that can be read in any order.

    Attributes:
        read: their numbers [N] → `Sequences` [N, T].
        size: how many there are.
        pick: (size, count) → the numbers of `count` that are held out, or of all.
    """

    read: Callable[[np.ndarray], Sequences]
    size: int
    pick: Callable[[int, int], np.ndarray]

    def windows(
        self, rng: np.random.Generator, at_start: np.ndarray, window: Window, rows: Any = ALL
    ) -> Sequences:
        """As `Source.windows`."""
        drawn = self.read(rng.integers(self.size, size=len(at_start))[rows])
        return cut_windows(rng, drawn, at_start, window, rows)

    def pieces(self, length: int, count: int) -> Sequences:
        """`count` rows, or all. They stay whole, since a target may depend on all of one."""
        return self.read(self.pick(self.size, count))


@dataclasses.dataclass(frozen=True)
class Generated:
    """Fresh sequences from `generate(rng, count)`. Those that are held out come from `seed`."""

    generate: Callable[[np.random.Generator, int], Sequences]
    seed: int = 0

    def windows(
        self, rng: np.random.Generator, at_start: np.ndarray, window: Window, rows: Any = ALL
    ) -> Sequences:
        """As `Source.windows`."""
        own = Sequences(*(field[rows] for field in self.generate(rng, len(at_start))))
        return cut_windows(rng, own, at_start, window, rows)

    def pieces(self, length: int, count: int) -> Sequences:
        """The same `count` at every call."""
        return self.generate(np.random.default_rng(self.seed), count or _GENERATED_COUNT)


Part = Stream | Rows | Generated


def divide(
    whole: Stream, test: Stream | None = None, valid: Stream | None = None
) -> dict[str, Stream]:
    """The three splits. Each that is not given takes 5% from the end."""
    if test is None:
        whole, test = whole.split_off(HELD_OUT_FRACTION)
    if valid is None:
        whole, valid = whole.split_off(HELD_OUT_FRACTION)
    return {"train": whole, "valid": valid, "test": test}


@dataclasses.dataclass(frozen=True)
class Source:
    """The splits of a task, which `read` opens when a batch is first needed."""

    read: Callable[[], Mapping[str, Part]]
    length: int = 0

    @functools.cached_property
    def parts(self) -> Mapping[str, Part]:
        """By split."""
        return self.read()

    def windows(
        self, rng: np.random.Generator, at_start: np.ndarray, window: Window, rows: Any = ALL
    ) -> Sequences:
        """Draws [B, before + after] positions. Where `at_start` [B], the context is all padding.

        Only `rows` of that batch are read and returned; they do not depend on which others are.
        """
        return self.parts["train"].windows(rng, at_start, window, rows)

    def held_out(self, split: str, count: int) -> Sequences:
        """At most `count` sequences (0: all), padded on the right. A stream's have `length`."""
        return self.parts[split].pieces(self.length, count)


def spread(total: int, count: int, is_jittered: bool = False) -> np.ndarray:
    """`count` of the numbers below `total`, one from each equal stretch; all if `count` is 0.

    It is the stretch's first, or if it `is_jittered`, any: rows may take their classes in turn.
    """
    count = min(count or total, total)
    starts = np.arange(count + 1) * total // count
    return (
        np.random.default_rng(0).integers(starts[:-1], starts[1:]) if is_jittered else starts[:-1]
    )


def masked(inputs: np.ndarray, targets: np.ndarray, mask: np.ndarray | bool = True) -> Sequences:
    """Turns negative ids and NaNs into masks, and replaces them with zeros."""
    inputs, targets = np.asarray(inputs), np.asarray(targets)
    if inputs.dtype.kind == "f":
        real, asked = (~np.isnan(x).any(-1) for x in (inputs, targets))
        inputs, targets = (np.nan_to_num(x).astype(np.float32) for x in (inputs, targets))
    else:
        real, asked = inputs >= 0, targets >= 0
        inputs, targets = (np.maximum(x, 0).astype(np.int32) for x in (inputs, targets))
    return Sequences(inputs, targets, mask & real, mask & real & asked)
