"""The one interface of every sequence core."""

import abc
from typing import Any

import jax
from flax import nnx


class Core(nnx.Module):
    """A map from sequences to sequences, [B, T, D] → [B, T, D], that carries a state."""

    @abc.abstractmethod
    def initial_state(self, batch_size: int) -> Any:
        """The state before any input: a pytree of float32 [B, ...]."""

    @abc.abstractmethod
    def __call__(
        self,
        inputs: jax.Array,
        state: Any = None,
        reset: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """Reads `inputs` [B, T, D] and returns the outputs [B, T, D] and the new state.

        Args:
            inputs: [B, T, D].
            state: what the previous call returned. None means the initial state.
            reset: [B, T] bool; return to the initial state before that step.
            key: a random key turns dropout on.
        """

    def fast_weight_norm(self, state: Any) -> jax.Array | None:
        """The largest Frobenius norm of any head's fast weights; None if the core has none."""
        return None

    def write_gates(self, inputs: jax.Array) -> jax.Array | None:
        """The learning rates of the writes that `inputs` [B, T, D] cause from the initial state.

        Returns [layers, B, T, H, gates], or None if the core has no such gates.
        """
        return None
