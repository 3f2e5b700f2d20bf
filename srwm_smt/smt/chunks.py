"""A loss that is a sum along a sequence, computed in the memory of one of its terms."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

Metrics = dict[str, jax.Array]


def sum_of_chunks(
    chunk: Callable[[Any, Any, Any], tuple[jax.Array, tuple[Any, Metrics]]],
    module: nnx.Module,
    carry: Any,
    xs: Any,
) -> tuple[jax.Array, Metrics, Any]:
    """Scans (module, carry, x) → (loss, (carry, metrics)): the two sums, and the last carry.

    No gradient passes through the carry, so each chunk's is taken at once and added up. The
    loss has a first derivative, by the module's parameters alone.
    """
    graph, params, *constants = nnx.split(module, nnx.Param, ...)
    fixed, carry = jax.lax.stop_gradient((params, carry))

    def of_params(params: Any, carry: Any, x: Any) -> Any:
        return chunk(nnx.merge(graph, params, *constants, copy=True), carry, x)

    def add(state: tuple[Any, Any], x: Any) -> tuple[tuple[Any, Any], Any]:
        carry, total = state
        differentiated = jax.value_and_grad(of_params, has_aux=True)
        (loss, (carry, metrics)), gradient = differentiated(fixed, carry, x)
        return (carry, optax.tree.add(total, gradient)), (loss, metrics)

    (carry, gradient), terms = jax.lax.scan(add, (carry, optax.tree.zeros_like(fixed)), xs)
    loss, metrics = jax.tree.map(jnp.sum, terms)
    return _with_gradient(params, loss, gradient), metrics, carry


@jax.custom_vjp
def _with_gradient(params: Any, loss: jax.Array, gradient: Any) -> jax.Array:
    return loss


_with_gradient.defvjp(
    lambda params, loss, gradient: (loss, gradient),
    lambda gradient, scale: (optax.tree.scale(scale, gradient), None, None),
)
