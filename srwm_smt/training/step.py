"""A phase of training, and the jitted step that it compiles to."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from srwm_smt.errors import InputError
from srwm_smt.ops.devices import target_platform
from srwm_smt.training import mesh
from srwm_smt.training.batches import Batches
from srwm_smt.training.parameters import Params

Metrics = dict[str, jax.Array]
"""Scalars. Names that start with "max_" are combined by their maximum, others by their mean."""

STATISTICS = "statistics"
"""Under this name among its metrics, a loss may return new values for untrained `Params`."""

# The order that needs least memory stays in the cache, and keeps a CPU's devices in step.
_CPU_OPTIONS = {"xla_cpu_enable_concurrency_optimized_scheduler": False}


@dataclasses.dataclass(frozen=True)
class Phase:
    """What a method gives the loop.

    Attributes:
        name: the prefix of this phase's metrics.
        steps: how many updates to make.
        batch_size: examples in an update, over all devices and micro-batches.
        draw: (generator, batch_size, *tables) → this host's rows of a pytree of [B, ...].
            Several threads call it at once. None where there is `collect`.
        loss: (params, batch, key) → (loss, metrics). All devices get the same key.
        optimizer: sees the trained parameters alone.
        trains: whether the parameter of this name is trained.
        after_update: applied to all parameters after each update, to tie some to others.
        tables: params → further arguments of `draw`, such as a frozen net's features. It is
            called at the start and on resuming, so it may use only untrained parameters.
        collect: (seed, steps) → the batches of that many steps, where they depend on the
            parameters that are being trained.
        example: params → any number of rows of a batch, for their shapes. Needed where there
            is no `draw`, or where `tables` takes long.
        accumulate: micro-batches in an update; their gradients are averaged.
        eval_every: steps between validations; 0 validates only at the end.
        criterion: validation metrics → a number. The parameters with the lowest are deployed;
            None deploys the newest.
        competes: the best parameters of the phase before stay deployed, unless these are better.
        is_done: validation metrics → whether to end this phase, or not to begin it.
        validate: params → metrics, if not the run's usual ones.
        shard_state: between steps, each device holds only its shard of the `TrainState`.
        schedule: the learning rate, for a user's optimiser that replaces this one.
        prefetch: False calls `draw` in order, and only from the thread that trains.
    """

    name: str
    steps: int
    batch_size: int
    draw: Callable[..., Any] | None
    loss: Callable[[Params, Any, jax.Array], tuple[jax.Array, dict[str, Any]]]
    optimizer: optax.GradientTransformation
    trains: Callable[[str], bool] = lambda name: True
    after_update: Callable[[Params], Params] = lambda params: params
    tables: Callable[[Params], tuple[Any, ...]] = lambda params: ()
    collect: Callable[[np.random.SeedSequence, int], Batches] | None = None
    example: Callable[[Params], Any] | None = None
    accumulate: int = 1
    eval_every: int = 0
    criterion: Callable[[dict[str, Any]], float] | None = lambda metrics: metrics["loss"]
    competes: bool = False
    is_done: Callable[[dict[str, Any]], bool] = lambda metrics: False
    validate: Callable[[Params], dict[str, Any]] | None = None
    shard_state: bool = False
    schedule: optax.Schedule | None = None
    prefetch: bool = True

    def __post_init__(self) -> None:
        devices = jax.device_count()
        if self.batch_size % (multiple := devices * self.accumulate):
            below = self.batch_size // multiple * multiple
            sizes = " or ".join(str(x) for x in (below, below + multiple) if x)
            fitting = (
                n for n in range(devices, 0, -1) if not self.batch_size % (n * self.accumulate)
            )
            fewer = f", or lower the device count to {n}" if (n := next(fitting, 0)) else ""
            raise InputError(
                f"{self.name}.batch_size, {self.batch_size}, must be a multiple of the device "
                f"count, {devices}, times {self.name}.accumulate, {self.accumulate}. "
                f"Set it to {sizes}{fewer}."
            )

    def trained(self, params: Params) -> Params:
        """The parameters that this phase updates."""
        return {name: array for name, array in params.items() if self.trains(name)}


class TrainState(NamedTuple):
    """Everything that a step changes."""

    step: jax.Array
    """Updates made in this phase."""
    params: Params
    opt_state: Any


def _new_state(phase: Phase, params: Params) -> TrainState:
    opt_state = phase.optimizer.init(phase.trained(params))
    return TrainState(jnp.zeros((), jnp.int32), jax.tree.map(jnp.copy, params), opt_state)


def _shardings(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, tree)


def state_shapes(phase: Phase, params: Params, devices: Mesh | None = None) -> TrainState:
    """The shapes and shardings of the phase's state, by default on this run's devices."""
    shapes = jax.eval_shape(functools.partial(_new_state, phase), params)
    return mesh.laid_out(shapes, split=phase.shard_state, devices=devices)


def initial_state(phase: Phase, params: Params) -> TrainState:
    """The state at the start of `phase`, in buffers of its own that a step may overwrite."""
    shardings = _shardings(state_shapes(phase, params))
    return jax.jit(functools.partial(_new_state, phase), out_shardings=shardings)(params)


def make_step(phase: Phase, like: TrainState) -> Any:
    """Jits (state, batch, the phase's key) → (state, metrics), for states laid out as `like`.

    It donates its state. The key is an argument so that all seeds share one compiled program.
    """
    shardings = _shardings(like)

    def on_each_device(shared: tuple[Params, jax.Array], batch: Any) -> tuple[Params, Metrics]:
        gradients, metrics = _accumulate(phase, *shared, batch)
        # The mean of the devices' gradients is right whether a loss is local or global.
        return jax.lax.pmean(gradients, mesh.AXIS), _combine(jax.lax.all_gather(metrics, mesh.AXIS))

    gradient = mesh.per_device(on_each_device, PartitionSpec(), shardings.step.mesh)

    def step(state: TrainState, batch: Any, key: jax.Array) -> tuple[TrainState, Metrics]:
        with jax.named_scope("gradient"):
            key = jax.random.fold_in(key, state.step)
            gradients, metrics = gradient((state.params, key), batch)
        gradients = jax.lax.with_sharding_constraint(gradients, phase.trained(shardings.params))
        trained = phase.trained(state.params)
        with jax.named_scope("optimizer"):
            updates, opt_state = phase.optimizer.update(gradients, state.opt_state, trained)
        changed = optax.apply_updates(trained, updates) | metrics.pop(STATISTICS, {})
        params = phase.after_update(state.params | changed)
        metrics["gradient_norm"] = optax.tree.norm(gradients)
        return TrainState(state.step + 1, params, opt_state), metrics

    options = _CPU_OPTIONS if target_platform() == "cpu" else None
    outputs = (shardings, shardings.step)
    return jax.jit(step, donate_argnums=0, out_shardings=outputs, compiler_options=options)


class TracedStep(NamedTuple):
    """What `make_step` gives, its trace, and the shapes (state, batch, key) of its arguments."""

    run: Any
    traced: jax.stages.Traced
    arguments: tuple[TrainState, Any, Any]

    @property
    def tokens(self) -> int:
        """B × T of a batch's first array: its tokens, images or frames."""
        return math.prod(jax.tree.leaves(self.arguments[1])[0].shape[:2])


def traced_step(phase: Phase, params: Params, devices: Mesh | None = None) -> TracedStep:
    """The phase's step, by default for this run's devices. It allocates only a few rows."""
    if phase.example:
        example = phase.example(params)
    else:
        assert phase.draw
        example = phase.draw(np.random.default_rng(0), jax.device_count(), *phase.tables(params))
    state = state_shapes(phase, params, devices)
    key = mesh.laid_out(jax.eval_shape(lambda: jax.random.key(0)), split=False, devices=devices)
    run, batch = make_step(phase, state), mesh.batch_shapes(example, phase.batch_size, devices)
    return TracedStep(run, run.trace(state, batch, key), (state, batch, key))


def _accumulate(phase: Phase, params: Params, key: jax.Array, batch: Any) -> tuple[Params, Metrics]:
    def gradient(batch: Any, key: jax.Array) -> tuple[Params, Metrics]:
        (loss, metrics), gradients = jax.value_and_grad(
            lambda trained: phase.loss(params | trained, batch, key), has_aux=True
        )(phase.trained(params))
        return gradients, {"loss": loss, **metrics}

    count = phase.accumulate
    if count == 1:
        return gradient(batch, key)

    def add(total: Params, micro: tuple[Any, jax.Array]) -> tuple[Params, Metrics]:
        gradients, metrics = gradient(*micro)
        return jax.tree.map(lambda t, g: t + g / count, total, gradients), metrics

    # Round-robin, so that a micro-batch holds the same examples on any number of devices.
    micro_batches = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
    zeros = jax.tree.map(jnp.zeros_like, phase.trained(params))
    gradients, metrics = jax.lax.scan(add, zeros, (micro_batches, jax.random.split(key, count)))
    return gradients, _combine(metrics)


def _combine(stacked: dict[str, Any]) -> dict[str, Any]:
    return {
        name: x.max() if name.startswith("max_") else jax.tree.map(lambda x: x.mean(0), x)
        for name, x in stacked.items()
    }
