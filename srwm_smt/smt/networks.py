"""The teacher and the RNN. A memory is [..., K, D], each token scaled to unit RMS."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from srwm_smt import ops
from srwm_smt.nn import Core
from srwm_smt.nn.basic import linear, unit_rms
from srwm_smt.nn.prefixes import encode_prefixes
from srwm_smt.nn.transformer import Transformer
from srwm_smt.smt.heads import Head


def _learned_tokens(count: int, width: int, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(jax.random.normal(rngs.params(), (count, width), jnp.float32))


class MemorySpace(nnx.Module):
    """Where memories lie. With a `bottleneck` of b, a memory is [..., 1, b], of any size."""

    def __init__(self, shape: tuple[int, int], bottleneck: int, rngs: nnx.Rngs) -> None:
        self.shape, self.bottleneck = shape, bottleneck
        if bottleneck:
            self.down = linear(shape[0] * shape[1], bottleneck, dtype=jnp.float32, rngs=rngs)
            self.up = linear(bottleneck, shape[0] * shape[1], dtype=jnp.float32, rngs=rngs)

    def memory(self, tokens: jax.Array) -> jax.Array:
        """A network's outputs [..., K, D] → a memory."""
        tokens = unit_rms(tokens.astype(jnp.float32))
        return self.down(tokens.reshape(*tokens.shape[:-2], 1, -1)) if self.bottleneck else tokens

    def tokens(self, memory: jax.Array) -> jax.Array:
        """A memory → a network's inputs [..., K, D]."""
        if self.bottleneck:
            return self.up(memory).reshape(*memory.shape[:-2], *self.shape)
        return memory


class Teacher(nnx.Module):
    """An encoder that sums up a context as a memory, and a decoder that predicts from it.

    `context` is Tc. A `one_pass` teacher is read by `encode_prefixes`, and another by `encode`.
    """

    def __init__(
        self,
        embed: Any,
        encoder: Transformer,
        decoder: Transformer,
        head: Head,
        space: MemorySpace,
        rngs: nnx.Rngs,
        *,
        context: int,
        one_pass: bool,
    ) -> None:
        self.embed, self.encoder, self.decoder, self.head = embed, encoder, decoder, head
        self.context, self.one_pass = context, one_pass
        self.space, self.registers = space, _learned_tokens(*space.shape, rngs)

    def encode(self, context: jax.Array, mask: jax.Array) -> jax.Array:
        """x_{t−Tc+1}…x_t, with `mask` [..., Tc] false at padding → m_t [..., K, D]."""
        return self.encode_embedded(self.embed(context), mask)

    def encode_embedded(self, context: jax.Array, mask: jax.Array) -> jax.Array:
        """As `encode`, from [..., Tc, D]."""
        leading, (count, width) = mask.shape[:-1], self.registers.shape
        registers = jnp.broadcast_to(self.registers[...], (*leading, count, width))
        tokens = jnp.where(mask[..., None], context, 0)
        h = jnp.concatenate([tokens, registers], axis=-2)
        mask = jnp.concatenate([mask, jnp.ones((*leading, count), bool)], axis=-1)
        return self.space.memory(self.encoder(h, mask, keep=slice(-count, None)))

    def encode_prefixes(self, inputs: jax.Array, mask: jax.Array, times: np.ndarray) -> jax.Array:
        """inputs [B, L, ...] → m_t for each t of the rising `times` [N], [B, N, K, D]."""
        tokens, registers = jnp.where(mask[..., None], self.embed(inputs), 0), self.registers[...]
        h = encode_prefixes(self.encoder, tokens, mask, registers, times, self.context)
        return self.space.memory(h)

    def decode(self, memory: jax.Array, future: jax.Array) -> jax.Array:
        """m_t [..., K, D] and x_{t+1}…x_{t+Tf−1} → predictions of y_t…y_{t+Tf−1} [..., Tf, ·]."""
        h = jnp.concatenate([self.space.tokens(memory), self.embed(future)], axis=-2)
        return self.head(self.decoder(h, keep=slice(self.space.shape[0] - 1, None)))


class _ReadCore(Core):
    """A core whose outputs are read from memories."""

    readout: Transformer
    space: MemorySpace

    def read(self, memory: jax.Array) -> jax.Array:
        """m_t [..., K, D] → the features [..., D] from which the head predicts y_t."""
        return self.readout(self.space.tokens(memory), keep=slice(-1, None))[..., 0, :]


