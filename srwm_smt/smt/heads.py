"""The ends of a model, which depend on whether its task has tokens or real vectors."""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.nn.basic import linear
from srwm_smt.tasks.kinds import Ids, Kind

# In units of a feature's own deviation. With no floor, a constant feature's loss has none.
_LEAST_DEVIATION = 1e-3
_LARGE_VOCABULARY, _LOGITS_AT_ONCE = 1024, 1 << 22


class Head(nnx.Module):
    """Turns features into predictions, scores those, and samples from them."""

    @abc.abstractmethod
    def __call__(self, features: jax.Array) -> jax.Array:
        """[..., D] → float32 predictions [..., ·]."""

    @abc.abstractmethod
    def scores(self, predictions: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        """A "loss", and any other metrics, for each position [...]."""

    @abc.abstractmethod
    def sample(
        self, predictions: jax.Array, key: jax.Array, temperature: jax.Array, top_k: int
    ) -> jax.Array:
        """Draws the next input from `predictions` [B, ·]."""


def scores_of(head: Any, features: jax.Array, targets: Any) -> dict[str, jax.Array]:
    """`head.scores` of its predictions from `features` [..., D], each [...].

    Over a large vocabulary, the logits of only a few positions exist at a time, in both passes.
    """
    leading = features.shape[:-1]
    each = math.prod(jax.eval_shape(lambda x: head(x), features).shape[len(leading) :])
    if each < _LARGE_VOCABULARY or each * math.prod(leading) <= _LOGITS_AT_ONCE:
        return head.scores(head(features), targets)
    flat = tuple(jax.lax.collapse(jnp.asarray(x), 0, len(leading)) for x in (features, targets))
    score = jax.checkpoint(lambda pair: head.scores(head(pair[0]), pair[1]))
    scores = jax.lax.map(score, flat, batch_size=max(_LOGITS_AT_ONCE // each, 1))
    return {name: x.reshape(leading) for name, x in scores.items()}


class TokenHead(Head):
    """Logits over a vocabulary, with cross-entropy in nats."""

    def __init__(self, vocabulary: int, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.linear = linear(width, vocabulary, dtype=dtype, rngs=rngs)

    def __call__(self, features: jax.Array) -> jax.Array:
        return self.linear(features).astype(jnp.float32)

    def scores(self, predictions: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        return {
            "loss": optax.softmax_cross_entropy_with_integer_labels(predictions, targets),
            "accuracy": (predictions.argmax(-1) == targets).astype(jnp.float32),
        }

    def sample(
        self, predictions: jax.Array, key: jax.Array, temperature: jax.Array, top_k: int
    ) -> jax.Array:
        logits = predictions
        if 0 < top_k < logits.shape[-1]:
            logits = jnp.where(logits >= jax.lax.top_k(logits, top_k)[0][:, -1:], logits, -jnp.inf)
        # Gumbel-max with the noise scaled, not the logits, so that temperature 0 is greedy.
        noise = jax.random.gumbel(key, logits.shape)
        return (logits + temperature * noise).argmax(-1).astype(jnp.int32)


def token_embedding(vocabulary: int, width: int, rngs: nnx.Rngs) -> nnx.Embed:
    """[...] → [..., width], starting at N(0, 1)."""
    return nnx.Embed(vocabulary, width, embedding_init=nnx.initializers.normal(1.0), rngs=rngs)


Moments = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the deviation of each feature in the training data."""


class VectorEmbedding(nnx.Module):
    """[..., F] → standardised → [..., width]."""

    def __init__(self, moments: Moments, width: int, rngs: nnx.Rngs) -> None:
        self.moments = moments
        self.linear = linear(len(moments[0]), width, dtype=jnp.float32, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        mean, deviation = np.array(self.moments, np.float32)
        return self.linear((x - mean) / deviation)


class GaussianHead(Head):
    """A mean and a deviation for each feature, [..., 2, F], in the data's own units.

    A target that is NaN is missing, and does not count.
    """

    def __init__(self, moments: Moments, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.moments = moments
        # Always in float32: bfloat16 would round a mean to a part in 256.
        self.linear = linear(width, 2 * len(moments[0]), dtype=jnp.float32, rngs=rngs)

    def __call__(self, features: jax.Array) -> jax.Array:
        centre, unit = np.array(self.moments, np.float32)
        mean, spread = jnp.split(self.linear(features), 2, axis=-1)
        deviation = jax.nn.softplus(spread) + _LEAST_DEVIATION
        return jnp.stack([centre + unit * mean, unit * deviation], axis=-2)

    def scores(self, predictions: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        mean, deviation = predictions[..., 0, :], predictions[..., 1, :]
        known = ~jnp.isnan(targets)
        targets, weights = jnp.where(known, targets, mean), known / known.sum(-1)[..., None].clip(1)
        return {
            "loss": -(weights * jax.scipy.stats.norm.logpdf(targets, mean, deviation)).sum(-1),
            "squared_error": (weights * jnp.square(targets - mean)).sum(-1),
        }

    def sample(
        self, predictions: jax.Array, key: jax.Array, temperature: jax.Array, top_k: int
    ) -> jax.Array:
        mean, deviation = predictions[..., 0, :], predictions[..., 1, :]
        return mean + temperature * deviation * jax.random.normal(key, mean.shape)


def embedding_of(kind: Kind, width: int, rngs: nnx.Rngs) -> nnx.Module:
    """A module from inputs of this kind to [..., width]."""
    if isinstance(kind, Ids):
        return token_embedding(kind.count, width, rngs)
    return VectorEmbedding((tuple(kind.mean), tuple(kind.deviation)), width, rngs)


def head_of(kind: Kind, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Head:
    """A head that predicts targets of this kind."""
    if isinstance(kind, Ids):
        return TokenHead(kind.count, width, dtype, rngs)
    return GaussianHead((tuple(kind.mean), tuple(kind.deviation)), width, dtype, rngs)
