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
    """Turns a core into pure functions, as in `as_functions(SRWM, 128, layers=2)`.

    Args:
        core: a core's class.
        *args: its positional arguments.
        **settings: its keyword arguments, except `rngs`.

    Returns:
        A named tuple of `init(key)` → parameters, as nested dictionaries of arrays;
        `apply(parameters, inputs, state=None, reset=None, *, key=None, mask=None)` → outputs
        [B, T, D] and the state; and `initial_state(parameters, batch_size)`.
    """
    graph = nnx.graphdef(nnx.eval_shape(lambda: core(*args, **settings, rngs=nnx.Rngs(0))))
    return Functions(
        init=lambda key: nnx.to_pure_dict(nnx.state(core(*args, **settings, rngs=nnx.Rngs(key)))),
        apply=lambda params, *call, **named: nnx.merge(graph, params)(*call, **named),
        initial_state=lambda params, size: nnx.merge(graph, params).initial_state(size),
    )


def save_state(path: PathLike, state: Any) -> None:
    """Writes the state of a core or a model to a file.

    Args:
        path: a .safetensors file.
        state: a pytree of [B, ...].
    """
    tensor_files.write(path, _by_path(state), {})


def load_state(path: PathLike, like: Any) -> Any:
    """Reads what `save_state` wrote.

    Args:
        path: the .safetensors file.
        like: any state of the same model and batch size, such as its initial state.

    Returns:
        The saved state, in the structure and shapes of `like`.
    """
    saved, wanted = tensor_files.read(path)[0], _by_path(like)
    found, expected = ({k: list(x.shape) for k, x in sorted(y.items())} for y in (saved, wanted))
    if found != expected:
        raise InputError(f"{path} holds another model's or batch's state: {found}, not {expected}.")
    return jax.tree.unflatten(jax.tree.structure(like), [jnp.asarray(saved[k]) for k in wanted])


def _by_path(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {"state" + jax.tree_util.keystr(path): x for path, x in leaves}
