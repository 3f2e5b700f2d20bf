"""The losses that train any core, each on sequences [B, T] read from its initial state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.data.sequences import Sequences
from srwm_smt.ops import sharding
from srwm_smt.smt.chunks import Metrics, sum_of_chunks
from srwm_smt.smt.losses import squared_error
from srwm_smt.smt.networks import RNN, Model
from srwm_smt.smt.objectives import count

_Terms = Callable[[RNN, Any, jax.Array, jax.Array], tuple[jax.Array, tuple[Any, Metrics]]]
"""(rnn, state, times [n], key) → those steps' part of the loss, the state, and of the metrics."""


def bptt_loss(
    rnn: RNN, batch: Sequences, key: jax.Array, truncate: int | None = None
) -> tuple[jax.Array, Metrics]:
    """The task's loss, with gradients cut every `truncate` steps or never."""
    padded, targets = _padded(batch, truncate), count(batch.target_mask)

    def terms(rnn: RNN, state: Any, times: jax.Array, key: jax.Array) -> Any:
        now = padded.take(times)
        features, state = rnn.core(rnn.embed(now.inputs), state, key=key)
        sums = rnn.head.summed_scores(features, now.targets, now.target_mask)
        parts = {name: x / targets for name, x in sums.items()}
        return parts.pop("loss"), (state, parts)

    return _summed(terms, rnn, padded, key, truncate)


def taught_loss(
    model: Model, batch: Sequences, key: jax.Array, *, truncate: int | None, dynamics_weight: float
) -> tuple[jax.Array, Metrics]:
    """DMT for a `TaughtCore`: λ mean (m̂_t − m_t)² at every step, plus the readout's loss.

    The readout's loss never trains the core.
    """
    padded = _padded(batch, truncate)
    inputs, targets = count(batch.input_mask), count(batch.target_mask)
    labels = jax.lax.stop_gradient(model.teacher).encode(padded.inputs, padded.input_mask)

    def terms(rnn: RNN, state: Any, times: jax.Array, key: jax.Array) -> Any:
        now = padded.take(times)
        memories, state = rnn.core.memories(rnn.embed(now.inputs), state, key=key)
        features = rnn.core.read(jax.lax.stop_gradient(memories))
        sums = rnn.head.summed_scores(features, now.targets, now.target_mask)
        parts = {f"readout_{name}": x / targets for name, x in sums.items()}
        errors = squared_error(memories, labels[:, times])
        parts["dynamics_loss"] = errors.sum(where=now.input_mask) / inputs
        return dynamics_weight * parts["dynamics_loss"] + parts["readout_loss"], (state, parts)

    return _summed(terms, model.rnn, padded, key, truncate)


def _padded(batch: Sequences, truncate: int | None) -> Sequences:
    """To a whole number of chunks."""
    length = batch.input_mask.shape[1]
    return batch.padded(length + -length % min(truncate or length, length))


def _summed(
    terms: _Terms, rnn: RNN, batch: Sequences, key: jax.Array, truncate: int | None
) -> tuple[jax.Array, Metrics]:
    """Adds up `terms` chunk by chunk, so that only one chunk's activations exist at a time."""
    size, length = batch.input_mask.shape

    def chunk(rnn: RNN, state: Any, times: jax.Array) -> Any:
        # Taken anew, since a learned initial state needs its gradient.
        first = rnn.core.initial_state(size)
        state = jax.tree.map(lambda new, old: jnp.where(times[0] == 0, new, old), first, state)
        return terms(rnn, state, times, jax.random.fold_in(key, times[0]))

    if truncate is None or truncate >= length:
        loss, (state, metrics) = terms(rnn, None, jnp.arange(length), key)
    else:
        times = np.arange(length).reshape(-1, truncate)
        loss, metrics, state = sum_of_chunks(chunk, rnn, rnn.core.initial_state(size), times)
    loss, metrics = sharding.total((loss, metrics))
    norm = rnn.core.fast_weight_norm(jax.lax.stop_gradient(state))
    return loss, metrics | ({} if norm is None else {"max_fast_weight_norm": norm})
