"""The losses of SMT and DMT, each on a batch of windows.

A window holds `context` inputs, the last of which is x_0, and then the inputs that follow.
A context that is all padding means that nothing has been read: its memory is the empty one.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.data.sequences import Sequences, Window
from srwm_smt.smt.heads import Head
from srwm_smt.smt.labels import teacher_memories
from srwm_smt.smt.networks import MemoryCore, Model
from srwm_smt.training import mesh, parameters
from srwm_smt.training.chunks import sum_of_chunks
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import Metrics

_UNIFORMITY_TOKENS = 512


def smt_window(context: int, future: int, splits: int) -> Window:
    """The inputs that `smt_loss` needs."""
    return Window(context, splits + max(future - 2, 0), memories=splits)


def rollout_window(context: int, rollout: int) -> Window:
    """The inputs that `dmt_loss` needs."""
    return Window(context, rollout - 1, memories=rollout)


def uniformity(memories: jax.Array, mask: jax.Array, key: jax.Array) -> jax.Array:
    """L_unif = log mean_{a<b} exp(−2‖z_a − z_b‖²), over memory tokens z of unit length.

    The tokens are drawn from those of `memories` [B, N, K, D] where `mask` [B, N] holds.
    """
    memories, mask = mesh.whole_batch(memories), mesh.whole_batch(mask)
    *_, count, width = memories.shape
    z, mask = memories.reshape(-1, width) / width**0.5, jnp.repeat(mask.ravel(), count)
    if len(z) > _UNIFORMITY_TOKENS:
        _, drawn = jax.lax.top_k(jax.random.uniform(key, mask.shape) + mask, _UNIFORMITY_TOKENS)
        z, mask = z[drawn], mask[drawn]
    pairs = mask[:, None] & mask & ~jnp.eye(len(z), dtype=bool)
    squares = jnp.square(z).sum(-1)  # All 1, but for a bottleneck's memories.
    kernel = jnp.exp(-2 * (squares[:, None] + squares - 2 * z @ z.T))
    return jnp.log(jnp.where(pairs.any(), (kernel * pairs).sum() / jnp.maximum(pairs.sum(), 1), 1))


def smt_loss(
    model: Model,
    batch: Sequences,
    key: jax.Array,
    *,
    context: int,
    future: int,
    splits: int,
    dynamics_weight: float,
    uniformity_weight: float,
    detach: bool = False,
    noise: float = 0.0,
) -> tuple[jax.Array, Metrics]:
    """L_dec + λ_dyn L_dyn + λ_unif L_unif, at the splits t = 0…splits−1 of each window.

    Neighbouring splits share their encodings. With `detach`, L_dyn does not reach the encoder.
    The updater reads m_t plus Gaussian `noise` of that deviation, and must still reach m_{t+1}.
    A core with no updater has no L_dyn.
    """
    teacher, rnn = model.teacher, model.rnn
    times = np.arange(splits)
    now, following = batch.take(context - 1 + times), batch.take(context + times)
    memories = teacher_memories(teacher, batch, np.arange(splits + 1), context)

    ahead = batch.take(context - 1 + times[:, None] + np.arange(future))
    predictions = teacher.decode(memories[:, :-1], ahead.inputs[:, :, 1:])
    defined = ahead.target_mask & now.input_mask[..., None]
    decoder = _mean_scores(teacher.head, predictions, ahead.targets, defined)

    spread = uniformity(memories[:, :-1], now.input_mask, key)
    loss = decoder["loss"] + uniformity_weight * spread
    metrics = _named("decoder", decoder) | {"uniformity_loss": spread}
    if not isinstance(rnn.core, MemoryCore):
        return loss, metrics

    labels = jax.lax.stop_gradient(memories) if detach else memories
    start = labels[:, :-1]
    if noise:
        start += noise * mesh.own_draw(jax.random.normal, jax.random.fold_in(key, 1), start.shape)
    start = jnp.where(now.input_mask[..., None, None], start, rnn.core.empty_memory())
    predicted = rnn.core.update(start, rnn.embed(following.inputs))
    errors = jnp.square(predicted - labels[:, 1:]).mean((-2, -1))
    dynamics = mesh.batch_mean(errors, following.input_mask)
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
    """λ mean (m̂_t − m_t)² at every k-th step of a rollout, plus the readout's loss at each.

    The rollout starts from m̂_0 = m_0. The readout's loss never trains the dynamics. It runs in
    chunks that end where a cut meets a label, and only one chunk's activations exist at a time.
    """
    teacher, steps = jax.lax.stop_gradient(model.teacher), batch.take(slice(context - 1, None))
    length = steps.input_mask.shape[1]
    size = min(math.lcm(truncate or length, label_every), length)
    labelled = np.arange(label_every, size + 1, label_every)
    # No label's gradient reaches a chunk's steps before the last cut ahead of its first label.
    unreached = min((label_every - 1) // truncate * truncate, size - 1) if truncate else 0
    label_count, target_count = (
        jnp.maximum(mesh.total(mask.sum()), 1)
        for mask in (steps.input_mask[:, ::label_every], steps.target_mask)
    )
    padded = batch.padded(context + length + -length % size)
    params, rebuild = parameters.split(model.rnn)
    # The windowed teacher labels each chunk as it comes, so that its memory stays flat.
    ahead = np.arange(0, length + -length % size + 1, label_every) if teacher.one_pass else [0]
    known = teacher_memories(teacher, padded, np.asarray(ahead), context)

    def labels(window: Sequences, t: jax.Array) -> jax.Array:
        if teacher.one_pass:
            return known[:, (t + labelled) // label_every]
        return teacher_memories(teacher, window, labelled, context)

    def chunk(params: Params, memory: jax.Array, t: jax.Array) -> tuple[jax.Array, Any]:
        rnn, window = rebuild(params), padded.take(t + np.arange(context + size))
        now, following = window.take(slice(context - 1, -1)), window.take(slice(context, None))
        start = jnp.where(now.input_mask[:, 0, None, None], memory, rnn.core.empty_memory())
        memories = _roll_out(rnn.core, start, rnn.embed(following.inputs), unreached, truncate)

        predictions = rnn.head(rnn.core.read_rollout(jax.lax.stop_gradient(memories[:, :-1])))
        scores = _named("readout", rnn.head.scores(predictions, now.targets))
        means = {
            k: jnp.where(now.target_mask, x, 0).sum() / target_count for k, x in scores.items()
        }
        means["dynamics_loss"] = jnp.zeros(())
        if len(labelled):
            errors = memories[:, labelled] - labels(window, t)
            errors = jnp.where(following.input_mask[:, labelled - 1, None, None], errors, 0)
            means["dynamics_loss"] = jnp.square(errors).mean((-2, -1)).sum() / label_count
        loss = dynamics_weight * means["dynamics_loss"] + means["readout_loss"]
        return loss, (memories[:, -1], means)

    *sums, _ = sum_of_chunks(chunk, params, known[:, 0], np.arange(0, length, size))
    return mesh.total(tuple(sums))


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


def _mean_scores(
    head: Head, predictions: jax.Array, targets: jax.Array, mask: jax.Array
) -> Metrics:
    return {name: mesh.batch_mean(x, mask) for name, x in head.scores(predictions, targets).items()}


def _named(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}
