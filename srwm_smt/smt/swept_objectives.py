"""DMT and BPTT for a `MemoryCore` on `parallel_roll_out`, whose options they pass on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.data.sequences import Sequences
from srwm_smt.ops import sharding
from srwm_smt.smt.chunks import Metrics
from srwm_smt.smt.heads import scores_of
from srwm_smt.smt.losses import squared_error
from srwm_smt.smt.networks import RNN, Model
from srwm_smt.smt.objectives import or_empty
from srwm_smt.smt.parallel import parallel_roll_out


def dmt_loss(
    model: Model,
    batch: Sequences,
    *,
    context: int,
    label_every: int,
    dynamics_weight: float,
    block: int,
    **options: Any,
) -> tuple[jax.Array, Metrics]:
    """`objectives.dmt_loss`, with the teacher's memories as the first guess at the rollout."""
    rnn, steps = model.rnn, batch.take(slice(context - 1, None))
    every = np.arange(steps.input_mask.shape[1])
    known = every[(every % label_every == 0) | (every % block == 0)]
    teacher = jax.lax.stop_gradient(model.teacher)
    labels = teacher.encode(batch.inputs, batch.input_mask, times=context - 1 + known)
    labels = labels[:, np.searchsorted(known, every, "right") - 1]  # The others are never read.

    start = or_empty(rnn.core, labels[:, 0], steps.input_mask[:, 0])
    x = rnn.embed(steps.inputs[:, 1:])
    reached = parallel_roll_out(rnn.core.update, start, x, labels[:, 1:], block=block, **options)
    memories = jnp.hstack([start[:, None], reached])

    scores = _readout_scores(rnn, jax.lax.stop_gradient(memories), steps)
    errors, labelled = (
        squared_error(memories, labels),
        steps.input_mask & (every % label_every == 0),
    )
    dynamics = sharding.batch_mean(jnp.where(every > 0, errors, 0), labelled)
    metrics = {f"readout_{name}": x for name, x in scores.items()} | {"dynamics_loss": dynamics}
    return dynamics_weight * dynamics + scores["loss"], metrics


def bptt_loss(rnn: RNN, batch: Sequences, **options: Any) -> tuple[jax.Array, Metrics]:
    """The task's loss. With no teacher, the first guess is the empty memory at every step."""
    x = rnn.embed(batch.inputs)
    start = rnn.core.initial_state(len(x))
    guess = jnp.repeat(start[:, None], x.shape[1], axis=1)
    memories = parallel_roll_out(rnn.core.update, start, x, guess, **options)
    scores = _readout_scores(rnn, memories, batch)
    return scores.pop("loss"), scores


def _readout_scores(rnn: RNN, memories: jax.Array, steps: Sequences) -> Metrics:
    scores = scores_of(rnn.head, rnn.core.read_rollout(memories), steps.targets)
    return {name: sharding.batch_mean(x, steps.target_mask) for name, x in scores.items()}
