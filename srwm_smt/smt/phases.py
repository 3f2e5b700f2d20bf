"""The phases that a config can list: SMT, DMT, BPTT, and those that a user registers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from srwm_smt.data.sequences import Window
from srwm_smt.registry import Registry
from srwm_smt.smt import objectives, rollouts
from srwm_smt.tasks import trivial

MEMORY_CORE = "memory"
"""SMT's own core: an updater and a readout, sized by `config.model`."""


@dataclasses.dataclass(frozen=True)
class Phase:
    """One stage of training. Its config section sets the steps, the batch size and the optimiser.

    Args:
        loss: (model, batch, key) → (a scalar, a dictionary of scalar metrics). `model.rnn` is as
            `Run.model`, and `model.teacher` as `Run.teacher`. It gets one device's shard of the
            batch, and the devices' results are averaged.
        trains: the modules that it updates, by path: "rnn", "teacher", "rnn/head" and so on.
        batches: (NumPy generator, batch size) → a pytree of [B, ...]. By default a batch is
            `Sequences` of `task.length` steps from the task.
        select: the validation metric whose lowest value picks the deployed weights, among those
            of the last phases that name the same. None deploys the newest.
        ties_readout: the RNN's readout is not trained, but kept a copy of the teacher's decoder.
        error: validation metrics → how far the phase is from its own goal, where 1 is chance. The
            section's `enough` is compared with it. None takes the RNN's error.
    """

    loss: Callable[[Any, Any, Any], tuple[Any, dict[str, Any]]]
    trains: tuple[str, ...] = ("rnn",)
    batches: Callable[[Any, int], Any] | Window | None = None
    select: str | None = "loss"
    ties_readout: bool = False
    error: Callable[[dict[str, float]], float] | None = None


def _lead_in(config: ConfigDict, start_share: float) -> int:
    """The inputs of a window up to x_0. A one-pass teacher need not read a padded context."""
    return 1 if config.model.encoder != "windowed" and start_share == 1 else config.model.context


def _smt(
    config: ConfigDict,
    future: int,
    splits: int,
    far_splits: int,
    start_share: float,
    target_share: float,
    scored: int,
    with_updater: bool = True,
) -> Phase:
    context, splits = _lead_in(config, start_share), splits or config.task.length + 1
    has_updater = with_updater and config.core.name == MEMORY_CORE
    loss = functools.partial(
        objectives.smt_loss,
        context=context,
        future=future,
        splits=splits,
        far_splits=far_splits,
        scored=scored,
        dynamics_weight=config.smt.dynamics_weight if has_updater else None,
        uniformity_weight=config.smt.uniformity_weight,
        step_weight=config.smt.step_weight,
        detach=config.smt.detach,
        noise=config.smt.memory_noise,
    )
    window = objectives.smt_window(context, future, splits)._replace(target_share=target_share)

    def error(metrics: dict[str, float]) -> float:
        """The RNN may be at chance until DMT, so it has no say."""
        teacher = trivial.share_left(metrics, "teacher_decoder_")
        return max(teacher, metrics["one_step_drift"]) if has_updater else teacher

    trains, select = (("teacher", "rnn"), "loss") if has_updater else (("teacher",), "teacher_loss")
    return Phase(loss, trains, window, select, ties_readout=True, error=error)


def _dmt(config: ConfigDict) -> Phase:
    dmt = config.dmt
    context, label_every = _lead_in(config, dmt.start_share), dmt.label_every
    if config.core.name != MEMORY_CORE:  # Whose state no teacher's memory can stand for.
        context, label_every = 0, 1
    loss = functools.partial(
        objectives.dmt_loss,
        context=context,
        label_every=label_every,
        dynamics_weight=dmt.dynamics_weight,
        **_rollout(dmt),
    )
    return Phase(loss, batches=Window(context, dmt.rollout - 1, memories=dmt.rollout))


def _bptt(config: ConfigDict) -> Phase:
    steps = config.bptt.rollout
    loss = functools.partial(objectives.bptt_loss, **_rollout(config.bptt))
    return Phase(loss, batches=Window(0, steps, memories=steps + 1))


def _rollout(section: ConfigDict) -> dict[str, Any]:
    parallel = rollouts.Parallel(section.sweeps, section.block, section.sweep_method)
    rollout = parallel if section.sweeps else rollouts.Sequential()
    return {"rollout": rollout, "truncate": section.truncate or None, "scored": section.scored}


PHASES = Registry[Phase]("phase", {"pretrain": _smt, "smt": _smt, "dmt": _dmt, "bptt": _bptt})


def register_phase(name: str, factory: Callable[..., Phase]) -> None:
    """Lets configs list `name` in `phases`, and give it a section of that name.

    Args:
        name: of the phase, of its section and of its metrics.
        factory: returns a `Phase`. It gets the fields of its section that its signature names,
            and `config` if it names that.
    """
    PHASES.register(name, factory)
