"""How the trainer runs a core along a window, and adds up a loss in pieces of it.

A rollout is a function (core, state, x [B, T, D]) → (its memories [B, T, ...], its last state).
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from srwm_smt.ops import sharding
from srwm_smt.smt.networks import RNN, ReadCore
from srwm_smt.smt.parallel import parallel_roll_out

Metrics = dict[str, jax.Array]
Piece = Callable[[RNN, Any, jax.Array, jax.Array], tuple[jax.Array, tuple[Any, Metrics]]]
"""(rnn, state, a piece's first step, key) → its part of the loss, (the state, of the metrics)."""


@dataclasses.dataclass(frozen=True)
class Sequential:
    """Step after step, in pieces between which no gradient passes. It serves any core."""

    block = 0  # It needs no guess at any step.

    def span(self, length: int, truncate: int | None, label_every: int = 1) -> int:
        """The steps in a piece. It runs on to the next label, if a cut falls there."""
        if truncate and label_every % truncate == 0 and label_every <= length:
            return label_every
        return min(truncate or length, length)

    def __call__(
        self, core: Any, state: Any, x: jax.Array, *, truncate: int | None, guess: Any, key: Any
    ) -> tuple[jax.Array, Any]:
        advance = core.memories if isinstance(core, ReadCore) else core
        if not truncate or x.shape[1] <= truncate:
            return advance(x, state, key=key)
        # No label's gradient reaches the steps before the last cut, so they run forward only.
        early, state = jax.lax.stop_gradient(advance(x[:, :-truncate], state, key=key))
        late, state = advance(x[:, -truncate:], state, key=key)
        return jnp.hstack([early, late]), state


@dataclasses.dataclass(frozen=True)
class Parallel:
    """`parallel_roll_out` of the `memory` core, over the whole window."""

    sweeps: int
    block: int
    method: str

    def span(self, length: int, truncate: int | None, label_every: int = 1) -> int:
        return length

    def __call__(
        self, core: Any, state: Any, x: jax.Array, *, truncate: int | None, guess: Any, key: Any
    ) -> tuple[jax.Array, Any]:
        guess = jnp.repeat(state[:, None], x.shape[1], axis=1) if guess is None else guess

        def blocks(core: Any, starts: Any, x: jax.Array, truncate: int | None) -> jax.Array:
            return core.memories(x, starts, truncate=truncate)[0]

        options: dict[str, Any] = dataclasses.asdict(self) | {"rollout": blocks}
        memories = parallel_roll_out(core, state, x, guess, truncate=truncate, **options)
        return memories, memories[:, -1]


Rollout = Sequential | Parallel


def summed(
    piece: Piece, rnn: RNN, start: Callable[[RNN], Any], firsts: np.ndarray, key: jax.Array
) -> tuple[jax.Array, Metrics]:
    """A loss and its metrics over all devices, in the memory of one of the pieces at `firsts`.

    `start` gives the first state. The loss has a first derivative, by `rnn`'s parameters alone.
    """

    def term(rnn: RNN, state: Any, t: jax.Array) -> Any:
        # Taken anew, since a learned initial state needs its gradient.
        state = jax.tree.map(lambda new, old: jnp.where(t == 0, new, old), start(rnn), state)
        return piece(rnn, state, t, jax.random.fold_in(key, t))

    if len(firsts) == 1:
        loss, (state, metrics) = piece(rnn, start(rnn), firsts[0], key)
    else:
        loss, metrics, state = _scanned(term, rnn, start(rnn), firsts)
    loss, metrics = sharding.total((loss, metrics))
    norm = rnn.core.fast_weight_norm(jax.lax.stop_gradient(state))
    return loss, metrics | ({} if norm is None else {"max_fast_weight_norm": norm})


def _scanned(
    term: Callable[..., Any], rnn: RNN, state: Any, firsts: np.ndarray
) -> tuple[jax.Array, Metrics, Any]:
    """No gradient passes through the state, so each piece's is taken at once and added up."""
    graph, params, *constants = nnx.split(rnn, nnx.Param, ...)
    fixed, state = jax.lax.stop_gradient((params, state))

    def of_params(params: Any, state: Any, t: jax.Array) -> Any:
        return term(nnx.merge(graph, params, *constants, copy=True), state, t)

    def add(carry: tuple[Any, Any], t: Any) -> tuple[tuple[Any, Any], Any]:
        state, total = carry
        differentiated = jax.value_and_grad(of_params, has_aux=True)
        (loss, (state, metrics)), gradient = differentiated(fixed, state, t)
        return (state, optax.tree.add(total, gradient)), (loss, metrics)

    (state, gradient), terms = jax.lax.scan(add, (state, optax.tree.zeros_like(fixed)), firsts)
    loss, metrics = jax.tree.map(jnp.sum, terms)
    return _with_gradient(params, loss, gradient), metrics, state


@jax.custom_vjp
def _with_gradient(params: Any, loss: jax.Array, gradient: Any) -> jax.Array:
    return loss


_with_gradient.defvjp(
    lambda params, loss, gradient: (loss, gradient),
    lambda gradient, scale: (optax.tree.scale(scale, gradient), None, None),
)
