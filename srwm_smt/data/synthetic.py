"""Generated tasks, each as [count, length]. Unless told otherwise, symbols are 1…n."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from srwm_smt.data.episodes import distinct
from srwm_smt.data.sequences import ALL, Sequences, Window, cut_windows
from srwm_smt.errors import InputError

# Fixed, so that every run is scored on the same sequences whatever its seed.
_HELD_OUT_SEEDS = {"valid": 0x7A11D, "test": 0x7E57}
_HELD_OUT_COUNT = 4096


def _require(condition: bool, rule: str, value: int) -> None:
    if not condition:
        raise InputError(f"{rule}; got {value}.")


def _sequences(inputs: np.ndarray, targets: np.ndarray, asked: np.ndarray) -> Sequences:
    """`inputs` and `targets` are [count, T], and `asked` that or [T]."""
    asked = np.broadcast_to(asked, inputs.shape)
    targets = np.where(asked, targets, 0).astype(np.int32)
    return Sequences(inputs.astype(np.int32), targets, np.ones(inputs.shape, bool), asked.copy())


def _next_tokens(stream: np.ndarray, asked: np.ndarray) -> Sequences:
    """`stream` [count, T + 1] as inputs, each with the next token as its target."""
    return _sequences(stream[:, :-1], stream[:, 1:], asked)


def needle(
    rng: np.random.Generator, count: int, *, length: int, symbols: int, label_noise: float = 0.0
) -> Sequences:
    """Retrieval: a 0 precedes the needle, in the first half; a last 0 asks for it.

    That is the only target. With probability `label_noise` it is a random symbol instead.
    """
    _require(length >= 4, "task.length must be at least 4", length)
    inputs = rng.integers(1, symbols + 1, (count, length), dtype=np.int32)
    rows, where = np.arange(count), rng.integers(1, length // 2, count)
    inputs[rows, where - 1] = inputs[:, -1] = 0
    answers = inputs[rows, where]
    if label_noise:
        noisy = rng.random(count) < label_noise
        answers = np.where(noisy, rng.integers(1, symbols + 1, count), answers)
    return _sequences(inputs, answers[:, None], np.arange(length) == length - 1)


def copy(
    rng: np.random.Generator, count: int, *, length: int, symbols: int, reverse: bool
) -> Sequences:
    """length / 2 symbols and a 0, from which on the targets are that string."""
    _require(length % 2 == 0, "task.length must be even", length)
    string = rng.integers(1, symbols + 1, (count, length // 2))
    stream = np.hstack([string, np.zeros((count, 1), int), string[:, ::-1] if reverse else string])
    return _next_tokens(stream, np.arange(length) >= length // 2)


def stack(
    rng: np.random.Generator, count: int, *, length: int, symbols: int, depth: int
) -> Sequences:
    """A symbol is pushed or a 0 pops, with even odds where both can. A pop's target is the top."""
    _require(length >= 2, "task.length must be at least 2", length)
    inputs, targets = rng.integers(1, symbols + 1, (2, count, length))
    rows, held, height = np.arange(count), np.zeros((count, depth + 1), int), np.zeros(count, int)
    for t in range(length):
        pops = (height == depth) | ((height > 0) & (rng.random(count) < 0.5))
        inputs[pops, t], targets[:, t] = 0, held[rows, height]
        height += np.where(pops, -1, 1)
        held[rows[~pops], height[~pops]] = inputs[~pops, t]
    return _sequences(inputs, targets, inputs == 0)


def keys_values(
    rng: np.random.Generator,
    count: int,
    *,
    length: int,
    symbols: int,
    pairs: int,
    string_length: int,
) -> Sequences:
    """Pairs of a key and a value string, then one key again; the targets are its value.

    Keys are distinct strings of 1…n, and values are strings of n + 1…2n.
    """
    size = string_length
    possible, expected = symbols**size, 2 * size * (pairs + 1) - 1
    _require(possible < 2**63, "task.symbols ^ task.string_length must be below 2^63", possible)
    _require(pairs <= possible, f"task.pairs must be at most the {possible} distinct keys", pairs)
    _require(length == expected, f"task.length must be {expected} for these pairs", length)
    numbers = distinct(rng, np.full(count, possible), pairs)
    keys = 1 + numbers[..., None] // symbols ** np.arange(size) % symbols
    table = np.concatenate([keys, rng.integers(symbols + 1, 2 * symbols + 1, keys.shape)], axis=-1)
    asked = table[np.arange(count), rng.integers(pairs, size=count)]
    return _next_tokens(
        np.hstack([table.reshape(count, -1), asked]), np.arange(length) >= length - size
    )


