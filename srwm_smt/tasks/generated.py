"""Generated tasks, each as [count, length]. Unless told otherwise, symbols are 1…n."""

import abc
import functools
import math
from collections.abc import Callable

import numpy as np
from pydantic import Field, PositiveInt

from srwm_smt import fields
from srwm_smt.data.episodes import distinct
from srwm_smt.data.sequences import Sequences
from srwm_smt.data.sources import Generated, Source
from srwm_smt.errors import InputError
from srwm_smt.tasks.kinds import Ids
from srwm_smt.tasks.task import Context, Fresh, Task

Generate = Callable[[np.random.Generator, int], Sequences]


def token_task(generate: Generate, vocabulary: int, *, answer_length: int = 1) -> Task:
    """A task on fresh sequences of tokens.

    Args:
        generate: (generator, count) → `Sequences` of [count, T].
        vocabulary: inputs and targets are whole numbers below it.
        answer_length: how many tokens `sample` answers a prompt with. With 0, targets are next
            inputs, and it continues the prompt.

    Returns:
        The task, for the factory of `register_task` to return.
    """
    checked, ids = functools.partial(_checked, generate, vocabulary), Ids(vocabulary)
    return Task(
        fresh(checked, checked), ids, ids, "step" if answer_length else "next", answer_length
    )


def fresh(generate: Generate, for_test: Generate) -> Source:
    """Its held-out seeds are fixed, so that every run is scored on the same sequences."""
    held_out = {"valid": Generated(generate, 0x7A11D), "test": Generated(for_test, 0x7E57)}
    return Source(lambda: {"train": Generated(generate)} | held_out)


def _checked(
    generate: Generate, vocabulary: int, rng: np.random.Generator, count: int
) -> Sequences:
    """Since an embedding takes a token that it lacks without complaint."""
    arrays = [np.asarray(x) for x in generate(rng, count)]
    shapes = [list(x.shape) for x in arrays]
    if shapes != [[count, *shapes[0][-1:]]] * 4:
        raise InputError(f"A task must generate four arrays of [{count}, T], got {shapes}.")
    masks = [mask.astype(bool) for mask in arrays[2:]]
    tokens = [np.where(mask, x, 0) for x, mask in zip(arrays, masks, strict=False)]
    for x in tokens:
        if x.dtype.kind not in "iu" or x.min() < 0 or x.max() >= vocabulary:
            raise InputError(
                f"A task's tokens must be whole numbers from 0 to {vocabulary - 1}, "
                f"got {x.dtype} from {x.min()} to {x.max()}."
            )
    return Sequences(tokens[0].astype(np.int32), tokens[1].astype(np.int32), *masks)


class _Generated(Fresh):
    @abc.abstractmethod
    def generate(self, rng: np.random.Generator, count: int) -> Sequences: ...

    @abc.abstractmethod
    def vocabulary(self) -> int: ...

    def answer_length(self) -> int:
        return 1

    def build(self, context: Context) -> Task:
        self.generate(np.random.default_rng(0), 1)  # Which checks the fields together.
        return token_task(self.generate, self.vocabulary(), answer_length=self.answer_length())


class _Symbols(_Generated):
    symbols: PositiveInt = 16
    """n, the number of symbols."""

    def vocabulary(self) -> int:
        return self.symbols + 1


def _require(condition: bool, rule: str, value: int) -> None:
    if not condition:
        raise InputError(f"{rule}; got {value}.")


def _sequences(inputs: np.ndarray, targets: np.ndarray, asked: np.ndarray) -> Sequences:
    """`inputs` and `targets` are [count, T], and `asked` that or [T]."""
    targets, asked = (np.broadcast_to(x, inputs.shape) for x in (targets, asked))
    return Sequences(inputs, targets, np.ones(inputs.shape, bool), asked)


def _next_tokens(stream: np.ndarray, asked: np.ndarray) -> Sequences:
    """`stream` [count, T + 1] as inputs, each with the next token as its target."""
    return _sequences(stream[:, :-1], stream[:, 1:], asked)


