"""A module's parameters as a flat dictionary, which is what trains and what is saved."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
from flax import nnx

from srwm_smt.errors import InputError

Params = dict[str, jax.Array]
"""Arrays by their path in the model, such as "rnn/head/linear/kernel"."""

Module = TypeVar("Module", bound=nnx.Module)


def split(module: Module) -> tuple[Params, Callable[[Params], Module]]:
    """Returns the module's parameters, and a function that makes the module from such."""
    graph, state, *constants = nnx.split(module, nnx.Param, ...)
    leaves, structure = jax.tree.flatten(state)
    names = ["/".join(map(str, path)) for path, _ in nnx.to_flat_state(state)]

    def rebuild(params: Params) -> Module:
        state = jax.tree.unflatten(structure, [params[name] for name in names])
        return nnx.merge(graph, state, *constants, copy=True)

    return dict(zip(names, leaves, strict=True)), rebuild


def check_fit(saved: Mapping[str, jax.Array], wanted: Mapping[str, jax.Array], where: str) -> None:
    """Raises unless `saved` has every parameter of `wanted`, in the same shape."""
    for name, array in wanted.items():
        if name not in saved:
            raise InputError(f"The model in {where} has no parameter {name}.")
        if saved[name].shape != array.shape:
            raise InputError(
                f"The model in {where} has another size: {name} is {list(saved[name].shape)} "
                f"there and {list(array.shape)} here."
            )
