"""Held-out metrics: the deployed RNN's, the teacher's, and those of each stage between them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.data.sequences import Sequences
from srwm_smt.smt.heads import scores_of
from srwm_smt.smt.losses import squared_error
from srwm_smt.smt.networks import MemoryCore, Model, ReadCore
from srwm_smt.training import mesh

Sums = dict[str, Any]


def batch_sums(
    model: Model, batch: Sequences, whole_sequences: bool = False, most_targets: int = 0
) -> Sums:
    """The sums over one batch of whole sequences [B, T] from which `evaluate` forms means.

    No sequence may have more than `most_targets`, unless that is 0.
    """
    rnn, teacher, x = model.rnn, model.teacher, model.rnn.embed(batch.inputs)

    def score(head: Any, features: jax.Array, part: Sequences) -> Sums:
        """The sum and the count of each metric."""
        scores, asked = scores_of(head, features, part.targets), part.target_mask
        pairs = {name: (x, asked) for name, x in scores.items()}
        if whole_sequences:
            pairs["step_accuracy"] = pairs["accuracy"]
            pairs["accuracy"] = scores["accuracy"].min(1, initial=1, where=asked), asked.any(1)
        return {name: jnp.stack([x.sum(where=m), m.sum()]) for name, (x, m) in pairs.items()}

    def score_each(
        head: Any, read: Callable[[jax.Array], jax.Array], memories: Sums, part: Sequences = batch
    ) -> Sums:
        """One after another, so that `read` is compiled once."""
        kept, parts = zip(
            *(part.at_targets(m, most_targets) for m in memories.values()), strict=True
        )
        sums = jax.lax.map(lambda m: score(head, read(m), parts[0]), jnp.stack(kept))
        return {name: {k: x[i] for k, x in sums.items()} for i, name in enumerate(memories)}

    def before(memories: jax.Array) -> jax.Array:
        return jnp.concatenate([state[:, None], memories[:, :-1]], axis=1)

    def decoded(memories: jax.Array) -> jax.Array:
        return teacher._decoded(memories)[..., 0, :]

    if not isinstance(rnn.core, ReadCore):
        return {"scores": score_each(rnn.head, lambda h: h, {"": rnn.core(x)[0]})}

    state = rnn.core.initial_state(len(x))
    memories, _ = rnn.core.memories(x, state)
    if teacher is None:
        return {"scores": score_each(rnn.head, rnn.core.read_rollout, {"": memories})}
    labels = teacher.encode(batch.inputs, batch.input_mask)
    stages = {"teacher_decoder_": labels, "rollout_": memories}
    pairs = {"error": (memories, labels), "label_squares": (labels, 0)}
    scores = score_each(rnn.head, rnn.core.read, {"": memories, "teacher_": labels})
    if isinstance(rnn.core, MemoryCore):
        stepped = stages["one_step_"] = rnn.core.update(before(labels), x)
        pairs |= {"one_step_error": (stepped, labels), "carried": (memories, stepped)}
        pairs["inherited"] = before(memories), before(labels)
        if teacher.context < x.shape[1]:
            primed, _ = rnn.core.memories(x[:, teacher.context :], labels[:, teacher.context - 1])
            later = batch.take(slice(teacher.context, None))
            scores |= score_each(rnn.head, rnn.core.read, {"primed_": primed}, later)

    real = batch.input_mask
    drift = {name: squared_error(*pair).sum(0, where=real) for name, pair in pairs.items()}
    drift |= {"count": real.sum(0), "labels": labels.sum((0, 1), where=real[..., None, None])}
    return {"scores": scores | score_each(teacher.head, decoded, stages), "drift": drift}


def evaluate(
    sums_of: Callable[[Sequences], Sums], sequences: Sequences, batch_size: int
) -> dict[str, Any]:
    """Means over every target of `sequences` [N, T], given `batch_sums` for one model."""
    total = None
    for start in range(0, len(sequences.inputs), batch_size):
        batch = Sequences(*(_pad(x[start : start + batch_size], batch_size) for x in sequences))
        batch = mesh.shard_batch(mesh.own_shard(batch))
        sums = jax.tree.map(lambda x: np.asarray(x, np.float64), sums_of(batch))
        total = sums if total is None else jax.tree.map(np.add, total, sums)
    assert total is not None
    metrics: dict[str, Any] = {"targets": int(sequences.target_mask.sum())}
    for prefix, sums in total["scores"].items():
        metrics |= {prefix + name: float(x / count) for name, (x, count) in sums.items() if count}
    return metrics | (_drift(total["drift"]) if "drift" in total else {})


def _pad(x: np.ndarray, rows: int) -> np.ndarray:
    """Adds rows of zeros, and so of false masks, so that every batch has one shape."""
    return np.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))


def _drift(sums: Sums) -> dict[str, Any]:
    """1 − R² of the RNN's memories against the teacher's, and how one update scales an error."""
    count, error = sums["count"], sums["error"]
    mean = {name: x.sum() / count.sum() for name, x in sums.items()}
    variance = max(mean["label_squares"] - np.square(sums["labels"] / count.sum()).mean(), 1e-12)
    metrics = {
        "drift": float(mean["error"] / variance),
        "drift_by_step": (error[count > 0] / count[count > 0] / variance).tolist(),
        "memory_variance": float(variance),
    }
    if "one_step_error" in mean:
        metrics["one_step_drift"] = float(mean["one_step_error"] / variance)
        metrics["expansion"] = float(np.sqrt(mean["carried"] / max(mean["inherited"], 1e-30)))
    return metrics