class MemoryCore(_ReadCore):
    """An updater and a readout, as a core whose state is the memory [B, K, D].

    With `remat`, a backward pass holds the activations of that many steps, and computes the
    others again.
    """

    def __init__(
        self,
        updater: Any,
        readout: Transformer,
        space: MemorySpace,
        rngs: nnx.Rngs,
        remat: int | None = None,
    ) -> None:
        self.updater, self.readout, self.space, self.remat = updater, readout, space, remat
        self.empty = _learned_tokens(*space.shape, rngs)

    def empty_memory(self) -> jax.Array:
        """[K, D]: the learned memory of having read nothing."""
        return self.space.memory(self.empty[...])

    def initial_state(self, batch_size: int) -> jax.Array:
        return jnp.tile(self.empty_memory(), (batch_size, 1, 1))

    def update(self, memory: jax.Array, x: jax.Array) -> jax.Array:
        """f: m_t [..., K, D] and the embedded x_{t+1} [..., D] → m̂_{t+1}."""
        return self.space.memory(self.updater(self.space.tokens(memory), x))

    def read_rollout(self, memories: jax.Array) -> jax.Array:
        """`read` on [B, T, K, D]."""
        if self.remat is None:
            return self.read(memories)
        read = jax.checkpoint(lambda memory: self.read(memory))
        return jax.lax.map(read, memories.swapaxes(0, 1), batch_size=self.remat).swapaxes(0, 1)

    def roll_out(
        self,
        memory: jax.Array,
        inputs: jax.Array,
        reset: jax.Array | None = None,
        truncate: int | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Updates `memory` [B, K, D] on `inputs` [B, T, D]: every memory reached, and the last."""

        def step(memory: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            memory = self.update(memory, x)
            return memory, memory

        options: dict[str, Any] = {"truncate": truncate, "remat": self.remat}
        empty = self.empty_memory()
        return ops.unroll(step, memory, inputs, reset=reset, reset_state=empty, **options)

    def __call__(
        self,
        inputs: jax.Array,
        state: Any = None,
        reset: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        memory = self.initial_state(len(inputs)) if state is None else state
        memories, memory = self.roll_out(memory, inputs, reset)
        return self.read_rollout(memories), memory


class TaughtCore(_ReadCore):
    """Any core, of any `width`, a linear map from its outputs to memories, and their readout."""

    def __init__(
        self, inner: Core, width: int, readout: Transformer, space: MemorySpace, rngs: nnx.Rngs
    ) -> None:
        self.inner, self.readout, self.space = inner, readout, space
        self.memory_shape = (1, space.bottleneck) if space.bottleneck else space.shape
        self.to_memory = linear(width, math.prod(self.memory_shape), dtype=jnp.float32, rngs=rngs)

    def initial_state(self, batch_size: int) -> Any:
        return self.inner.initial_state(batch_size)

    def fast_weight_norm(self, state: Any) -> jax.Array | None:
        return self.inner.fast_weight_norm(state)

    def write_gates(self, inputs: jax.Array) -> jax.Array | None:
        return self.inner.write_gates(inputs)

    def memories(
        self,
        inputs: jax.Array,
        state: Any = None,
        reset: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """As a call, but with m̂_t [B, T, K, D] for the outputs."""
        h, state = self.inner(inputs, state, reset, key=key)
        # Not scaled to unit RMS, so that a core that is unsure can predict the mean.
        return self.to_memory(h).reshape(*h.shape[:2], *self.memory_shape), state

    def __call__(
        self,
        inputs: jax.Array,
        state: Any = None,
        reset: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        memories, state = self.memories(inputs, state, reset, key=key)
        return self.read(memories), state


class RNN(nnx.Module):
    """The deployed model: a task's embedding and head around any core."""

    def __init__(self, embed: Any, core: Any, head: Head) -> None:
        self.embed, self.core, self.head = embed, core, head

    def initial_state(self, batch_size: int) -> Any:
        """The core's: a pytree of [B, ...]."""
        return self.core.initial_state(batch_size)

    def __call__(
        self, inputs: jax.Array, state: Any = None, *, key: jax.Array | None = None
    ) -> tuple[jax.Array, Any]:
        """inputs [B, T, ...] → predictions [B, T, ·] and the new state."""
        features, state = self.core(self.embed(inputs), state, key=key)
        return self.head(features), state


class Model(nnx.Module):
    """All that a run trains. A BPTT run has no teacher."""

    def __init__(self, rnn: RNN, teacher: Any) -> None:
        self.rnn, self.teacher = rnn, teacher
