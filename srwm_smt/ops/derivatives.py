"""The error for a derivative that a kernel does not have."""

from collections.abc import Callable
from typing import Any

import jax

from srwm_smt.errors import InputError


def first_order(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a call inside a kernel's `custom_vjp`, where only a second derivative reaches."""
    wrapped = jax.custom_jvp(call)

    @wrapped.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise InputError(
            'The kernels have only a first derivative. For a second, pass implementation="scan".'
        )

    return wrapped
