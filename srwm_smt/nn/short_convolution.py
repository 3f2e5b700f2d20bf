"""The causal depthwise convolution that lets a fast-weight layer pair neighbouring tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from srwm_smt.nn.basic import uniform_init
from srwm_smt.nn.padding import Packing

WIDTH = 4


class ShortConvolution(nnx.Module):
    """y_t = Σ_j kernel_j ⊙ x_{t−3+j} on [B, T, C]. The state is the last three inputs, [B, 3, C].

    It reads zeros from before a reset, and skips masked steps.
    """

    def __init__(self, channels: int, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(uniform_init(WIDTH)(rngs.params(), (WIDTH, channels), jnp.float32))

    def initial_state(self, batch_size: int) -> jax.Array:
        return jnp.zeros((batch_size, WIDTH - 1, self.kernel.shape[1]), jnp.float32)

    def __call__(
        self, x: jax.Array, state: Any, reset: Any = None, mask: Any = None
    ) -> tuple[jax.Array, jax.Array]:
        packing, length = Packing.of(reset, mask), x.shape[1]
        state = self.initial_state(len(x)) if state is None else state
        held = jnp.concatenate([state, packing.pack(x)], axis=1)
        taps = [held[:, j : j + length] for j in range(WIDTH)]
        state = packing.latest(held, WIDTH - 1)
        if packing.episode is not None:
            episode = jnp.pad(packing.episode, [(0, 0), (WIDTH - 1, 0)])[..., None]
            now = episode[:, WIDTH - 1 :]
            taps = [jnp.where(episode[:, j : j + length] == now, x, 0) for j, x in enumerate(taps)]
            state = jnp.where(packing.latest(episode, WIDTH - 1) == episode[:, -1:], state, 0)
        y = sum(tap * self.kernel[j] for j, tap in enumerate(taps))
        return packing.unpack(jnp.asarray(y, x.dtype)), state
