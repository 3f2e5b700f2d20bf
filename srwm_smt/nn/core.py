"""The one interface of every sequence core."""

import abc
from typing import Any, NamedTuple

import jax
from flax import nnx


class Writes(NamedTuple):
    """What each head of each layer did at each step. All are zero at a masked step.

    Attributes:
        keys: [layers, B, T, H, d], where it wrote.
        queries: [layers, B, T, H, d]. An SRWM moves what is there to its key; a DeltaNet reads it.
        gates: [layers, B, T, H, gates], the learning rates: of an SRWM's blocks, or a DeltaNet's β.
        norms: [layers, B, T, H], the Frobenius norm of its matrix after the step.
    """

    keys: jax.Array
    queries: jax.Array
    gates: jax.Array
    norms: jax.Array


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

    def inspect(
        self,
        inputs: jax.Array,
        state: Any = None,
        reset: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> Writes | None:
        """Looks inside the call with these arguments, without dropout.

        Args:
            inputs: [B, T, D].
            state: as for a call.
            reset: as for a call.
            mask: as for a call.

        Returns:
            Each step's keys, queries, write gates and matrix norms, or None if the core has no
            fast weights. Those of an SR-DeltaNet are its SRWM's.
        """
        return None
