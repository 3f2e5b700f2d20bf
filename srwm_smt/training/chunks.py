"""A loss that is a sum along a sequence, in the memory of one of its terms."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from srwm_smt.training.parameters import Params
from srwm_smt.training.step import Metrics


def sum_of_chunks(
    chunk: Callable[[Params, Any, Any], tuple[jax.Array, tuple[Any, Metrics]]],
    params: Params,
    carry: Any,
    xs: Any,
) -> tuple[jax.Array, Metrics, Any]:
    """Scans (params, carry, x) → (loss, (carry, metrics)): the two sums, and the last carry.

    No gradient passes through the carry, so each chunk's is taken at once and added up. The
    loss has a first derivative, by `params` alone.
    """
    fixed, carry = jax.lax.stop_gradient((params, carry))

    def add(state: tuple[Any, Params], x: Any) -> tuple[tuple[Any, Params], Any]:
        carry, total = state
        (loss, (carry, metrics)), gradient = jax.value_and_grad(chunk, has_aux=True)(
            fixed, carry, x
        )
        return (carry, optax.tree.add(total, gradient)), (loss, metrics)

    (carry, gradient), terms = jax.lax.scan(add, (carry, optax.tree.zeros_like(fixed)), xs)
    loss, metrics = jax.tree.map(jnp.sum, terms)
    return _with_gradient(params, loss, gradient), metrics, carry


@jax.custom_vjp
def _with_gradient(params: Params, loss: jax.Array, gradient: Params) -> jax.Array:
    return loss


_with_gradient.defvjp(
    lambda params, loss, gradient: (loss, gradient),
    lambda gradient, scale: (optax.tree.scale(scale, gradient), None, None),
)
