"""A trained RNN outside the library: as pure functions, and as files that JAX alone runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt import storage
from srwm_smt.smt.networks import RNN
from srwm_smt.tasks.kinds import Ids, Kind
from srwm_smt.tasks.task import Task
from srwm_smt.training import parameters

_PLATFORMS = ("cpu", "cuda", "tpu")
# A flatbuffer's table has no mark of its own, and the module inside it starts with this one.
_MARK = rb"(?s).*ML\xefR"


class Functions(NamedTuple):
    """What `Run.functions` returns. Both functions are pure, and neither checks its arguments.

    Attributes:
        params: the RNN's arrays, by their path in `Run.model`.
        initial_state: (params, B) → the state of B streams, a pytree of [B, ...].
        step: (params, inputs [B, ...], state) → (outputs [B, ...], state), as `Run.step`.
    """

    params: dict[str, jax.Array]
    initial_state: Callable[[Any, int], Any]
    step: Callable[[Any, Any, Any], tuple[jax.Array, Any]]


def _origin(kind: Kind) -> np.ndarray | None:
    return None if isinstance(kind, Ids) or not kind.origin else np.array(kind.origin)


def _in_units(step: Callable[[Any, Any], Any], task: Task, x: Any, state: Any) -> Any:
    """`step`, with the origins of the user's values taken off before it and put back after."""
    if (origin := _origin(task.inputs)) is not None:
        x = (x - origin).astype(np.float32)
    y, state = step(x, state)
    if (origin := _origin(task.targets)) is not None:
        y = y + np.outer([1, 0], origin)
    return y, state


def _step(rnn: RNN, x: Any, state: Any) -> tuple[jax.Array, Any]:
    y, state = rnn(jnp.asarray(x)[:, None], state)
    return y[:, 0], state


def functions(rnn: RNN, task: Task) -> Functions:
    """As `Run.functions`."""
    params, model = parameters.split(rnn)
    return Functions(
        params,
        lambda params, batch_size: model(params).initial_state(batch_size),
        lambda params, x, state: _in_units(lambda *xs: _step(model(params), *xs), task, x, state),
    )


def export(folder: Path, rnn: RNN, task: Task) -> None:
    """As `Run.export_jax`. `rnn` must call no kernel of ours on one step of one stream."""
    first, structure = jax.tree.flatten(rnn.initial_state(1))

    def of_one_stream(x: jax.Array, leaves: list[jax.Array]) -> Any:
        """Mapped over the batch, so that no core need cope with a symbolic size."""
        y, state = _step(
            rnn, x[None], jax.tree.unflatten(structure, [leaf[None] for leaf in leaves])
        )
        return y[0], [leaf[0] for leaf in jax.tree.leaves(state)]

    def exported(function: Callable[..., Any], *shapes: Any) -> jax.export.Exported:
        return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*shapes)

    (batch,) = jax.export.symbolic_shape("batch")
    state = [jax.ShapeDtypeStruct((batch, *leaf.shape[1:]), leaf.dtype) for leaf in first]
    if isinstance(task.inputs, Ids):
        x = jax.ShapeDtypeStruct((batch,), jnp.int32)
    else:
        x = jax.ShapeDtypeStruct((batch, len(task.inputs.mean)), jnp.float32)
    step = exported(jax.vmap(of_one_stream), x, state)
    # Values far from zero would lose their digits in float32, before the origin came off.
    with jax.enable_x64(any(_origin(kind) is not None for kind in (task.inputs, task.targets))):
        x = x if _origin(task.inputs) is None else x.update(dtype=np.dtype(np.float64))
        files = {
            "initial_state": exported(lambda x: [leaf.repeat(x.shape[0], 0) for leaf in first], x),
            "step": exported(lambda x, state: _in_units(step.call, task, x, state), x, state),
        }
    for name in files:
        storage.check_replaceable(folder / f"{name}.jax", "an exported function", _MARK)
    for name, function in files.items():
        storage.write_whole(folder / f"{name}.jax", bytes(function.serialize()))
