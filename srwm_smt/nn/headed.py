"""The base of the fast-weight cores, and of the sublayer in which each differs."""

import abc
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import FrozenDict

from srwm_smt.errors import InputError
from srwm_smt.nn.basic import dropout, linear, split_key
from srwm_smt.nn.stack import FeedforwardLayer, Stack, layer_states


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
        norms = [m.fast_weight_norm(s) for m, s in zip(self.mixers, state, strict=True)]
        return None if norms[0] is None else jnp.stack(norms).max()

    def write_gates(self, inputs: jax.Array) -> jax.Array | None:
        h, gates = inputs, []
        for mixer, feedforward in zip(self.mixers, self.feedforwards, strict=True):
            gates.append(mixer.write_gates(h))
            h = feedforward(mixer(h, None, None)[0], None)
        return None if gates[0] is None else jnp.stack(gates)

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
        self.out = linear(width, width, bias=False, dtype=core.dtype, rngs=rngs)

    def initial_state(self, batch_size: int) -> Any:
        """A pytree of float32 [B, H, ...]."""
        return ()

    def fast_weight_norm(self, state: Any) -> jax.Array | None:
        """As `Core.fast_weight_norm`."""
        return None

    def write_gates(self, h: jax.Array) -> jax.Array | None:
        """As `Core.write_gates`, for this layer: [B, T, H, gates]."""
        return None

    def _starting_matrix(self, columns: int, rngs: nnx.Rngs) -> nnx.Param:
        shape = (self.heads, self.head_size, columns)
        return nnx.Param(jax.random.normal(rngs.params(), shape, jnp.float32) / shape[1] ** 0.5)

    def _zeros(self, batch_size: int, columns: int) -> jax.Array:
        return jnp.zeros((batch_size, self.heads, self.head_size, columns), jnp.float32)

    def _split_heads(self, h: jax.Array) -> jax.Array:
        return h.reshape(*h.shape[:-1], self.heads, h.shape[-1] // self.heads)

    def _merge(self, residual: jax.Array, y: jax.Array, key: jax.Array | None) -> jax.Array:
        return residual + dropout(self.out(y.reshape(residual.shape)), self.dropout, key)


def largest_norm(matrices: jax.Array) -> jax.Array:
    """The largest Frobenius norm in [..., d, m]."""
    # Scaled first, since the squares of a diverging matrix overflow long before it does.
    scale = jnp.maximum(jnp.abs(matrices).max(), 1.0)
    return scale * jnp.linalg.norm(matrices / scale, axis=(-2, -1)).max()
