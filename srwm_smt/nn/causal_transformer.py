"""A causal Transformer behind the interface of a core, as a baseline."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from srwm_smt.errors import InputError
from srwm_smt.nn.basic import split_key
from srwm_smt.nn.cores import register_core
from srwm_smt.nn.padding import Packing, zeroed
from srwm_smt.nn.stack import Stack
from srwm_smt.nn.transformer import Block, RMSNorm


@dataclass(eq=False, repr=False, kw_only=True)
class CausalTransformer(Stack):
    """SMT's Transformer with sliding-window attention, [B, T, D] → [B, T, D].

    The state is each layer's latest inputs [B, layers, window − 1, D], and how many of them
    follow the last reset [B].

    Args:
        width: D, the size of inputs and outputs.
        layers: the number of layers.
        heads: H, which must divide D. The head size D / H must be even.
        ff_width: the hidden size of the feedforward sublayers. None or 0 means 4D.
        dropout: the dropout rate, applied only in a call that is given a key.
        window: how many positions each one attends to, itself included.
        fused_attention: allow a fused attention kernel where the device has one.
        dtype: the dtype of the linear maps. Parameters and states stay float32.
        rngs: for the initial parameters.
    """

    heads: int = 8
    window: int = 256
    fused_attention: bool = True

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        width, heads = self.width, self.heads
        if heads < 1 or width % (2 * heads):
            raise InputError(
                f"`width / heads` must be even for rotary embeddings; got {width} / {heads}."
            )
        if self.window < 1:
            raise InputError(f"`window` must be at least 1; got {self.window}.")
        settings: dict[str, Any] = {"heads": heads, "head_size": width // heads, "causal": True}
        settings |= {"ff_width": self.ff_width, "dropout": self.dropout}
        settings |= {"fused_attention": self.fused_attention, "dtype": self.dtype, "rngs": rngs}
        self.blocks = nnx.List(Block(width, **settings) for _ in range(self.layers))
        self.norm = RMSNorm(width)

    def initial_state(self, batch_size: int) -> tuple[jax.Array, jax.Array]:
        shape = (batch_size, len(self.blocks), self.window - 1, self.width)
        return jnp.zeros(shape, jnp.float32), jnp.zeros(batch_size, jnp.float32)

    def _run(self, h: jax.Array, state: Any, reset: Any, key: Any, mask: Any) -> tuple[Any, Any]:
        batch, length, _ = h.shape
        held, count = self.initial_state(batch) if state is None else state
        past = 0 if state is None else self.window - 1  # Skip attending to an empty state.
        packing, times, visible = Packing.of(reset, mask), np.arange(length), None
        h = packing.pack(h).astype(jnp.float32)
        first, is_broken = -count[:, None], None  # The earliest position that each may see.
        if packing.episode is not None:
            begins = jnp.diff(packing.episode, prepend=0) > 0
            first = jax.lax.cummax(jnp.where(begins, times, first), axis=1)
            # Attention would carry a NaN across a reset, as 0 · NaN. It returns in its own output.
            last = packing.episode[:, -1:]
            is_broken = (packing.episode < last) & ~jnp.isfinite(h).all(-1)
            h = zeroed(h, ~is_broken)
            held = jnp.where(jnp.isfinite(held) | (last == 0)[..., None, None], held, 0)
        if state is not None or reset is not None or length > self.window:
            earliest = jnp.maximum(first, times + 1 - self.window)
            visible = jnp.arange(-past, length) >= earliest[..., None]

        latest = []
        for layer, layer_key in enumerate(split_key(key, len(self.blocks))):
            h = jnp.concatenate([held[:, layer], h], axis=1)
            latest.append(packing.latest(h, self.window - 1))
            h = self.blocks[layer](h[:, -(past + length) :], visible, slice(past, None), layer_key)
        h = self.norm(h)
        if is_broken is not None:
            h = jnp.where(is_broken[..., None], jnp.nan, h)
        steps = length if packing.steps is None else packing.steps
        count = jnp.minimum(steps - first[:, -1], self.window - 1)
        return packing.unpack(h), (jnp.stack(latest, axis=1), count)


register_core("transformer", CausalTransformer)
