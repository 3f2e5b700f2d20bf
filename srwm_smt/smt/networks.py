"""The deployed RNN, and the model that holds it with its teacher. A memory is [..., K, D]."""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from srwm_smt import ops
from srwm_smt.data.sequences import Sequences
from srwm_smt.nn import Core
from srwm_smt.nn.basic import linear
from srwm_smt.nn.padding import zeroed
from srwm_smt.nn.transformer import Transformer
from srwm_smt.smt.heads import Head
from srwm_smt.smt.teacher import MemorySpace, learned_tokens
from srwm_smt.smt.updaters import GatedUpdater

TIED = {
    "rnn/core/readout/": "teacher/decoder/",
    "rnn/core/space/": "teacher/space/",
    "rnn/head/": "teacher/head/",
}
"""The paths of the RNN's parameters that are copies of the teacher's until DMT trains them."""


class ReadCore(Core):
    """A core whose outputs are read from memories, which a teacher can label.

    With `remat`, a backward pass holds the activations of that many steps, and computes the
    others again.
    """

    readout: Transformer
    space: MemorySpace
    remat: int | None = None

    @abc.abstractmethod
    def memories(
        self, inputs: jax.Array, state: Any = None, reset: Any = None, **options: Any
    ) -> tuple[jax.Array, Any]:
        """As a call, but with m̂_t [B, T, K, D] for the outputs."""

    def read(self, memory: jax.Array) -> jax.Array:
        """m_t [..., K, D] → the features [..., D] from which the head predicts y_t."""
        return self.readout(self.space.tokens(memory), keep=slice(-1, None))[..., 0, :]

    def read_rollout(self, memories: jax.Array) -> jax.Array:
        """`read` on [B, T, K, D]."""
        if self.remat is None:
            return self.read(memories)
        read = jax.checkpoint(lambda memory: self.read(memory))
        return jax.lax.map(read, memories.swapaxes(0, 1), batch_size=self.remat).swapaxes(0, 1)

    def __call__(
        self, inputs: jax.Array, state: Any = None, reset: Any = None, **options: Any
    ) -> tuple[jax.Array, Any]:
        memories, state = self.memories(inputs, state, reset, **options)
        return zeroed(self.read_rollout(memories), options.get("mask")), state


class MemoryCore(ReadCore):
    """An updater and a readout, as a core whose state is the memory [B, K, D]."""

    def __init__(
        self,
        updater: Any,
        readout: Transformer,
        space: MemorySpace,
        rngs: nnx.Rngs,
        remat: int | None = None,
    ) -> None:
        self.updater, self.readout, self.space, self.remat = updater, readout, space, remat
        self.empty = learned_tokens(*space.shape, rngs)

    def empty_memory(self) -> jax.Array:
        """[K, D]: the learned memory of having read nothing."""
        return self.space.memory(self.empty[...])

    def initial_state(self, batch_size: int) -> jax.Array:
        return jnp.tile(self.empty_memory(), (batch_size, 1, 1))

    def update(self, memory: jax.Array, x: jax.Array) -> jax.Array:
        """f: m_t [..., K, D] and the embedded x_{t+1} [..., D] → m̂_{t+1}."""
        return self.space.memory(self.updater(self.space.tokens(memory), x))

    def memories(
        self, inputs: jax.Array, state: Any = None, reset: Any = None, **options: Any
    ) -> tuple[jax.Array, jax.Array]:
        state = self.initial_state(len(inputs)) if state is None else state
        mask, truncate = options.get("mask"), options.get("truncate")
        is_plain = reset is None and mask is None and not (self.remat or self.space.bottleneck)
        # The gated cell scales its whole state, which for one token is all that `update` adds.
        if is_plain and isinstance(self.updater, GatedUpdater) and self.space.shape[0] == 1:
            memories = self.updater.unroll(state[:, 0], inputs, truncate)[:, :, None]
            return memories, memories[:, -1]
        return ops.unroll(
            lambda memory, x: (self.update(memory, x),) * 2,
            state,
            inputs,
            reset=reset,
            reset_state=self.empty_memory(),
            mask=mask,
            truncate=truncate,
            remat=self.remat,
        )


class TaughtCore(ReadCore):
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

    def inspect(self, *arguments: Any, **named: Any) -> Any:
        return self.inner.inspect(*arguments, **named)

    def memories(
        self, inputs: jax.Array, state: Any = None, reset: Any = None, **options: Any
    ) -> tuple[jax.Array, Any]:
        h, state = self.inner(inputs, state, reset, **options)
        # Not scaled to unit RMS, so that a core that is unsure can predict the mean.
        return self.to_memory(h).reshape(*h.shape[:2], *self.memory_shape), state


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


def standardize_ids(params: dict[str, jax.Array], sample: Sequences) -> dict[str, jax.Array]:
    """A `Model`'s parameters, with each id's embedding scaled as a standardised one-hot code is.

    The ids of `sample` keep a mean square of 1 between them, and the others stay as they are.
    """
    size = len(params["rnn/embed/embedding"])
    counts = np.bincount(sample.inputs[sample.input_mask], minlength=size)
    mean = counts[counts > 0].mean()
    scales = np.sqrt(mean / np.where(counts, counts, mean), dtype=np.float32)[:, None]
    return params | {k: x * scales for k, x in params.items() if k.endswith("embed/embedding")}


def tie_readout(params: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A `Model`'s parameters by path, with the readout's replaced by the decoder's."""
    return params | {
        name: params[source + name.removeprefix(prefix)]
        for prefix, source in TIED.items()
        for name in params
        if name.startswith(prefix)
    }
