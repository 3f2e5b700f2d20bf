"""Two cores with no fast weights, to compare with: a feedforward net and an LSTM."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt import ops
from srwm_smt.nn.basic import dropout, linear, split_key
from srwm_smt.nn.core import Core
from srwm_smt.nn.cores import register_core
from srwm_smt.nn.stack import FeedforwardLayer, Stack, checked, layer_states


@dataclass(eq=False, repr=False, kw_only=True)
class Feedforward(Stack):
    """Residual feedforward sublayers with no memory, [B, T, D] → [B, T, D]. The state is ().

    Args:
        width: D, the size of inputs and outputs.
        layers: the number of sublayers. With 0 it is the identity.
        ff_width: the hidden size of the feedforward sublayers. None or 0 means 4D.
        dropout: the dropout rate, applied only in a call that is given a key.
        dtype: the dtype of the linear maps. Parameters and states stay float32.
        rngs: for the initial parameters.
    """

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        self.feedforwards = nnx.List(FeedforwardLayer(self, rngs) for _ in range(self.layers))

    def initial_state(self, batch_size: int) -> tuple[()]:
        return ()

    def _run(self, h: jax.Array, state: Any, reset: Any, key: Any, mask: Any) -> tuple[Any, Any]:
        keys = split_key(key, self.layers)
        for feedforward, layer_key in zip(self.feedforwards, keys, strict=True):
            h = feedforward(h, layer_key)
        return h, ()


class _LSTMLayer(nnx.Module):
    """PyTorch's LSTM, as the paper ran it: gates in the order i, f, g, o, and two biases."""

    def __init__(self, inputs: int, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.from_input = linear(inputs, 4 * width, dtype=dtype, rngs=rngs)
        self.from_hidden = linear(width, 4 * width, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array, state: Any, **flags: Any) -> tuple[jax.Array, Any]:
        def step(state: Any, from_input: jax.Array) -> tuple[Any, jax.Array]:
            c, h = state
            i, f, g, o = jnp.split((from_input + self.from_hidden(h)).astype(c.dtype), 4, axis=-1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (c, h), h

        return ops.unroll(step, tuple(state), self.from_input(x), **flags)


class LSTM(Core):
    """Stacked LSTM layers, [B, T, input_width] → [B, T, D].

    A layer's state is (c, h), [B, D] each.

    Args:
        width: D, the size of the outputs and the states.
        layers: the number of layers.
        input_width: the size of the inputs. None means D.
        dropout: the dropout rate between layers, applied only in a call that is given a key.
        dtype: the dtype of the linear maps. Parameters and states stay float32.
        rngs: for the initial parameters.
    """

    def __init__(
        self,
        width: int,
        *,
        layers: int = 1,
        input_width: int | None = None,
        dropout: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.width, self.input_width, self.dropout = width, input_width or width, dropout
        self.layers = nnx.List(
            _LSTMLayer(width if i else self.input_width, width, dtype, rngs) for i in range(layers)
        )

    def initial_state(self, batch_size: int) -> tuple[Any, ...]:
        shape = (batch_size, self.width)
        return tuple(
            (jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)) for _ in self.layers
        )

    def __call__(
        self,
        inputs: jax.Array,
        state: Any = None,
        reset: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, tuple[Any, ...]]:
        h = checked(inputs, self.input_width, reset, mask)
        state = self.initial_state(len(inputs)) if state is None else state
        states = layer_states(state, len(self.layers))
        for i, layer_key in enumerate(split_key(key, len(states))):
            h = dropout(h, self.dropout, layer_key) if i else h
            h, states[i] = self.layers[i](h, states[i], reset=reset, mask=mask)
        return h, tuple(states)


register_core("feedforward", Feedforward)
register_core("lstm", LSTM)
