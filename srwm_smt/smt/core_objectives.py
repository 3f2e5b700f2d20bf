"""The losses that train any core, each on sequences [B, T] read from its initial state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.data.sequences import Sequences
from srwm_smt.nn import Core
from srwm_smt.smt.labels import every_teacher_memory
from srwm_smt.smt.networks import RNN, Model
from srwm_smt.training import mesh, parameters
from srwm_smt.training.chunks import sum_of_chunks
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import Metrics

_Terms = Callable[[RNN, Any, jax.Array, jax.Array], tuple[jax.Array, tuple[Any, Metrics]]]
"""(rnn, state, times [n], key) → those steps' share of the loss, the state, and metrics' shares."""


def bptt_loss(
    rnn: RNN, batch: Sequences, key: jax.Array, truncate: int | None = None
) -> tuple[jax.Array, Metrics]:
    """The task's loss, with gradients cut every `truncate` steps or never."""
    padded, targets = _padded(batch, truncate), _count(batch.target_mask)

    def terms(rnn: RNN, state: Any, times: jax.Array, key: jax.Array) -> Any:
        now = padded.take(times)
        predictions, state = rnn(now.inputs, state, key=key)
        scores = rnn.head.scores(predictions, now.targets)
        shares = {k: jnp.where(now.target_mask, x, 0).sum() / targets for k, x in scores.items()}
        return shares.pop("loss"), (state, shares)

    return _summed(terms, rnn, padded, key, truncate)


def taught_loss(
    model: Model, batch: Sequences, key: jax.Array, *, truncate: int | None, dynamics_weight: float
) -> tuple[jax.Array, Metrics]:
    """DMT for a `TaughtCore`: λ mean (m̂_t − m_t)² at every step, plus the readout's loss.

    The readout's loss never trains the core.
    """
    padded = _padded(batch, truncate)
    inputs, targets = _count(batch.input_mask), _count(batch.target_mask)
    labels = every_teacher_memory(jax.lax.stop_gradient(model.teacher), padded)

    def terms(rnn: RNN, state: Any, times: jax.Array, key: jax.Array) -> Any:
        now = padded.take(times)
        memories, state = rnn.core.memories(rnn.embed(now.inputs), state, key=key)
        predictions = rnn.head(rnn.core.read(jax.lax.stop_gradient(memories)))
        shares = {
            f"readout_{name}": jnp.where(now.target_mask, x, 0).sum() / targets
            for name, x in rnn.head.scores(predictions, now.targets).items()
        }
        errors = jnp.square(memories - labels[:, times]).mean((-2, -1))
        shares["dynamics_loss"] = jnp.where(now.input_mask, errors, 0).sum() / inputs
        return dynamics_weight * shares["dynamics_loss"] + shares["readout_loss"], (state, shares)

    return _summed(terms, model.rnn, padded, key, truncate)


def _count(mask: jax.Array) -> jax.Array:
    return jnp.maximum(mesh.total(mask.sum()), 1)


def _padded(batch: Sequences, truncate: int | None) -> Sequences:
    """To a whole number of chunks."""
    length = batch.input_mask.shape[1]
    return batch.padded(length + -length % min(truncate or length, length))


def _summed(
    terms: _Terms, rnn: RNN, batch: Sequences, key: jax.Array, truncate: int | None
) -> tuple[jax.Array, Metrics]:
    """Adds up `terms` chunk by chunk, so that only one chunk's activations exist at a time."""
    size, length = batch.input_mask.shape
    if truncate is None or truncate >= length:
        loss, (state, metrics) = terms(rnn, None, jnp.arange(length), key)
        return _totals(loss, metrics, rnn.core, state)
    params, rebuild = parameters.split(rnn)

    def chunk(params: Params, state: Any, times: jax.Array) -> Any:
        rnn, start = rebuild(params), times[0]
        # Taken anew, since a learned initial state needs its gradient.
        first = rnn.core.initial_state(size)
        state = jax.tree.map(lambda new, old: jnp.where(start == 0, new, old), first, state)
        return terms(rnn, state, times, jax.random.fold_in(key, start))

    times = np.arange(length).reshape(-1, truncate)
    loss, metrics, state = sum_of_chunks(chunk, params, rnn.core.initial_state(size), times)
    return _totals(loss, metrics, rnn.core, state)


def _totals(loss: jax.Array, metrics: Metrics, core: Core, state: Any) -> tuple[jax.Array, Metrics]:
    """The sums over devices, and the size of the fast weights in the last `state`."""
    loss, metrics = mesh.total((loss, metrics))
    norm = core.fast_weight_norm(jax.lax.stop_gradient(state))
    return loss, metrics | ({} if norm is None else {"max_fast_weight_norm": norm})
