"""Formal languages, with a target at every step of a word that says what the word so far allows.

All but S3 are those of Bhattamishra et al. (2020), arXiv:2009.11264, which Irie et al. (2023) gave
to the SRWM, arXiv:2310.16076.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from pydantic import PositiveInt

from srwm_smt.data.sequences import Sequences
from srwm_smt.errors import InputError
from srwm_smt.tasks.generated import fresh
from srwm_smt.tasks.kinds import Ids
from srwm_smt.tasks.task import Context, Fields, Task

_PERMUTATIONS = list(itertools.permutations(range(3)))
# Entry [a, b] is the permutation that applies a and then b.
_S3 = np.array(
    [[_PERMUTATIONS.index(tuple(b[i] for i in a)) for b in _PERMUTATIONS] for a in _PERMUTATIONS]
)
_Words = tuple[np.ndarray, np.ndarray]


class Language(NamedTuple):
    """How to draw words.

    Attributes:
        vocabulary: inputs and targets are below it.
        period: a word's length is a multiple of it.
        write: (generator, lengths [B, 1], steps [T]) → inputs and targets [B, T].
    """

    vocabulary: int
    period: int
    write: Callable[[np.random.Generator, np.ndarray, np.ndarray], _Words]


def _parity(rng: np.random.Generator, lengths: np.ndarray, t: np.ndarray) -> _Words:
    """Bits. The target is 1 after an even number of ones."""
    bits = rng.integers(2, size=(len(lengths), len(t)))
    return bits, 1 - bits.cumsum(1) % 2


def _repeated(
    word: list[int], rng: np.random.Generator, lengths: np.ndarray, t: np.ndarray
) -> _Words:
    """`word` over and over. The target is 1 at the end of each."""
    place = np.tile(t % len(word), (len(lengths), 1))
    return np.array(word)[place], place == len(word) - 1


def _counted(letters: int, rng: np.random.Generator, lengths: np.ndarray, t: np.ndarray) -> _Words:
    """n of each letter in turn. The target is the next letter or the end, but 0 after any a."""
    n = lengths // letters
    return t // n, np.where(t < n, 0, (t + 1) // n)


def _balanced(rng: np.random.Generator, lengths: np.ndarray, width: int) -> np.ndarray:
    """[B, width] of ±1, then 0: uniform among the walks of each length that end at their lowest."""
    steps, height = np.zeros((len(lengths), width), int), np.zeros(len(lengths), int)
    for t, chance in enumerate(rng.random(steps.shape).T):
        left = lengths[:, 0] - t
        # The share of the remaining walks that go up next, by the ballot theorem.
        opens = chance * 2 * left * (height + 1) < (height + 2) * (left - height)
        steps[:, t] = np.where(opens, 1, -1) * (left > 0)
        height += steps[:, t]
    return steps


def _dyck(rng: np.random.Generator, lengths: np.ndarray, t: np.ndarray) -> _Words:
    """Balanced brackets: 0 opens and 1 closes. The target is 1 while one is open."""
    steps = _balanced(rng, lengths, len(t))
    return steps < 0, steps.cumsum(1) > 0


def _shuffle(rng: np.random.Generator, lengths: np.ndarray, t: np.ndarray) -> _Words:
    """A word of 0 and 1 mixed with one of 2 and 3. The target has a bit for each that is open."""
    first = 2 * rng.binomial(lengths // 2, 0.5)
    ranks = np.where(t < lengths, rng.random((len(lengths), len(t))), 2).argsort(1).argsort(1)
    a, b = (
        np.take_along_axis(_balanced(rng, size, len(t)), own.cumsum(1) - own, 1) * own
        for size, own in ((first, ranks < first), (lengths - first, ranks >= first))
    )
    return 2 * (b != 0) + (a + b < 0), (a.cumsum(1) > 0) + 2 * (b.cumsum(1) > 0)


def _reset_dyck(rng: np.random.Generator, lengths: np.ndarray, t: np.ndarray) -> _Words:
    """The start of a word of `_dyck`, a 2 that closes all brackets, and a whole word."""
    last = 2 * rng.integers((lengths + 1) // 2)
    reset = lengths - last - 1
    before = _dyck(rng, 2 * rng.integers((reset + 1) // 2, len(t) // 2 + 1), t)
    after = (np.take_along_axis(x, (t - reset - 1).clip(0), 1) for x in _dyck(rng, last, t))
    inputs, targets = (
        np.select([t < reset, t == reset], [x, at_reset], y)
        for x, at_reset, y in zip(before, (2, 0), after, strict=True)
    )
    return inputs, targets


def _s3(rng: np.random.Generator, lengths: np.ndarray, t: np.ndarray) -> _Words:
    """Permutations of three things. The target is their product so far."""
    inputs = rng.integers(6, size=(len(lengths), len(t)))
    return inputs, np.stack([*itertools.accumulate(inputs.T, lambda a, b: _S3[a, b])], axis=1)


LANGUAGES = {
    "parity": Language(2, 1, _parity),
    "aa": Language(2, 2, functools.partial(_repeated, [0, 0])),
    "abab": Language(2, 4, functools.partial(_repeated, [0, 1, 0, 1])),
    "anbn": Language(3, 2, functools.partial(_counted, 2)),
    "anbncn": Language(4, 3, functools.partial(_counted, 3)),
    "shuffle2": Language(4, 2, _shuffle),
    "dyck1": Language(2, 2, _dyck),
    "reset_dyck1": Language(3, 1, _reset_dyck),
    "s3": Language(6, 1, _s3),
}


def words(
    rng: np.random.Generator, count: int, *, language: str, shortest: int, longest: int
) -> Sequences:
    """[count, longest], with lengths uniform among those that the language has in this range."""
    _, period, write = LANGUAGES[language]
    fewest, most = -(-shortest // period), longest // period
    if fewest > most:
        raise InputError(
            f"{language} has no word of {shortest} to {longest} symbols. "
            "Raise task.length or task.test_length."
        )
    lengths, t = period * rng.integers(fewest, most + 1, (count, 1)), np.arange(longest)
    real = t < lengths
    inputs, targets = (np.where(real, x, 0).astype(np.int32) for x in write(rng, lengths, t))
    return Sequences(inputs, targets, real, real)


class Formal(Fields):
    """Words of a language, and longer ones to test on."""

    length: PositiveInt = 50
    """The longest word in training and validation."""
    test_length: PositiveInt = 100
    """Test words are longer than `length`, and at most this long."""
    language: Literal[tuple(LANGUAGES)] = "parity"  # type: ignore[valid-type]
    """A formal language, or the word problem of the group S3."""

    def build(self, context: Context) -> Task:
        short, long = (
            functools.partial(words, language=self.language, shortest=a, longest=b)
            for a, b in ((1, self.length), (self.length + 1, self.test_length))
        )
        for generate in (short, long):
            generate(np.random.default_rng(0), 1)  # Which checks the lengths.
        ids = Ids(LANGUAGES[self.language].vocabulary)
        return Task(fresh(short, long), ids, ids, "step", whole_sequences=True)
