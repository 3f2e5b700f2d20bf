"""The episode loss, and the two losses that pretrain the vision net."""

import jax
import jax.numpy as jnp
import optax

from srwm_smt.data.episodes import Episodes
from srwm_smt.fewshot.model import Classifier
from srwm_smt.nn.basic import unit_rms
from srwm_smt.ops import sharding
from srwm_smt.training.step import Metrics


def episode_loss(
    model: Classifier, batch: Episodes, key: jax.Array | None, *, queries: int, recall_weight: float
) -> tuple[jax.Array, Metrics]:
    """Cross-entropy over the scored steps of `batch`, whose inputs are features [B, T, F].

    The recall loss asks the first layer for the features of the step before, which are the ones
    that a delayed label belongs to.
    """
    logits, state, hidden = model.answer(batch.inputs, batch.shown, queries, key)
    targets, scored = (x[:, -logits.shape[1] :] for x in (batch.targets, batch.scored))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    loss = sharding.batch_mean(losses, scored)
    metrics = {"accuracy": sharding.batch_mean(logits.argmax(-1) == targets, scored)}
    pairs = zip(model.cores, state, strict=True)
    if norms := [norm for core, s in pairs if (norm := core.fast_weight_norm(s)) is not None]:
        metrics["max_fast_weight_norm"] = jnp.stack(norms).max()
    if model.recall:
        errors = model.recall(hidden[1][:, 1:]) - jax.lax.stop_gradient(batch.inputs[:, :-1])
        metrics["recall_loss"] = sharding.batch_mean(jnp.square(errors).mean(-1), batch.real[:, 1:])
        loss += recall_weight * metrics["recall_loss"]
    return loss, metrics


def contrastive_loss(
    features: jax.Array, classes: jax.Array, temperature: float
) -> tuple[jax.Array, Metrics]:
    """Each of `features` [N, F] must pick out the others of its class [N], by cosine.

    This is the supervised contrastive loss of Khosla et al. (2020), over all devices.
    """
    unit, classes = unit_rms(sharding.whole_batch(features)), sharding.whole_batch(classes)
    itself = jnp.eye(len(classes), dtype=bool)
    logits = jnp.where(itself, -jnp.inf, unit @ unit.T / (unit.shape[-1] * temperature))
    same = (classes[:, None] == classes) & ~itself
    loss = -jnp.mean(jax.nn.log_softmax(logits), axis=1, where=same).mean()
    return loss, {"accuracy": (classes[logits.argmax(1)] == classes).mean()}


def offset_loss(features: jax.Array, sources: jax.Array, count: int) -> jax.Array:
    """The mean square of each data set's mean feature, with `features` [N, F] at unit RMS.

    `sources` [N] index the `count` data sets. Without this loss each set's features collapse into
    a narrow cone, where a core's keys cannot separate classes.
    """
    unit = unit_rms(sharding.whole_batch(features))
    members = jax.nn.one_hot(sharding.whole_batch(sources), count)
    means = members.T @ unit / jnp.maximum(members.sum(0), 1)[:, None]
    return jnp.square(means).mean()
