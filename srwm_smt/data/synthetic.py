"""Generated tasks. Symbols are 1…n, and 0 is the control token."""

import dataclasses
from collections.abc import Callable

import numpy as np

from srwm_smt.data.sequences import Sequences, Window, cut_windows
from srwm_smt.errors import InputError

# Fixed, so that every run is scored on the same sequences whatever its seed.
_HELD_OUT_SEEDS = {"valid": 0x7A11D, "test": 0x7E57}
_HELD_OUT_COUNT = 4096


def needle(rng: np.random.Generator, count: int, *, length: int, symbols: int) -> Sequences:
    """Retrieval: a 0 precedes the needle, in the first half; a last 0 asks for it.

    Returns [count, length] sequences whose only target is at the last position.
    """
    if length < 4 or symbols < 1:
        raise InputError(f"Retrieval needs length ≥ 4 and symbols ≥ 1, got {length} and {symbols}.")
    inputs = rng.integers(1, symbols + 1, (count, length), dtype=np.int32)
    rows, where = np.arange(count), rng.integers(1, length // 2, count)
    inputs[rows, where - 1] = inputs[:, -1] = 0
    targets = np.zeros_like(inputs)
    targets[:, -1] = inputs[rows, where]
    return Sequences(inputs, targets, np.ones(inputs.shape, bool), targets > 0)


@dataclasses.dataclass(frozen=True)
class Generated:
    """A `Source` that draws fresh sequences from `generate(rng, count)`."""

    generate: Callable[[np.random.Generator, int], Sequences]

    def windows(self, rng: np.random.Generator, at_start: np.ndarray, window: Window) -> Sequences:
        return cut_windows(rng, self.generate(rng, len(at_start)), at_start, window)

    def held_out(self, split: str, count: int) -> Sequences:
        rng = np.random.default_rng(_HELD_OUT_SEEDS[split])
        return self.generate(rng, count or _HELD_OUT_COUNT)