class Needle(_Symbols):
    """Retrieval: a 0 precedes the needle, in the first half; a last 0 asks for it.

    That is the only target. With probability `label_noise` it is a random symbol instead.
    """

    label_noise: fields.Fraction = 0.0
    """The probability of a random target, in held-out data too."""

    def generate(self, rng: np.random.Generator, count: int) -> Sequences:
        length, symbols, label_noise = self.length, self.symbols, self.label_noise
        _require(length >= 4, "task.length must be at least 4", length)
        inputs = rng.integers(1, symbols + 1, (count, length), dtype=np.int32)
        rows, where = np.arange(count), rng.integers(1, length // 2, count)
        inputs[rows, where - 1] = inputs[:, -1] = 0
        answers = inputs[rows, where]
        if label_noise:
            noisy = rng.random(count) < label_noise
            answers = np.where(noisy, rng.integers(1, symbols + 1, count), answers)
        return _sequences(inputs, answers[:, None], np.arange(length) == length - 1)


class Copy(_Symbols):
    """length / 2 symbols and a 0, from which on the targets are that string."""

    reverse: bool = True
    """The targets are the string backwards."""

    def answer_length(self) -> int:
        return self.length // 2

    def generate(self, rng: np.random.Generator, count: int) -> Sequences:
        length = self.length
        _require(length % 2 == 0, "task.length must be even", length)
        string = rng.integers(1, self.symbols + 1, (count, length // 2))
        answer = string[:, ::-1] if self.reverse else string
        stream = np.hstack([string, np.zeros((count, 1), int), answer])
        return _next_tokens(stream, np.arange(length) >= length // 2)


class Stack(_Symbols):
    """A symbol is pushed or a 0 pops, with even odds where both can. A pop's target is the top."""

    depth: PositiveInt = 10
    """The most symbols on the stack."""

    def generate(self, rng: np.random.Generator, count: int) -> Sequences:
        length, depth = self.length, self.depth
        _require(length >= 2, "task.length must be at least 2", length)
        inputs, targets = rng.integers(1, self.symbols + 1, (2, count, length))
        rows, height = np.arange(count), np.zeros(count, int)
        held = np.zeros((count, depth + 1), int)
        for t in range(length):
            pops = (height == depth) | ((height > 0) & (rng.random(count) < 0.5))
            inputs[pops, t], targets[:, t] = 0, held[rows, height]
            height += np.where(pops, -1, 1)
            held[rows[~pops], height[~pops]] = inputs[~pops, t]
        return _sequences(inputs, targets, inputs == 0)


class KeysValues(_Symbols):
    """Pairs of a key and a value string, then one key again; the targets are its value.

    Keys are distinct strings of 1…n, and values are strings of n + 1…2n.
    """

    pairs: PositiveInt = 4
    """Keys in a sequence, each with its value."""
    string_length: PositiveInt = 1
    """Symbols in a key, and in a value."""

    def vocabulary(self) -> int:
        return 2 * self.symbols + 1

    def answer_length(self) -> int:
        return self.string_length

    def generate(self, rng: np.random.Generator, count: int) -> Sequences:
        length, symbols, pairs = self.length, self.symbols, self.pairs
        size = self.string_length
        possible, expected = symbols**size, 2 * size * (pairs + 1) - 1
        _require(possible < 2**63, "task.symbols ^ task.string_length must be below 2^63", possible)
        _require(
            pairs <= possible, f"task.pairs must be at most the {possible} distinct keys", pairs
        )
        _require(length == expected, f"task.length must be {expected} for these pairs", length)
        numbers = distinct(rng, np.full(count, possible), pairs)
        keys = 1 + numbers[..., None] // symbols ** np.arange(size) % symbols
        values = rng.integers(symbols + 1, 2 * symbols + 1, keys.shape)
        table = np.concatenate([keys, values], axis=-1)
        asked = table[np.arange(count), rng.integers(pairs, size=count)]
        stream = np.hstack([table.reshape(count, -1), asked])
        return _next_tokens(stream, np.arange(length) >= length - size)


class Modular(_Symbols):
    """Random u and (a·u + b) mod n in turn, all from 0 to n − 1; each u's target is what follows.

    Each sequence draws its a and b below difficulty · n.
    """

    examples: PositiveInt = 8
    """Pairs of u and (a·u + b) mod n in a sequence."""
    difficulty: float = Field(default=0.5, gt=0, le=1)
    """The fraction of n below which a and b lie."""

    def vocabulary(self) -> int:
        return self.symbols

    def generate(self, rng: np.random.Generator, count: int) -> Sequences:
        length, symbols, examples = self.length, self.symbols, self.examples
        _require(length == 2 * examples - 1, "task.length must be 2 × task.examples − 1", length)
        a, b = rng.integers(math.ceil(round(self.difficulty * symbols, 9)), size=(2, count, 1))
        u = rng.integers(symbols, size=(count, examples))
        stream = np.stack([u, (a * u + b) % symbols], axis=-1).reshape(count, -1)
        return _next_tokens(stream, np.arange(length) % 2 == 0)


class Parity(_Generated):
    """Random bits, 0 and 1; each target is the parity so far."""

    def vocabulary(self) -> int:
        return 2

    def generate(self, rng: np.random.Generator, count: int) -> Sequences:
        bits = rng.integers(2, size=(count, self.length))
        return _sequences(bits, bits.cumsum(1) % 2, np.ones(self.length, bool))


class Recall(_Symbols):
    """Multi-query associative recall (Arora et al., 2023): pairs, then each key once among 0s.

    Keys are below n and values from n to 2n − 1. A key's second place follows a power law.
    """

    pairs: PositiveInt = 4
    """Keys in a sequence, each with its value. The vocabulary is twice `symbols`."""

    def vocabulary(self) -> int:
        return 2 * self.symbols

    def generate(self, rng: np.random.Generator, count: int) -> Sequences:
        length, symbols, pairs = self.length, self.symbols, self.pairs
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