def modular(
    rng: np.random.Generator,
    count: int,
    *,
    length: int,
    symbols: int,
    examples: int,
    difficulty: float,
) -> Sequences:
    """Random u and (a·u + b) mod n in turn, all from 0 to n − 1; each u's target is what follows.

    Each sequence draws its a and b below difficulty · n.
    """
    _require(length == 2 * examples - 1, "task.length must be 2 × task.examples − 1", length)
    a, b = rng.integers(math.ceil(round(difficulty * symbols, 9)), size=(2, count, 1))
    u = rng.integers(symbols, size=(count, examples))
    stream = np.stack([u, (a * u + b) % symbols], axis=-1).reshape(count, -1)
    return _next_tokens(stream, np.arange(length) % 2 == 0)


def parity(rng: np.random.Generator, count: int, *, length: int) -> Sequences:
    """Random bits, 0 and 1; each target is the parity so far."""
    bits = rng.integers(2, size=(count, length))
    return _sequences(bits, bits.cumsum(1) % 2, np.ones(length, bool))


def recall(
    rng: np.random.Generator, count: int, *, length: int, symbols: int, pairs: int
) -> Sequences:
    """Multi-query associative recall (Arora et al., 2023): pairs, then each key once among 0s.

    Keys are below n and values from n to 2n − 1. A key's second place follows a power law.
    """
    _require(pairs < symbols, f"task.pairs must be below task.symbols, {symbols}", pairs)
    _require(length >= 4 * pairs, f"task.length must be at least {4 * pairs}", length)
    keys = 1 + distinct(rng, np.full(count, symbols - 1), pairs)
    values = symbols + distinct(rng, np.full(count, symbols), pairs)
    # The largest after Gumbel noise are draws without replacement.
    odds = -0.99 * np.log(np.arange(1, length // 2 - pairs + 1))
    gaps = np.argsort(-odds - rng.gumbel(size=(count, len(odds))))[:, :pairs]
    inputs, targets = np.zeros((2, count, length), int)
    inputs[:, : 2 * pairs] = np.stack([keys, values], axis=-1).reshape(count, -1)
    asked = np.arange(count)[:, None], 2 * (pairs + gaps)
    inputs[asked], targets[asked] = keys, values
    return _sequences(inputs, targets, targets > 0)


@dataclasses.dataclass(frozen=True)
class Generated:
    """A `Source` that draws fresh sequences from `generate(rng, count)`, or from `for_test`."""

    generate: Callable[[np.random.Generator, int], Sequences]
    vocabulary: int
    for_test: Callable[[np.random.Generator, int], Sequences] | None = None

    def windows(
        self, rng: np.random.Generator, at_start: np.ndarray, window: Window, rows: Any = ALL
    ) -> Sequences:
        own = Sequences(*(field[rows] for field in self._draw(rng, len(at_start))))
        return cut_windows(rng, own, at_start, window, rows)

    def held_out(self, split: str, count: int) -> Sequences:
        if split == "test" and self.for_test:
            return Generated(self.for_test, self.vocabulary).held_out(split, count)
        return self._draw(np.random.default_rng(_HELD_OUT_SEEDS[split]), count or _HELD_OUT_COUNT)

    def _draw(self, rng: np.random.Generator, count: int) -> Sequences:
        """Checked, since an embedding takes a token that it lacks without complaint."""
        fields = [np.asarray(field) for field in self.generate(rng, count)]
        shapes = [list(field.shape) for field in fields]
        if shapes != [[count, *shapes[0][-1:]]] * 4:
            raise InputError(f"A task must generate four arrays of [{count}, T], got {shapes}.")
        masks = [mask.astype(bool) for mask in fields[2:]]
        tokens = [np.where(mask, x, 0) for x, mask in zip(fields, masks, strict=False)]
        for x in tokens:
            if x.dtype.kind not in "iu" or x.min() < 0 or x.max() >= self.vocabulary:
                raise InputError(
                    f"A task's tokens must be whole numbers from 0 to {self.vocabulary - 1}, "
                    f"got {x.dtype} from {x.min()} to {x.max()}."
                )
        return Sequences(tokens[0].astype(np.int32), tokens[1].astype(np.int32), *masks)
