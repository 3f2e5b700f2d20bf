"""The cores by their names in configs.

A core's own file calls `register_core`. A bundled one's is imported by the package's `__init__`.
"""

from collections.abc import Callable
from typing import Any

from flax import nnx

from srwm_smt.nn.core import Core
from srwm_smt.registry import Registry

CORES = Registry[Core]("core", {})


def register_core(name: str, factory: Callable[..., Core]) -> None:
    """Makes a core available to configs, or replaces the one of this name.

    Args:
        name: the value of `core.name` that selects it.
        factory: called with `width` and `rngs`, and with whichever of `dtype` and the `core`
            config fields its signature names. It returns a `Core`.
    """
    CORES.register(name, factory)


def make_core(name: str, width: int, *, rngs: nnx.Rngs, **settings: Any) -> Core:
    """Builds a core by name, passing it those `settings` that its constructor names."""
    return CORES.build(name, settings, width=width, rngs=rngs)
