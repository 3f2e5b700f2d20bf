"""A module's parameters as a flat dictionary, which is what trains and what is saved."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
from flax import nnx

from srwm_smt.errors import InputError

Params = dict[str, jax.Array]
"""Arrays by their path in the model, such as "rnn/head/linear/kernel"."""

Module = TypeVar("Module", bound=nnx.Module)


def split(module: Module) -> tuple[Params, Callable[[Params], Module]]:
    """Returns its parameters and statistics, and a function that rebuilds the module from them."""
    graph, state, *constants = nnx.split(module, (nnx.Param, nnx.BatchStat), ...)
    structure, arrays = jax.tree.structure(state), _by_name(state)
    names = list(arrays)

    def rebuild(params: Params) -> Module:
        state = jax.tree.unflatten(structure, [params[name] for name in names])
        return nnx.merge(graph, state, *constants, copy=True)

    return arrays, rebuild


def statistics(module: nnx.Module) -> Params:
    """The running statistics among what `split` returns. No gradient trains them."""
    return _by_name(nnx.state(module, nnx.BatchStat))


def count(module: nnx.Module) -> int:
    """The number of trainable parameters."""
    return sum(x.size for x in jax.tree.leaves(nnx.state(module, nnx.Param)))


def _by_name(state: nnx.State) -> Params:
    names = ["/".join(map(str, path)) for path, _ in nnx.to_flat_state(state)]
    return dict(zip(names, jax.tree.leaves(state), strict=True))


def fitted(saved: Mapping[str, Any], wanted: Mapping[str, jax.Array], where: str) -> Params:
    """The parameters of `saved` that `wanted` names. Each must be there, in the same shape."""
    for name, array in wanted.items():
        if name not in saved:
            raise InputError(f"The model in {where} has no parameter {name}.")
        if saved[name].shape != array.shape:
            raise InputError(
                f"The model in {where} has another size: {name} is {list(saved[name].shape)} "
                f"there and {list(array.shape)} here."
            )
    return {name: saved[name] for name in wanted}
