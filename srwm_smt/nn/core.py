"""The one interface of every sequence core."""

import abc
from typing import Any

import jax
from flax import nnx


class Core(nnx.Module):
    """A map from sequences to sequences, [B, T, D] → [B, T, D], that carries a state.

    A subclass defines `initial_state` and `__call__`. It owns parameters only: the state and the
    random key are arguments.
    """

    @abc.abstractmethod
    def initial_state(self, batch_size: int) -> Any:
        """The state before any input.

        Args:
            batch_size: B.

        Returns:
            A pytree of float32 [B, ...].
        """

    @abc.abstractmethod
    def __call__(
        self,
        inputs: jax.Array,
        state: Any = None,
        reset: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """Runs the core over a batch of sequences.

        Args:
            inputs: [B, T, D].
            state: what the previous call returned. None means the initial state.
            reset: [B, T] bool; return to the initial state before that step.
            key: a random key turns dropout on.
            mask: [B, T] bool; a step where it is false is padding. It leaves the state as it was,
                its output is zero, and its input has no effect and no gradient. A reset acts
                whatever the mask says. `train` passes none, so your own core may leave it out.

        Returns:
            The outputs [B, T, D] and the new state.
        """

    def fast_weight_norm(self, state: Any) -> jax.Array | None:
        """Measures the fast weights, to detect divergence.

        Args:
            state: what a call returned.

        Returns:
            The largest Frobenius norm of any head's matrix, a scalar, or None if there are none.
        """
        return None

    def write_gates(self, inputs: jax.Array) -> jax.Array | None:
        """The learning rate of each write, starting from the initial state.

        Args:
            inputs: [B, T, D].

        Returns:
            [layers, B, T, H, gates], or None if the core has no such gates.
        """
        return None
