"""Held-out figures: the deployed RNN's, the teacher's, and the drift between them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.data.sequences import Sequences
from srwm_smt.smt.labels import every_teacher_memory
from srwm_smt.smt.networks import RNN, MemoryCore, Model
from srwm_smt.training import mesh

Sums = dict[str, Any]


def batch_sums(model: Model, batch: Sequences) -> Sums:
    """The sums over one batch of whole sequences [B, T] from which `evaluate` forms means."""
    rnn, mask = model.rnn, batch.target_mask

    def score(features: jax.Array, targets: jax.Array, mask: jax.Array) -> Sums:
        scores = rnn.head.scores(rnn.head(features), targets)
        return {"count": mask.sum()} | {k: jnp.where(mask, x, 0).sum() for k, x in scores.items()}

    x = rnn.embed(batch.inputs)
    if model.teacher is None:
        return {"scores": {"": score(rnn.core(x)[0], batch.targets, mask)}}

    updates, context = isinstance(rnn.core, MemoryCore), model.teacher.context
    state = rnn.core.initial_state(len(x))
    memories, _ = rnn.core.roll_out(state, x) if updates else rnn.core.memories(x, state)
    labels = every_teacher_memory(model.teacher, batch)
    scores = {
        "": score(rnn.core.read(memories), batch.targets, mask),
        "teacher_": score(rnn.core.read(labels), batch.targets, mask),
    }
    if updates and context <= mask.shape[1]:
        rest = batch.take(slice(context - 1, None))
        primed = _primed_memories(rnn, labels[:, context - 1], x[:, context:])
        scores["primed_"] = score(rnn.core.read(primed), rest.targets, rest.target_mask)
    return {"scores": scores, "drift": _drift_sums(rnn.core, x, memories, labels, batch.input_mask)}


def _drift_sums(
    core: Any, x: jax.Array, memories: jax.Array, labels: jax.Array, real: jax.Array
) -> Sums:
    """What `_drift` takes, from the RNN's `memories` and the teacher's `labels` [B, T, K, D]."""

    def squares(values: jax.Array) -> jax.Array:
        return jnp.where(real, jnp.square(values).mean((2, 3)), 0).sum(0)

    def before(values: jax.Array) -> jax.Array:
        return jnp.concatenate([core.initial_state(len(x))[:, None], values[:, :-1]], axis=1)

    sums = {
        "count": real.sum(0),
        "error": squares(memories - labels),
        "label_squares": squares(labels),
        "labels": jnp.where(real[..., None, None], labels, 0).sum((0, 1)),
    }
    if isinstance(core, MemoryCore):
        stepped = core.update(before(labels), x)
        sums["one_step_error"] = squares(stepped - labels)
        sums["inherited"] = squares(before(memories) - before(labels))
        sums["carried"] = squares(memories - stepped)
    return sums


def _primed_memories(rnn: RNN, first: jax.Array, x: jax.Array) -> jax.Array:
    """The authors' form: the teacher's memory of a full context, then the RNN's from there."""
    return jnp.concatenate([first[:, None], rnn.core.roll_out(first, x)[0]], axis=1)


def evaluate(
    sums_of: Callable[[Sequences], Sums], sequences: Sequences, batch_size: int
) -> dict[str, Any]:
    """Means over every target of `sequences` [N, T], given `batch_sums` for one model."""
    total = None
    for start in range(0, len(sequences.inputs), batch_size):
        batch = Sequences(*(_pad(x[start : start + batch_size], batch_size) for x in sequences))
        batch = mesh.shard_batch(mesh.own_share(batch))
        sums = jax.tree.map(lambda x: np.asarray(x, np.float64), sums_of(batch))
        total = sums if total is None else jax.tree.map(np.add, total, sums)
    assert total is not None
    figures: dict[str, Any] = {"targets": int(total["scores"][""]["count"])}
    for prefix, sums in total["scores"].items():
        if count := sums.pop("count"):
            figures |= {prefix + name: float(x / count) for name, x in sums.items()}
    return figures | (_drift(total["drift"]) if "drift" in total else {})


def _pad(x: np.ndarray, rows: int) -> np.ndarray:
    """Adds rows of zeros, and so of false masks, so that every batch has one shape."""
    return np.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))


def _drift(sums: Sums) -> dict[str, Any]:
    """1 − R² of the RNN's memories against the teacher's, and how one update scales an error."""
    count, error = sums["count"], sums["error"]
    mean = {name: x.sum() / count.sum() for name, x in sums.items()}
    variance = max(mean["label_squares"] - np.square(sums["labels"] / count.sum()).mean(), 1e-12)
    figures = {
        "drift": float(mean["error"] / variance),
        "drift_by_step": (error[count > 0] / count[count > 0] / variance).tolist(),
        "memory_variance": float(variance),
    }
    if "one_step_error" in mean:
        figures["one_step_drift"] = float(mean["one_step_error"] / variance)
        figures["expansion"] = float(np.sqrt(mean["carried"] / max(mean["inherited"], 1e-30)))
    return figures
