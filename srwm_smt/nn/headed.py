"""The base of the fast-weight cores, and of the sublayer in which each differs."""

import abc
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import FrozenDict

from srwm_smt import ops
from srwm_smt.errors import InputError
from srwm_smt.nn.basic import linear, split_key
from srwm_smt.nn.core import Writes
from srwm_smt.nn.stack import FeedforwardLayer, Stack, checked, layer_states


@dataclass(eq=False, repr=False, kw_only=True)
class HeadedCore(Stack):
    """Layers of one headed sublayer and one feedforward sublayer each."""

    heads: int = 8

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        self.mixers: nnx.List[Any] = nnx.List(self._mixer(rngs) for _ in range(self.layers))
        self.feedforwards = nnx.List(FeedforwardLayer(self, rngs) for _ in range(self.layers))

    @abc.abstractmethod
    def _mixer(self, rngs: nnx.Rngs) -> "HeadedLayer":
        """One layer's headed sublayer, with new parameters."""

    def initial_state(self, batch_size: int) -> tuple[Any, ...]:
        return tuple(mixer.initial_state(batch_size) for mixer in self.mixers)

    def fast_weight_norm(self, state: Any) -> jax.Array | None:
        pairs = zip(self.mixers, state, strict=True)
        found = [norms(x).max() for mixer, own in pairs for x in mixer.matrices(own)]
        return jnp.stack(found).max() if found else None

    def inspect(
        self, inputs: jax.Array, state: Any = None, reset: Any = None, *, mask: Any = None
    ) -> Writes | None:
        inputs, first = checked(inputs, self.width, reset, mask), self.initial_state(len(inputs))
        if not any(mixer.matrices(own) for mixer, own in zip(self.mixers, first, strict=True)):
            return None

        def step(state: Any, x: jax.Array) -> tuple[Any, Writes]:
            h, states, found = x[:, None], list(state), []
            for i, mixer in enumerate(self.mixers):
                written = [z[:, 0].astype(jnp.float32) for z in mixer.writes(h, states[i])]
                h, states[i] = mixer(h, states[i], None)
                h = self.feedforwards[i](h, None)
                found.append((*written, norms(mixer.matrices(states[i])[0])))
            return tuple(states), Writes(*(jnp.stack(z, 1) for z in zip(*found, strict=True)))

        # An empty call checks the state, and gives it the structure that a step does.
        state = first if state is None else self(inputs[:, :0], state)[1]
        writes, _ = ops.unroll(step, state, inputs, reset=reset, reset_state=first, mask=mask)
        return jax.tree.map(lambda z: jnp.moveaxis(z, 2, 0), writes)

    def _run(self, h: jax.Array, state: Any, reset: Any, key: Any, mask: Any) -> tuple[Any, Any]:
        states = layer_states(state, self.layers)
        for i, layer_key in enumerate(split_key(key, len(states))):
            mixer_key, feedforward_key = split_key(layer_key, 2)
            h, states[i] = self.mixers[i](h, states[i], mixer_key, reset=reset, mask=mask)
            h = self.feedforwards[i](h, feedforward_key)
        return h, tuple(states)


class HeadedLayer(nnx.Module):
    """The base of the sublayers: H heads, and the output residual + drop(y Wo).

    `options` are the keyword arguments of the layer's operator. A call's `flags` are `reset` and
    `mask`.
    """

    def __init__(self, core: HeadedCore, rngs: nnx.Rngs, **options: Any) -> None:
        width, heads = core.width, core.heads
        if heads < 1 or width % heads:
            raise InputError(f"`heads` must divide the width, {width}; got {heads}.")
        self.heads, self.head_size, self.dropout = heads, width // heads, core.dropout
        self.options: FrozenDict[str, Any] = FrozenDict(options)
        self.out = linear(width, width, bias=False, dtype=core.dtype, fused=core._fused, rngs=rngs)

    def initial_state(self, batch_size: int) -> Any:
        """A pytree of float32 [B, H, ...]."""
        return ()

    def matrices(self, state: Any) -> list[jax.Array]:
        """Its fast weights, each [B, H, d, ·]. A layer with any also has `writes(h, state)`: the
        keys, queries and gates [B, 1, H, ·] of one step.
        """
        return []

    def _starting_matrix(self, columns: int, rngs: nnx.Rngs) -> jax.Array:
        shape = (self.heads, self.head_size, columns)
        return jax.random.normal(rngs.params(), shape, jnp.float32) / shape[1] ** 0.5

    def _zeros(self, batch_size: int, columns: int) -> jax.Array:
        return jnp.zeros((batch_size, self.heads, self.head_size, columns), jnp.float32)

    def _split_heads(self, h: jax.Array) -> jax.Array:
        return h.reshape(*h.shape[:-1], self.heads, h.shape[-1] // self.heads)

    def _merge(self, residual: jax.Array, y: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.out.added(residual, y.reshape(residual.shape), self.dropout, key)


def norms(matrices: jax.Array) -> jax.Array:
    """The Frobenius norm of each matrix of [..., d, m]."""
    # Scaled first, since the squares of a diverging matrix overflow long before it does.
    scale = jnp.maximum(jnp.abs(matrices).max((-2, -1)), 1.0)
    return scale * jnp.linalg.norm(matrices / scale[..., None, None], axis=(-2, -1))
