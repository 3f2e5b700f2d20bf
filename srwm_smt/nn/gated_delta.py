"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024), and its sublayer."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from srwm_smt import ops
from srwm_smt.nn.basic import LayerNorm, linear
from srwm_smt.nn.cores import register_core
from srwm_smt.nn.headed import HeadedCore, HeadedLayer
from srwm_smt.nn.short_convolution import ShortConvolution
from srwm_smt.ops.steps import unit


@dataclass(eq=False, repr=False, kw_only=True)
class GatedDeltaNet(HeadedCore):
    """The delta rule with a learned decay, [B, T, D] → [B, T, D].

    Each layer is h + (RMSNorm(y) ⊙ SiLU(x Wg)) Wo and then a feedforward sublayer, with x = LN(h).
    q, k and v are linear maps of x, each through a causal depthwise convolution of width 4 and
    SiLU; k has length 1 and q length 1/√d. y is `ops.delta_rule` of them, with β = σ(x Wb) and the
    log decay −A · softplus(x Wa + b). A layer's state is F, [B, H, d, d], and the convolution's
    last three inputs, [B, 3, 3D]. From Yang et al. (2024), https://arxiv.org/abs/2412.06464.

    Args:
        width: D, the size of inputs and outputs.
        layers: the number of layers.
        heads: H, which must divide D. Each head has size d = D / H.
        ff_width: the hidden size of the feedforward sublayers. None or 0 means 4D.
        dropout: the dropout rate, applied only in a call that is given a key.
        negative_eigenvalues: double β, so that a write can reflect the state (Grazzi et al., 2024).
        implementation: passed to the operator; see `ops.delta_rule`.
        dtype: the dtype of the linear maps. Parameters and states stay float32.
        rngs: for the initial parameters.
    """

    negative_eigenvalues: bool = False
    implementation: str = "auto"

    def _mixer(self, rngs: nnx.Rngs) -> HeadedLayer:
        return GatedDeltaNetLayer(self, rngs)


class GatedDeltaNetLayer(HeadedLayer):
    """h + drop((RMSNorm(y) ⊙ SiLU(x Wg)) Wo), where y is the gated delta rule on x = LN(h)."""

    def __init__(self, core: GatedDeltaNet, rngs: nnx.Rngs) -> None:
        super().__init__(core, rngs, implementation=core.implementation)
        width, heads, dtype = core.width, core.heads, core.dtype
        self.largest_beta = 2.0 if core.negative_eigenvalues else 1.0
        dense = functools.partial(linear, width, bias=False, fused=core._fused, rngs=rngs)
        self.norm = LayerNorm(width, fused=core._fused, rngs=rngs)
        self.project = dense(3 * width, dtype=dtype)
        self.convolution = ShortConvolution(3 * width, rngs)
        self.rates = dense(2 * heads, dtype=jnp.float32)
        self.gate = dense(width, dtype=dtype)
        self.head_norm = nnx.RMSNorm(self.head_size, epsilon=1e-5, rngs=rngs)

        def uniform(low: float, high: float) -> jax.Array:
            return jax.random.uniform(rngs.params(), (heads,), jnp.float32, low, high)

        # The trainer knows these two names, and applies no weight decay to them.
        self.decay_log_scale = nnx.Param(jnp.log(uniform(1e-3, 16)))
        step = jnp.exp(uniform(math.log(0.001), math.log(0.1)))
        self.decay_step_bias = nnx.Param(jnp.log(jnp.expm1(step)))

    def initial_state(self, batch_size: int) -> tuple[jax.Array, jax.Array]:
        """F, [B, H, d, d], and the convolution's last inputs, [B, 3, 3D]."""
        return self._zeros(batch_size, self.head_size), self.convolution.initial_state(batch_size)

    def matrices(self, state: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
        return [state[0]]

    def writes(self, h: jax.Array, state: Any) -> tuple[jax.Array, ...]:
        q, k, _, beta, *_ = self._inputs(self.norm(h), state[1])
        return k, q, beta[..., None]

    def _inputs(self, x: jax.Array, recent: Any, **flags: Any) -> tuple[jax.Array, ...]:
        """q, k, v, β, the log decay and the convolution's state."""
        qkv, recent = self.convolution(self.project(x), recent, **flags)
        # In bfloat16 a key's length could pass 1, and the state grow.
        q, k, v = map(self._split_heads, jnp.split(jax.nn.silu(qkv), 3, axis=-1))
        q, k = unit(q.astype(jnp.float32)) * self.head_size**-0.5, unit(k.astype(jnp.float32))
        b, a = jnp.split(self.rates(x), 2, axis=-1)
        g = -jnp.exp(self.decay_log_scale[...]) * jax.nn.softplus(a + self.decay_step_bias[...])
        return q, k, v, self.largest_beta * jax.nn.sigmoid(b), g, recent

    def __call__(
        self, h: jax.Array, state: Any, key: jax.Array | None, **flags: Any
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        x, (f, recent) = self.norm(h), state or (None, None)
        q, k, v, beta, g, recent = self._inputs(x, recent, **flags)
        y, f = ops.delta_rule(q, k, v, beta, f, log_decay=g, **flags, **self.options)
        y = self.head_norm(y) * jax.nn.silu(self._split_heads(self.gate(x)))
        return self._merge(h, y, key), (f, recent)


register_core("gated_deltanet", GatedDeltaNet)
