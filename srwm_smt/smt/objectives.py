"""The objectives of SMT, DMT and BPTT: the functions of `losses.py` on a batch of windows.

A window holds `context` inputs, the last of which is x_0, and then the inputs that follow.
A context that is all padding means that nothing has been read: its memory is the initial one.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.data.sequences import Sequences, Window
from srwm_smt.ops import sharding
from srwm_smt.ops.sequence import where_rows
from srwm_smt.smt import losses, rollouts
from srwm_smt.smt.heads import scores_of
from srwm_smt.smt.networks import RNN, Model, ReadCore
from srwm_smt.smt.rollouts import Metrics, Rollout
from srwm_smt.smt.teacher import Teacher


def smt_window(context: int, future: int, splits: int) -> Window:
    """The inputs that `smt_loss` needs."""
    return Window(context, splits + max(future - 2, 0), memories=splits)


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
    scored: int = 0,
    step_weight: float = 0.0,
    detach: bool = False,
    noise: float = 0.0,
) -> tuple[jax.Array, Metrics]:
    """L_dec + λ_dyn L_dyn + λ_unif L_unif, at the prefixes t = 0…splits−1 of each window.

    With `detach`, L_dyn does not reach the encoder. The updater reads m_t plus Gaussian `noise`
    of that deviation, and must still reach m_{t+1}. A weight of None trains the teacher alone.
    `far_splits`, `scored` and `step_weight` are as the config's fields of those names.
    """
    teacher, rnn, axis = model.teacher, model.rnn, sharding.batch_axis()
    times = context - 1 + np.arange(splits + 1)
    memories = teacher.encode(batch.inputs, batch.input_mask, times=times)
    current, has_read = memories[:, :-1], batch.input_mask[:, times[:-1]]

    def decoded(memories: jax.Array, times: Any, future: int) -> Metrics:
        steps = batch
        if future == 1 and scored:
            (memories, steps), times = _at_targets(memories, batch.take(times), scored, key), None
        return teacher.decoder_scores(memories, steps, future=future, times=times, axis_name=axis)

    near = 1 if far_splits else future
    decoder = decoded(current, times[:-1], near)
    if far_splits:
        # One from each stretch of the window, so that no step lacks the memories that matter.
        shift = jax.random.uniform(jax.random.fold_in(key, 2))
        drawn = ((np.arange(far_splits) + shift) * splits / far_splits).astype(int)
        far = decoded(current[:, drawn], context - 1 + drawn, future)
        decoder = jax.tree.map(lambda a, b: (a + b) / 2, decoder, far)
    loss, metrics = decoder["loss"], {f"decoder_{name}": x for name, x in decoder.items()}
    if uniformity_weight:
        spread = losses.uniformity_loss(current, key, mask=has_read, axis_name=axis)
        loss, metrics = loss + uniformity_weight * spread, metrics | {"uniformity_loss": spread}
    if dynamics_weight is None:
        return loss, metrics

    def cell(memory: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
        x, has_read, jitter = step
        memory = memory + noise * jitter if noise else memory
        memory = where_rows(has_read, memory, rnn.core.empty_memory())
        return (rnn.core.update(memory, rnn.embed(x)),) * 2

    labels = jax.lax.stop_gradient(memories) if detach else memories
    following, key = batch.take(times[1:]), jax.random.fold_in(key, 1)
    jitter = sharding.own_draw(jax.random.normal, key, current.shape) if noise else None
    steps, mask = (following.inputs, has_read, jitter), following.input_mask
    dynamics, stepped = losses.dynamics_loss(
        cell, labels[:, 0], steps, labels[:, 1:], mask=mask, axis_name=axis, has_aux=True
    )
    if step_weight:
        scores = decoded(stepped, times[1:], near)
        loss += step_weight * scores["loss"]
        metrics |= {f"step_{name}": x for name, x in scores.items()}
    return loss + dynamics_weight * dynamics, metrics | {"dynamics_loss": dynamics}


def dmt_loss(
    model: Model,
    batch: Sequences,
    key: jax.Array,
    *,
    rollout: Rollout,
    context: int,
    label_every: int,
    truncate: int | None,
    dynamics_weight: float,
    scored: int = 0,
) -> tuple[jax.Array, Metrics]:
    """λ `losses.rollout_loss` at every k-th step, plus the readout's loss at each.

    The rollout starts from the teacher's m_0, or with no `context` from the core's initial
    state. The readout's loss never trains the core.
    """
    length = batch.input_mask.shape[1] - context
    span = rollout.span(length, truncate, label_every)
    firsts = np.arange(0, length, span)
    padded = batch.padded(context + len(firsts) * span)
    stride = math.gcd(label_every, span if span < length else 0, rollout.block)
    teacher = jax.lax.stop_gradient(model.teacher)
    first_memory, labels_at = _labels(teacher, padded, context, firsts, span, stride)

    counted = batch.take(slice(max(context - 1, 0), None))  # m_0 counts too, with no error.
    label_count = _count(counted.input_mask[:, ::label_every])
    target_count = _count(counted.target_mask)

    def start(rnn: RNN) -> Any:
        state = rnn.core.initial_state(len(batch.input_mask))
        return where_rows(counted.input_mask[:, 0], first_memory, state) if context else state

    def readout(rnn: RNN, memories: jax.Array, steps: Sequences) -> Metrics:
        sums = _summed_scores(rnn, jax.lax.stop_gradient(memories), steps, scored, key)
        return {f"readout_{name}": x / target_count for name, x in sums.items()}

    def piece(rnn: RNN, state: Any, t: jax.Array, key: jax.Array) -> Any:
        def run(*arguments: Any, truncate: int | None) -> Any:
            memories, state = rollout(*arguments, truncate=truncate, guess=labels, key=key)
            return memories, (memories, state)

        times = t + np.arange(span)
        steps, labels = padded.take(context + times), labels_at(t)
        mask = steps.input_mask & ((times + 1) % label_every == 0)
        options: dict[str, Any] = {"truncate": truncate, "mask": mask, "rollout": run}
        error, (memories, state) = losses.rollout_loss(
            rnn.core, state, rnn.embed(steps.inputs), labels, has_aux=True, **options
        )
        parts = readout(rnn, memories, steps) | {"dynamics_loss": error * mask.sum() / label_count}
        return dynamics_weight * parts["dynamics_loss"] + parts["readout_loss"], (state, parts)

    loss, metrics = rollouts.summed(piece, model.rnn, start, firsts, key)
    if not context:
        return loss, metrics
    parts = sharding.total(readout(model.rnn, start(model.rnn)[:, None], counted.take(slice(1))))
    return loss + parts["readout_loss"], {k: x + parts.get(k, 0) for k, x in metrics.items()}


def bptt_loss(
    model: Model,
    batch: Sequences,
    key: jax.Array,
    *,
    rollout: Rollout,
    truncate: int | None,
    scored: int = 0,
) -> tuple[jax.Array, Metrics]:
    """The task's loss from the initial state, with gradients cut every `truncate` steps."""
    size, length = batch.input_mask.shape
    span = rollout.span(length, truncate)
    firsts = np.arange(0, length, span)
    padded, target_count = batch.padded(len(firsts) * span), _count(batch.target_mask)

    def piece(rnn: RNN, state: Any, t: jax.Array, key: jax.Array) -> Any:
        steps = padded.take(t + np.arange(span))
        x = rnn.embed(steps.inputs)
        memories, state = rollout(rnn.core, state, x, truncate=truncate, guess=None, key=key)
        sums = _summed_scores(rnn, memories, steps, scored, key)
        parts = {k: x / target_count for k, x in sums.items()}
        return parts.pop("loss"), (state, parts)

    return rollouts.summed(piece, model.rnn, lambda rnn: rnn.initial_state(size), firsts, key)


