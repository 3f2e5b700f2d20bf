"""The trainer's SMT and DMT objectives: the functions of `losses.py` on a batch of windows.

A window holds `context` inputs, the last of which is x_0, and then the inputs that follow.
A context that is all padding means that nothing has been read: its memory is the empty one.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.data.sequences import Sequences, Window
from srwm_smt.ops import sharding
from srwm_smt.smt import losses
from srwm_smt.smt.chunks import Metrics, sum_of_chunks
from srwm_smt.smt.networks import RNN, MemoryCore, Model


def smt_window(context: int, future: int, splits: int) -> Window:
    """The inputs that `smt_loss` needs."""
    return Window(context, splits + max(future - 2, 0), memories=splits)


def rollout_window(context: int, rollout: int) -> Window:
    """The inputs that `dmt_loss` needs."""
    return Window(context, rollout - 1, memories=rollout)


def smt_loss(
    model: Model,
    batch: Sequences,
    key: jax.Array,
    *,
    context: int,
    future: int,
    splits: int,
    dynamics_weight: float | None,
    uniformity_weight: float,
    far_splits: int = 0,
    step_weight: float = 0.0,
    detach: bool = False,
    noise: float = 0.0,
) -> tuple[jax.Array, Metrics]:
    """L_dec + λ_dyn L_dyn + λ_unif L_unif, at the cut points t = 0…splits−1 of each window.

    With `detach`, L_dyn does not reach the encoder. The updater reads m_t plus Gaussian `noise`
    of that deviation, and must still reach m_{t+1}. A weight of None trains the teacher alone.
    `far_splits` and `step_weight` are as the config's fields of those names.
    """
    teacher, rnn, axis = model.teacher, model.rnn, sharding.batch_axis()
    times = context - 1 + np.arange(splits + 1)
    memories = teacher.encode(batch.inputs, batch.input_mask, times=times)
    at_cuts, has_read = memories[:, :-1], batch.input_mask[:, times[:-1]]

    def decoded(memories: jax.Array, times: Any, future: int) -> Metrics:
        return teacher.decoder_scores(memories, batch, future=future, times=times, axis_name=axis)

    near = 1 if far_splits else future
    decoder = decoded(at_cuts, times[:-1], near)
    if far_splits:
        # One from each stretch of the window, so that no step lacks the memories that matter.
        shift = jax.random.uniform(jax.random.fold_in(key, 2))
        cuts = ((np.arange(far_splits) + shift) * splits / far_splits).astype(int)
        far = decoded(at_cuts[:, cuts], context - 1 + cuts, future)
        decoder = jax.tree.map(lambda a, b: (a + b) / 2, decoder, far)
    spread = losses.uniformity_loss(at_cuts, key, mask=has_read, axis_name=axis)
    loss = decoder["loss"] + uniformity_weight * spread
    metrics = {f"decoder_{name}": x for name, x in decoder.items()} | {"uniformity_loss": spread}
    if dynamics_weight is None:
        return loss, metrics

    def cell(memory: jax.Array, step: Any) -> jax.Array:
        x, has_read, jitter = step
        memory = memory + noise * jitter if noise else memory
        return rnn.core.update(or_empty(rnn.core, memory, has_read), rnn.embed(x))

    labels = jax.lax.stop_gradient(memories) if detach else memories
    following, key = batch.take(times[1:]), jax.random.fold_in(key, 1)
    jitter = sharding.own_draw(jax.random.normal, key, at_cuts.shape) if noise else None
    steps, mask = (following.inputs, has_read, jitter), following.input_mask
    stepped = losses.one_step(cell, labels[:, 0], steps, labels[:, 1:])
    dynamics = sharding.masked_mean(losses.squared_error(stepped, labels[:, 1:]), mask, axis)
    if step_weight:
        scores = decoded(stepped, times[1:], near)
        loss += step_weight * scores["loss"]
        metrics |= {f"step_{name}": x for name, x in scores.items()}
    return loss + dynamics_weight * dynamics, metrics | {"dynamics_loss": dynamics}


def dmt_loss(
    model: Model,
    batch: Sequences,
    *,
    context: int,
    label_every: int,
    truncate: int | None,
    dynamics_weight: float,
) -> tuple[jax.Array, Metrics]:
    """λ `losses.rollout_loss` at every k-th step from m̂_0 = m_0, plus the readout's loss at each.

    The readout's loss never trains the updater. This form runs in chunks that end where a
    truncation meets a label, so that only one chunk's activations exist at a time.
    """
    teacher, steps = jax.lax.stop_gradient(model.teacher), batch.take(slice(context - 1, None))
    length = steps.input_mask.shape[1]
    size = min(math.lcm(truncate or length, label_every), length)
    labelled = np.arange(label_every, size + 1, label_every)
    # Steps before the last truncation ahead of a label get no gradient, so run them forward only.
    frozen = min((label_every - 1) // truncate * truncate, size - 1) if truncate else 0
    label_count, target_count = count(steps.input_mask[:, ::label_every]), count(steps.target_mask)
    padded = batch.padded(context + length + -length % size)

    def encode(window: Sequences, times: Any) -> jax.Array:
        return teacher.encode(window.inputs, window.input_mask, times=context - 1 + times)

    # The windowed teacher labels each chunk as it comes, so that its memory use stays flat.
    labelled_first = length + -length % size if teacher.one_pass else 0
    known = encode(padded, np.arange(0, labelled_first + 1, label_every))

    def labels(window: Sequences, t: jax.Array) -> jax.Array:
        if teacher.one_pass:
            return known[:, (t + labelled) // label_every]
        return encode(window, labelled)

    def chunk(rnn: RNN, memory: jax.Array, t: jax.Array) -> tuple[jax.Array, Any]:
        window = padded.take(t + np.arange(context + size))
        now, following = window.take(slice(context - 1, -1)), window.take(slice(context, None))
        start = or_empty(rnn.core, memory, now.input_mask[:, 0])
        memories = _roll_out(rnn.core, start, rnn.embed(following.inputs), frozen, truncate)

        features = rnn.core.read_rollout(jax.lax.stop_gradient(memories[:, :-1]))
        sums = rnn.head.summed_scores(features, now.targets, now.target_mask)
        means = {f"readout_{name}": x / target_count for name, x in sums.items()}
        means["dynamics_loss"] = jnp.zeros(())
        if len(labelled):
            errors = losses.squared_error(memories[:, labelled], labels(window, t))
            has_label = following.input_mask[:, labelled - 1]
            means["dynamics_loss"] = errors.sum(where=has_label) / label_count
        loss = dynamics_weight * means["dynamics_loss"] + means["readout_loss"]
        return loss, (memories[:, -1], means)

    *sums, _ = sum_of_chunks(chunk, model.rnn, known[:, 0], np.arange(0, length, size))
    return sharding.total(tuple(sums))


def or_empty(core: MemoryCore, memory: jax.Array, has_read: jax.Array) -> jax.Array:
    """`memory` [B, K, D] where `has_read` [B], and the empty memory elsewhere."""
    return jnp.where(has_read[:, None, None], memory, core.empty_memory())


def count(mask: jax.Array) -> jax.Array:
    """How often `mask` holds on all devices, and at least 1."""
    return jnp.maximum(sharding.total(mask.sum()), 1)


def _roll_out(
    core: MemoryCore, start: jax.Array, x: jax.Array, frozen: int, truncate: int | None
) -> jax.Array:
    """x [B, T, D] → [B, T + 1, K, D], `start` included. The first `frozen` get no gradient."""
    memories = start[:, None]
    if frozen:
        reached = jax.lax.stop_gradient(core.roll_out(start, x[:, :frozen])[0])
        memories = jnp.concatenate([memories, reached], axis=1)
    reached, _ = core.roll_out(memories[:, -1], x[:, frozen:], truncate=truncate)
    return jnp.concatenate([memories, reached], axis=1)
