"""Cores as plain functions, and their states in files."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from srwm_smt import tensor_files
from srwm_smt.errors import InputError
from srwm_smt.nn.core import Core
from srwm_smt.storage import PathLike


class Functions(NamedTuple):
    """A core with its parameters outside, as nested dictionaries of arrays.

    Attributes:
        init: a random key → parameters.
        apply: (parameters, the arguments of the core's call) → outputs [B, T, D] and the state.
        initial_state: (parameters, batch_size) → a pytree of [B, ...].
    """

    init: Callable[[jax.Array], Any]
    apply: Callable[..., tuple[jax.Array, Any]]
    initial_state: Callable[[Any, int], Any]


def as_functions(core: Callable[..., Core], *args: Any, **settings: Any) -> Functions:
    """Takes a core's class and its arguments but `rngs`: `as_functions(SRWM, 128, layers=2)`."""
    graph = nnx.graphdef(nnx.eval_shape(lambda: core(*args, **settings, rngs=nnx.Rngs(0))))
    return Functions(
        init=lambda key: nnx.to_pure_dict(nnx.state(core(*args, **settings, rngs=nnx.Rngs(key)))),
        apply=lambda params, *call, **named: nnx.merge(graph, params)(*call, **named),
        initial_state=lambda params, size: nnx.merge(graph, params).initial_state(size),
    )


def save_state(path: PathLike, state: Any) -> None:
    """Writes a core's or a model's state, a pytree of [B, ...], to a .safetensors file."""
    tensor_files.write(path, _by_path(state), {})


def load_state(path: PathLike, like: Any) -> Any:
    """Reads what `save_state` wrote. `like` is any state of that model and batch size."""
    saved, wanted = tensor_files.read(path)[0], _by_path(like)
    found, expected = ({k: list(x.shape) for k, x in sorted(y.items())} for y in (saved, wanted))
    if found != expected:
        raise InputError(f"{path} holds another model's or batch's state: {found}, not {expected}.")
    return jax.tree.unflatten(jax.tree.structure(like), [jnp.asarray(saved[k]) for k in wanted])


def _by_path(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {"state" + jax.tree_util.keystr(path): x for path, x in leaves}
