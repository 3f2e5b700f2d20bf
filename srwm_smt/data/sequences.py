"""A batch of sequences, and the windows that training cuts from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ALL = slice(None)


class Sequences(NamedTuple):
    """A batch in which `targets[:, t]` is to be predicted from `inputs[:, :t + 1]`.

    Attributes:
        inputs: [B, T, ...].
        targets: [B, T, ...].
        input_mask: [B, T] bool, false at padding.
        target_mask: [B, T] bool, false where there is nothing to predict.
    """

    inputs: Any
    targets: Any
    input_mask: Any
    target_mask: Any

    def take(self, positions: Any) -> "Sequences":
        """Indexes time in every field.

        Args:
            positions: a slice, or an array of positions whose axes replace T.

        Returns:
            The batch at those positions.
        """
        return Sequences(*(field[:, positions] for field in self))

    def at_targets(self, x: Any, count: int, noise: Any = 0.0) -> tuple[Any, "Sequences"]:
        """Keeps `count` steps of each sequence, those with a target first, to spare a readout.

        Args:
            x: [B, T, ...], such as memories.
            count: the steps to keep. 0 keeps all.
            noise: [B, T] from 0 to 1, which chooses among more targets than that.

        Returns:
            `x` and the batch at those steps, in no particular order.
        """
        if not 0 < count < self.target_mask.shape[1]:
            return x, self
        steps = jax.lax.top_k(2.0 * self.target_mask + noise, count)[1]
        x, *fields = (jax.vmap(lambda row, at: row[at])(y, steps) for y in (x, *self))
        return x, Sequences(*fields)

    def padded(self, length: int) -> "Sequences":
        """Pads every field on the right with zeros, so that the new steps are masked.

        Args:
            length: the new T.

        Returns:
            The longer batch.
        """
        steps = (0, length - self.input_mask.shape[1])
        return Sequences(*(jnp.pad(x, [(0, 0), steps] + [(0, 0)] * (x.ndim - 2)) for x in self))


class Window(NamedTuple):
    """A stretch of a sequence: `before` inputs of context, then `after` more.

    An objective is centred on the `memories` consecutive memories that begin with the one
    formed from the context. A source keeps those inside the sequence where it can. Of the windows
    that it cuts from inside whole sequences, `target_share` have a context that ends at a target.
    """

    before: int
    after: int
    memories: int
    target_share: float = 0.125


def cut_windows(
    rng: np.random.Generator,
    sequences: Sequences,
    at_start: np.ndarray,
    window: Window,
    rows: Any = ALL,
) -> Sequences:
    """Cuts a window from each of `sequences`, the `rows` of a batch, padded beyond both ends."""
    batch, (own, length) = len(at_start), sequences.input_mask.shape
    ends = length - sequences.input_mask[:, ::-1].argmax(1)  # Before each one's padding.
    last = np.maximum(ends + 1 - window.memories, 0)
    # Drawn wide and clipped, so that the memories at either end come up as often as the rest.
    offsets = rng.integers(1 - window.memories, length + 1, batch)[rows]
    offsets = np.where(offsets > 0, offsets * (ends + 1) // (length + 1), offsets)
    # Where targets are sparse, the memories that must answer would otherwise hardly be trained.
    after_a_target = (rng.random((batch, length))[rows] + sequences.target_mask).argmax(1) + 1
    offsets = np.where(rng.random(batch)[rows] < window.target_share, after_a_target, offsets)
    offsets = np.where(at_start[rows], 0, offsets.clip(0, last))
    positions = offsets[:, None] + np.arange(-window.before, window.after)
    inside = (positions >= 0) & (positions < length)
    index = np.arange(own)[:, None], positions.clip(0, length - 1)
    inputs, targets, input_mask, target_mask = (field[index] for field in sequences)
    return Sequences(inputs, targets, input_mask & inside, target_mask & inside)
