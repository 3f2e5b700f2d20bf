"""A user's own optimiser, loss term and metrics, in any method's phases."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from srwm_smt.errors import InputError
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import STATISTICS, Phase

Optimizer: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]
ExtraLoss = Callable[[Any, Any, str], Any]
ExtraMetrics = Callable[[Any, Any, str], Mapping[str, Any]]

_RESERVED = ("loss", "gradient_norm", STATISTICS)


@dataclasses.dataclass(frozen=True)
class Additions:
    """The arguments of `train` that have these names."""

    optimizer: Optimizer | None = None
    extra_loss: ExtraLoss | None = None
    extra_metrics: ExtraMetrics | None = None

    @property
    def names(self) -> list[str]:
        """The names of the given arguments that change what is learned."""
        return [name for name in ("optimizer", "extra_loss") if getattr(self, name) is not None]

    def to(self, phase: Phase, deployed: Callable[[Params], Any]) -> Phase:
        """`phase` with these additions. `deployed` makes the model for the user's functions."""
        optimizer = self.optimizer or phase.optimizer
        optimizer = optimizer(phase.schedule) if callable(optimizer) else optimizer
        if not isinstance(optimizer, optax.GradientTransformation):
            raise InputError(
                "optimizer must be an Optax transformation, or make one from a schedule; "
                f"got {type(optimizer).__name__}."
            )

        def loss(params: Params, batch: Any, key: jax.Array) -> tuple[jax.Array, dict[str, Any]]:
            total, metrics = phase.loss(params, batch, key)
            if self.extra_loss:
                term = _scalar("extra_loss", self.extra_loss(deployed(params), batch, phase.name))
                total, metrics = total + term, metrics | {"extra_loss": term}
            if self.extra_metrics:
                more = self.extra_metrics(deployed(params), batch, phase.name)
                if taken := more.keys() & {*metrics, *_RESERVED}:
                    raise InputError(f"{phase.name} has a metric named {min(taken)!r} already.")
                metrics = metrics | {name: _scalar(name, x) for name, x in more.items()}
            return total, metrics

        return dataclasses.replace(phase, optimizer=optimizer, loss=loss)


def _scalar(name: str, value: Any) -> jax.Array:
    if jnp.ndim(value):
        raise InputError(f"{name} must be a scalar, not {list(jnp.shape(value))}: take its mean.")
    return jnp.asarray(value, jnp.float32)
