"""The three splits of the sequences that a program hands to `train`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np

from srwm_smt.data import batches, overlap
from srwm_smt.data.sources import spread
from srwm_smt.errors import InputError
from srwm_smt.tasks.examples import Example, example

# An iterator that has not ended by either of these counts as endless.
_MOST_READ, _MOST_BYTES = 1 << 15, 1 << 28
_MOST_SORTED = 1 << 20
_OF_AN_ENDLESS_ONE = 4096
_HELD_OUT_SHARE = 0.1


class Part(NamedTuple):
    """Some rows of a source.

    Attributes:
        read: a row's number → its example.
        rows: the numbers of those that the split holds.
        is_arrays: whether it has an order of its own, and not that of one reading.
        is_fixed: whether a resumed run must be given the same examples.
        later: the examples after these, if the source goes on.
    """

    read: Callable[[int], Example]
    rows: np.ndarray
    is_arrays: bool = False
    is_fixed: bool = False
    later: Iterator[Example] | None = None

    def examples(self, index: Any = slice(None)) -> Iterator[Example]:
        """Those at `index` of `rows`."""
        return map(self.read, self.rows[index])

    def inputs(self, place: int) -> np.ndarray:
        """Of the example at one place in `rows`."""
        return self.read(self.rows[place])[0]

    def only(self, places: np.ndarray) -> "Part":
        """With these of its `rows`."""
        return self._replace(rows=self.rows[places])


def _read(source: Any, where: str) -> Iterator[Example]:
    return (example(*pair, where) for pair in batches.examples(source, where))


def _size(found: Example) -> int:
    return found[0].nbytes + getattr(found[1], "nbytes", 0) + 256


def _is_sorted(held: list[Example]) -> bool:
    """Whether they come in the order of one target each, so that the rest would differ."""
    if any(y is None or y.ndim for _, y in held[:16]):
        return False
    y = np.array([y for _, y in held])
    if y.dtype.kind == "f":
        return bool((np.diff(y) >= 0).all() or (np.diff(y) <= 0).all())
    return (y[1:] != y[:-1]).sum() + 1 == len(np.unique(y))


def _has_length(source: Any) -> bool:
    try:
        return isinstance(source, Sized) and len(source) >= 0
    except TypeError:  # A data loader over a stream.
        return False


def _part(source: Any, where: str, is_train: bool) -> Part:
    """All of a finite source. One too large to hold is streamed to train, and else sampled."""
    if batches.is_arrays(source):
        x, y = batches.pair(source, where)
        each = lambda i: example(x[i], None if y is None else y[i], where)  # noqa: E731
        return Part(each, np.arange(len(x)), is_arrays=True, is_fixed=True)
    opened = source() if callable(source) and not isinstance(source, Iterable) else source
    stream, rng = _read(opened, where), np.random.default_rng(0)
    held, size, share, most = list[Example](), 0, 1.0, _MOST_READ
    for count, found in enumerate(stream, 1):
        if share == 1 or rng.random() < share:
            held.append(found)
            size += _size(found)
        is_full = size > _MOST_BYTES
        if is_train and is_full and _is_sorted(held):
            raise InputError(
                f"{where} is too long to shuffle, and is sorted by target. Shuffle it."
            )
        if (is_full and is_train) or (not _has_length(opened) and (is_full or count >= most)):
            if not _is_sorted(held):
                later = itertools.chain(stream, _again(source, where))
                rows = spread(len(held), 0 if is_train else _OF_AN_ENDLESS_ONE, is_jittered=True)
                return Part(held.__getitem__, rows, later=later)
            if count >= _MOST_SORTED:
                raise InputError(f"{where} is sorted by target, and has no end. Shuffle it.")
            most = 2 * count
        if is_full:
            held, share = list(itertools.compress(held, rng.random(len(held)) < 0.5)), share / 2
            size = sum(map(_size, held))
    return Part(held.__getitem__, np.arange(len(held)), is_fixed=not is_train and share == 1)


def _again(source: Any, where: str) -> Iterator[Example]:
    """Pass after pass."""
    while not isinstance(source, Iterator):
        yield from _read(source, where)


def in_order(train: Part) -> Iterator[Example]:
    """Without end. A generator has only one pass, so a short one is repeated from memory."""
    held, size = list[Example](), 0
    for found in itertools.chain(train.examples(), train.later or ()):
        size += _size(found)
        held.append(found)
        if size > _MOST_BYTES and train.later:
            held.clear()
        yield found
    yield from itertools.cycle(held)
    raise InputError(
        "data['train'] ended, and was too long to keep and repeat. Make it endless, or pass a "
        "function that returns a new iterator. Then train again to resume."
    )


def split(data: Any, as_given: bool) -> tuple[dict[str, Part], list[str]]:
    """The part of each split, with no sequence in two of them, and notes on what was left out."""
    sources, notes = batches.by_split(data), list[str]()
    titles = {name: f"data[{name!r}]" for name in sources}
    parts = {name: _part(x, titles[name], name == "train") for name, x in sources.items()}
    for name in (name for name, part in parts.items() if not len(part.rows)):
        raise InputError(f"{titles[name]} holds no sequences. A generator can be read only once.")
    missing, train = [name for name in overlap.HELD_OUT if name not in parts], parts["train"]
    rows = overlap.from_the_end(len(train.rows), missing, _HELD_OUT_SHARE)
    if not as_given:
        keys = {k: np.array([overlap.key(x) for x, _ in y.examples()]) for k, y in parts.items()}
        for name, own in overlap.unseen(keys, titles).items():
            if lost := len(keys[name]) - len(own):
                notes.append(f"Left out {lost} sequences of {titles[name]} that are held out too.")
            keys[name], parts[name] = keys[name][own], parts[name].only(own)
        train = parts["train"]
        rows = overlap.cut(keys["train"], train.inputs, missing, _HELD_OUT_SHARE)
        keys |= {name: keys["train"][rows[name]] for name in missing}
        if train.later:
            held = {x for name in overlap.HELD_OUT for x in keys[name]}
            train = train._replace(later=_unseen(train.later, held, _HELD_OUT_SHARE * len(missing)))
    for name, own in rows.items():
        if not len(own):
            raise InputError(f"{titles['train']} has too few different sequences to cut {missing}.")
        parts[name] = train.only(own)._replace(later=train.later if name == "train" else None)
    return parts, notes


def _unseen(stream: Iterator[Example], held: set[float], least: float) -> Iterator[Example]:
    """Keys below `least` are left out too, since a resumed run could hold them out."""
    skipped = 0
    for found in stream:
        if (key := overlap.key(found[0])) >= least and key not in held:
            skipped = 0
            yield found
        elif (skipped := skipped + 1) > _MOST_READ:
            raise overlap.same("data['train']", "the held-out data")
