"""Lets a recurrence mix replicated and sharded arguments inside `shard_map`."""

from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def _varying_axes(x: Any) -> frozenset[str]:
    aval: Any = jax.typeof(x)
    # JAX 0.10 renamed `vma`.
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def vary_like(tree: Tree, others: Any) -> Tree:
    """Marks the leaves of `tree` as varying over every mesh axis that any of `others` does.

    A scan's carry and a kernel's cotangents must keep their type, and this is part of it.
    Outside `shard_map` it does nothing.
    """
    axes = frozenset[str]().union(*map(_varying_axes, jax.tree.leaves(others)))

    def vary(x: Any) -> Any:
        missing = tuple(sorted(axes - _varying_axes(x)))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree)


def struct_like(shape: tuple[int, ...], others: Any) -> jax.ShapeDtypeStruct:
    """A kernel's float32 result, varying over the mesh axes that the first of `others` does."""
    aval: Any = jax.typeof(jax.tree.leaves(others)[0])
    field = "manual_axis_type" if hasattr(aval, "manual_axis_type") else "vma"
    return jax.ShapeDtypeStruct(shape, "float32", **{field: getattr(aval, field)})
