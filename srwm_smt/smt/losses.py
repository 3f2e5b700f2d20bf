"""The losses of SMT and DMT on arrays and a step function (Kumar and Isola, 2026).

A cell is any function (state, input) → state on pytrees of [B, ...]. `memories[:, t]` is the
state that it should reach by reading `inputs[:, t]`. The paper is arXiv:2606.06479.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from srwm_smt import ops
from srwm_smt.errors import InputError
from srwm_smt.nn.basic import unit_rms
from srwm_smt.ops.sharding import masked_mean

Cell = Callable[[Any, Any], Any]

_UNIFORMITY_TOKENS = 512


def dynamics_loss(
    cell: Cell,
    initial: Any,
    inputs: Any,
    memories: Any,
    *,
    mask: jax.Array | None = None,
    axis_name: str | None = None,
    has_aux: bool = False,
) -> Any:
    """SMT's one-step loss, at every t at once, with no gradient through time.

        L_dyn = mean_t ‖f(m_{t−1}, x_t) − m_t‖² / size(m_t)

    Its gradient reaches the teacher too, which then prefers memories that a cell can update.
    Pass `jax.lax.stop_gradient(memories)` to prevent that.

    Args:
        cell: f, (state, input) → state, on pytrees of [B, ...].
        initial: the state before the first input, a pytree of [B, ...].
        inputs: a pytree of [B, T, ...].
        memories: the teacher's m_t, a pytree like `initial` of [B, T, ...].
        mask: [B, T] bool, the steps that count. None counts all.
        axis_name: a mapped axis whose devices hold the rest of the batch.
        has_aux: as for `jax.grad`. The cell returns (state, aux), with aux a pytree of [B, ...].

    Returns:
        A scalar. With `has_aux`, that and the aux of every step, [B, T, ...].
    """
    step = cell if has_aux else lambda state, x: (cell(state, x), ())
    _check(lambda state, x: step(state, x)[0], initial, inputs, memories)
    previous = jax.tree.map(lambda a, m: jnp.hstack([a[:, None], m[:, :-1]]), initial, memories)
    found = step(*jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (previous, inputs)))
    leading = jax.tree.leaves(memories)[0].shape[:2]
    predicted, aux = jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), found)
    loss = masked_mean(squared_error(predicted, memories), mask, axis_name)
    return (loss, aux) if has_aux else loss


def rollout_loss(
    cell: Cell,
    initial: Any,
    inputs: Any,
    memories: Any,
    *,
    truncate: int | None = 1,
    mask: jax.Array | None = None,
    axis_name: str | None = None,
    rollout: Callable[..., Any] | None = None,
    has_aux: bool = False,
) -> Any:
    """DMT's loss: the cell runs on its own states, and the frozen teacher's are the labels.

        m̂_t = f(m̂_{t−1}, x_t)
        L_DMT = mean_t ‖m̂_t − stop_gradient(m_t)‖² / size(m_t)

    Args:
        cell: f, (state, input) → state, on pytrees of [B, ...].
        initial: the state before the first input, a pytree of [B, ...].
        inputs: a pytree of [B, T, ...].
        memories: the teacher's m_t, a pytree like `initial` of [B, T, ...].
        truncate: cuts the gradient every n steps. With 1 none passes through time.
        mask: [B, T] bool, the steps that have a label. None counts all.
        axis_name: a mapped axis whose devices hold the rest of the batch.
        rollout: (cell, initial, inputs, truncate=) → m̂, in place of `roll_out`. It may be
            `parallel_roll_out` with its options, or run a whole core whose outputs are the m̂.
        has_aux: as for `jax.grad`. `rollout` returns (m̂, aux).

    Returns:
        A scalar. With `has_aux`, that and the aux.
    """
    if rollout is None:
        _check(cell, initial, inputs, memories)
    found = (rollout or roll_out)(cell, initial, inputs, truncate=truncate)
    reached, aux = found if has_aux else (found, ())
    _check_same("The rollout's states must be shaped as the memories,", memories, reached)
    loss = masked_mean(squared_error(reached, jax.lax.stop_gradient(memories)), mask, axis_name)
    return (loss, aux) if has_aux else loss


def uniformity_loss(
    memories: jax.Array,
    key: jax.Array,
    *,
    mask: jax.Array | None = None,
    axis_name: str | None = None,
) -> jax.Array:
    """Spreads memory tokens z over the sphere, so that L_dyn cannot collapse them to a point.

        L_unif = log mean_{a≠b} exp(−2‖z_a − z_b‖²),   z = token / √D

    Args:
        memories: [B, T, K, D].
        key: draws 512 tokens where there are more. All devices need the same key.
        mask: [B, T] bool, the memories that count. None counts all.
        axis_name: a mapped axis whose devices hold the rest of the batch.

    Returns:
        A scalar.
    """
    mask = jnp.ones(memories.shape[:2], bool) if mask is None else mask
    if axis_name:
        memories, mask = jax.lax.all_gather((memories, mask), axis_name, tiled=True)
    *_, count, width = memories.shape
    z, mask = memories.reshape(-1, width) / width**0.5, jnp.repeat(mask.ravel(), count)
    if len(z) > _UNIFORMITY_TOKENS:
        _, drawn = jax.lax.top_k(jax.random.uniform(key, mask.shape) + mask, _UNIFORMITY_TOKENS)
        z, mask = z[drawn], mask[drawn]
    pairs = mask[:, None] & mask & ~jnp.eye(len(z), dtype=bool)
    squares = jnp.square(z).sum(-1)
    kernel = jnp.exp(-2 * (squares[:, None] + squares - 2 * z @ z.T))
    return jnp.log(jnp.where(pairs.any(), masked_mean(kernel, pairs), 1))


def roll_out(cell: Cell, initial: Any, inputs: Any, *, truncate: int | None = None) -> Any:
    """Runs a cell along sequences, as it is deployed.

    Args:
        cell: (state, input) → state, on pytrees of [B, ...].
        initial: the state before the first input.
        inputs: a pytree of [B, T, ...].
        truncate: cuts the gradient every n steps. None never cuts.

    Returns:
        The state after each input, a pytree of [B, T, ...].
    """
    return ops.unroll(lambda m, x: (cell(m, x),) * 2, initial, inputs, truncate=truncate)[0]


def on_memories(
    cell: Cell, like: Any, *, normalize: Callable[[jax.Array], jax.Array] = unit_rms
) -> Cell:
    """Turns a cell with any state of K·D numbers into a cell on the teacher's memories.

    The memory is flattened and cut into the state's arrays, in the order of `jax.tree.leaves`.
    The new state is joined again, and normalised. Deploy the returned function.

    Args:
        cell: (state, input) → state, on pytrees of [B, ...].
        like: any state of that cell, for its structure and shapes.
        normalize: [..., D] → [..., D], the teacher's own. The default scales to unit RMS.

    Returns:
        A function (memory [B, K, D], input) → memory [B, K, D].
    """
    leaves, structure = jax.tree.flatten(like)
    sizes = [x[0].size for x in leaves]

    def step(memory: jax.Array, x: Any) -> jax.Array:
        if memory[0].size != sum(sizes):
            raise InputError(
                f"The cell's state must hold memory_tokens × width = {memory[0].size} numbers, "
                f"got {sum(sizes)}."
            )
        parts = jax.lax.split(memory.reshape(len(memory), -1), sizes, axis=1)
        parts = [part.reshape(-1, *old.shape[1:]) for part, old in zip(parts, leaves, strict=True)]
        state = cell(before := jax.tree.unflatten(structure, parts), x)
        _check_same("The cell must return its new state alone, shaped as", before, state)
        flat = [part.reshape(len(memory), -1) for part in jax.tree.leaves(state)]
        return normalize(jnp.hstack(flat).reshape(memory.shape))

    return step


def squared_error(states: Any, memories: Any) -> jax.Array:
    """Two pytrees of [B, T, ...] → the mean square of their difference at each step, [B, T]."""
    errors = jax.tree.map(lambda a, b: (a - b).reshape(*a.shape[:2], -1), states, memories)
    return jnp.square(jnp.concatenate(jax.tree.leaves(errors), axis=-1)).mean(-1)


def _check(cell: Cell, initial: Any, inputs: Any, memories: Any) -> None:
    """Refuses a cell that cannot be taught: broadcasting would hide most such mistakes."""
    dtypes = [jnp.result_type(x) for x in jax.tree.leaves(initial)]
    if not dtypes or not all(jnp.issubdtype(x, jnp.floating) for x in dtypes):
        raise InputError(f"Only a state of float arrays can be taught, got {[*map(str, dtypes)]}.")
    first_input, first_memory = jax.tree.map(lambda x: x[:, 0], (inputs, memories))
    _check_same("Each step's memory (see smt.on_memories) must be shaped as", initial, first_memory)
    new = jax.eval_shape(lambda: cell(initial, first_input))
    _check_same("The cell must return its new state alone, shaped as", initial, new)
    if len(lengths := {x.shape[1] for x in jax.tree.leaves((inputs, memories))}) > 1:
        raise InputError(f"inputs and memories must have one length T, got {sorted(lengths)}.")


def _check_same(rule: str, wanted: Any, found: Any) -> None:
    wanted, found = jax.tree.map(lambda x: list(x.shape), (wanted, found))
    if found != wanted:
        raise InputError(f"{rule} {wanted}, got {found}.")
