"""The classifier: a vision net, and a core that learns from labelled features as it reads them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from srwm_smt.errors import InputError
from srwm_smt.fewshot.queries import each_alone
from srwm_smt.nn.basic import linear, split_key, unit_rms
from srwm_smt.nn.cores import make_core
from srwm_smt.nn.vision import Conv4, Res12, Training


class Reading(NamedTuple):
    """`logits` [B, T, ways], each core's state, and the cores' inputs and last output."""

    logits: jax.Array
    state: tuple[Any, ...]
    hidden: list[jax.Array]


def label_count(config: ConfigDict) -> int:
    """The classifier's outputs: more than `episode.ways` if no two tasks share a label."""
    episode = config.episode
    return episode.ways * (episode.tasks if episode.incremental == "class" else 1)


class Standardizer(nnx.Module):
    """In a vision net's place, for given features [N, F]: it holds the training set's moments."""

    def __init__(self, features: int) -> None:
        self.features = features
        self.mean = nnx.BatchStat(jnp.zeros(features, jnp.float32))
        self.deviation = nnx.BatchStat(jnp.ones(features, jnp.float32))

    def __call__(self, x: jax.Array, training: Training | None = None) -> jax.Array:
        return (x - self.mean[...]) / self.deviation[...]


class Classifier(nnx.Module):
    """[features, one-hot] → Linear → core → Linear. An LSTM needs no first Linear."""

    def __init__(self, config: ConfigDict) -> None:
        dtype, rngs = jnp.dtype(config.dtype), nnx.Rngs(config.seed)
        self.ways, self.label_scale = label_count(config), config.model.label_scale
        self.unit_features = config.model.unit_features
        # First, so that a seed gives every core the same vision net.
        shared = {"dropout": config.vision.dropout, "dtype": dtype, "rngs": rngs}
        size, channels = config.images.size, config.images.channels
        nets: dict[str, Callable[[], Any]] = {
            "conv4": lambda: Conv4(size, channels, channels=config.vision.channels, **shared),
            "res12": lambda: Res12(channels, **shared),
        }
        self.vision = nets.get(config.vision.name, lambda: Standardizer(config.vision.features))()
        inputs, width = self.vision.features + self.ways, config.model.width
        direct = {"input_width": inputs} if config.core.name == "lstm" else {}
        self.project = None if direct else linear(inputs, width, dtype=dtype, rngs=rngs)
        self.head = linear(width, self.ways, dtype=dtype, rngs=rngs)
        # The recall loss reads the first layer's output, so that layer is then a core of its own.
        recalls, layers = config.train.recall_weight > 0, config.core.layers
        parts = [direct | {"layers": 1}, {"layers": layers - 1}] if recalls else [direct]
        self.cores = nnx.List(
            make_core(width=width, dtype=dtype, rngs=rngs, **config.core.to_dict() | part)
            for part in parts
        )
        features = self.vision.features
        self.recall = linear(width, features, dtype=dtype, rngs=rngs) if recalls else None

    def initial_state(self, batch_size: int) -> tuple[Any, ...]:
        """Each core's state: a pytree of [B, ...]."""
        return tuple(core.initial_state(batch_size) for core in self.cores)

    def features(self, images: jax.Array, training: Training | None = None) -> jax.Array:
        """Float images [..., S, S, C], or a table's or a backbone's features, → [..., F]."""
        if not isinstance(self.vision, Standardizer) and not jnp.issubdtype(
            images.dtype, jnp.floating
        ):
            raise InputError(f"`features` takes pixels as floats from 0 to 1; got {images.dtype}.")
        leading = images.shape[: -1 if isinstance(self.vision, Standardizer) else -3]
        features = self.vision(images.reshape(-1, *images.shape[len(leading) :]), training)
        if self.unit_features:
            features = unit_rms(features - features.mean(-1, keepdims=True))
        return features.reshape(*leading, -1)

    def embed(self, features: jax.Array, labels: jax.Array) -> jax.Array:
        """[B, T, F] and [B, T] → the core's inputs [B, T, ·]."""
        one_hot = self.label_scale * jax.nn.one_hot(labels, self.ways, dtype=features.dtype)
        inputs = jnp.concatenate([features, one_hot], axis=-1)
        return self.project(inputs) if self.project else inputs

    def read(
        self, features: jax.Array, labels: jax.Array, state: Any, key: jax.Array | None
    ) -> Reading:
        """Like `__call__`, but also returns each core's inputs and outputs."""
        hidden, states = [self.embed(features, labels)], list(state or [None] * len(self.cores))
        for i, core_key in enumerate(split_key(key, len(states))):
            outputs, states[i] = self.cores[i](hidden[-1], states[i], key=core_key)
            hidden.append(outputs)
        return Reading(self.head(hidden[-1]).astype(jnp.float32), tuple(states), hidden)

    def __call__(
        self,
        features: jax.Array,
        labels: jax.Array,
        state: Any = None,
        *,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """Reads features [B, T, F] with labels [B, T]; returns logits [B, T, ways] and a state."""
        return self.read(features, labels, state, key)[:2]

    def answer(
        self, features: jax.Array, labels: jax.Array, queries: int, key: jax.Array | None = None
    ) -> Reading:
        """As `read`, but if there are several `queries`, the logits are those last steps' alone.

        Each query is read as if it were the only one.
        """
        if queries <= 1:
            return self.read(features, labels, None, key)
        support_key, query_key = split_key(key, 2)
        support = self.read(features[:, :-queries], labels[:, :-queries], None, support_key)
        h = self.embed(features[:, -queries:], labels[:, -queries:])
        keys = split_key(query_key, len(self.cores))
        for core, state, core_key in zip(self.cores, support.state, keys, strict=True):
            h = each_alone(core, h, state, core_key)
        return support._replace(logits=self.head(h).astype(jnp.float32))