def _labels(
    teacher: Teacher, batch: Sequences, context: int, firsts: np.ndarray, span: int, stride: int
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """The teacher's m_0, and a piece's first step → its memories [B, span, K, D].

    Only those of each `stride`-th step and of the last are computed, and fill the steps before.
    """
    within = np.minimum(np.arange(stride, span + stride, stride), span)
    # The windowed teacher labels each piece as it comes, so that its memory use stays flat.
    ahead = np.append(0, (firsts[:, None] + within) if teacher.one_pass else firsts[:0])
    known = teacher.encode(batch.inputs, batch.input_mask, times=(context - 1 + ahead).clip(0))

    def labels_at(t: jax.Array) -> jax.Array:
        if teacher.one_pass:
            found = known[:, 1 + t // span * len(within) + np.arange(len(within))]
        else:
            positions = context + t + np.arange(-teacher.context, span)
            window = batch.take(positions.clip(0))
            real = window.input_mask & (positions >= 0)
            found = teacher.encode(window.inputs, real, times=teacher.context - 1 + within)
        return jnp.repeat(found, stride, axis=1)[:, :span]

    return known[:, 0], labels_at


def _summed_scores(
    rnn: RNN, memories: jax.Array, steps: Sequences, scored: int, key: jax.Array
) -> Metrics:
    """Of the head's scores over the targets of `steps`, given what a rollout returned."""
    memories, kept = _at_targets(memories, steps, scored, key)
    features = rnn.core.read_rollout(memories) if isinstance(rnn.core, ReadCore) else memories
    scores = scores_of(rnn.head, features, kept.targets)
    # Each target that is drawn stands for those of its sequence that are not.
    weights = steps.target_mask.sum(1) / kept.target_mask.sum(1).clip(1)
    return {k: (weights[:, None] * x).sum(where=kept.target_mask) for k, x in scores.items()}


def _at_targets(x: Any, steps: Sequences, count: int, key: jax.Array) -> tuple[Any, Sequences]:
    """`steps.at_targets`, at random."""
    if not count:
        return x, steps
    noise = sharding.own_draw(jax.random.uniform, jax.random.fold_in(key, 3), x.shape[:2])
    return steps.at_targets(x, count, noise)


def _count(mask: jax.Array) -> jax.Array:
    """How often `mask` holds on all devices, and at least 1."""
    return jnp.maximum(sharding.total(mask.sum()), 1)
