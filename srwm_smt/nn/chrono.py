"""Gates that start with every time scale up to a sequence's length, and an encoder made of them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt import ops
from srwm_smt.nn.basic import unit_rms
from srwm_smt.nn.short_convolution import ShortConvolution
from srwm_smt.nn.transformer import dense
from srwm_smt.ops import devices

# Gates that differ more from input to input find a rare one sooner. They are then more open on
# average, which the larger biases make up for.
_GATE_GAIN, _BIAS_GAIN = 4.0, 1.3


def gate_biases(count: int, longest: int) -> np.ndarray:
    """b [count], such that a unit that is replaced at the rate σ(b) lasts 1 to `longest` steps.

    Three quarters are spread evenly, as in the chrono initialisation (Tallec and Ollivier, 2018).
    That leaves none to hold the last few inputs, so the rest are spread geometrically.
    """
    short = count // 4
    spans = np.append(np.geomspace(1, longest, short), np.linspace(longest, 1, count - short))
    return -np.log(spans).astype(np.float32)


def moving_average(rate: jax.Array, value: jax.Array) -> jax.Array:
    """s_t = s_{t−1} + rate_t (value_t − s_{t−1}) from zero, on [B, T, C]."""
    if devices.target_platform() == "cpu":  # Where a parallel scan is only more work.
        start = jnp.zeros_like(value[:, 0])
        return ops.unroll(lambda s, x: (s + x[0] * (x[1] - s),) * 2, start, (rate, value))[0]

    def composed(first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
        return first[0] * second[0], first[1] * second[0] + second[1]

    return jax.lax.associative_scan(composed, (1 - rate, rate * value), axis=1)[1]


class _Averages(nnx.Module):
    """[B, T, D] → [B, T, units]: moving averages whose rates and values follow from four inputs."""

    def __init__(
        self, width: int, units: int, longest: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.convolution = ShortConvolution(width, rngs)
        self.write = dense(width, 2 * units, bias=False, dtype=dtype, rngs=rngs)
        self.gate_bias = nnx.Param(jnp.asarray(_BIAS_GAIN * gate_biases(units, longest)))
        # What is read before a sequence. It is as large as a rare input, so that a gate finds it.
        self.start = nnx.Param(longest**0.5 / 4 * jax.random.normal(rngs.params(), (width,)))

    def __call__(self, h: jax.Array, mask: jax.Array) -> jax.Array:
        before = self.convolution.initial_state(len(h)) + self.start[...]
        recent, _ = self.convolution(jnp.where(mask[..., None], h, self.start[...]), before)
        gate, value = jnp.split(self.write(recent).astype(jnp.float32), 2, axis=-1)
        rate = jax.nn.sigmoid(_GATE_GAIN * gate + self.gate_bias[...])
        return moving_average(jnp.where(mask[..., None], rate, 0), value)


class RecurrentEncoder(nnx.Module):
    """Layers of gated averages, whose time and memory are linear in the length.

    No gate depends on its own layer's state, so a gradient reaches any input through one product
    of rates. The result is the last layer's `units` averages as they are: a gated cell that learns
    to follow them keeps its slow units slow, where a mixture would teach it to open every gate.
    """

    def __init__(
        self, width: int, *, layers: int, units: int, longest: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        sizes = [width] * (layers - 1) + [units]
        self.layers = nnx.List(_Averages(width, size, longest, dtype, rngs) for size in sizes)

    def __call__(self, h: jax.Array, mask: jax.Array) -> jax.Array:
        """[B, T, D] → [B, T, units]. `mask` [B, T] is false at padding."""
        *inner, last = self.layers
        for layer in inner:
            h += unit_rms(layer(h, mask))
        return last(h, mask)
