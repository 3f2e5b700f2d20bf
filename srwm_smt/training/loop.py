"""The one training loop: phases in order, with logs, validation and checkpoints."""

import collections
import contextlib
import dataclasses
import itertools
import math
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.errors import DivergenceError, InputError
from srwm_smt.run_folder import RunFolder
from srwm_smt.training import checkpoints, costs, hosts, mesh, signals, speed
from srwm_smt.training.batches import Batches, InOrder, Prefetched
from srwm_smt.training.checkpoints import Checkpoint, Progress
from srwm_smt.training.metrics import MetricLog
from srwm_smt.training.parameters import Params
from srwm_smt.training.progress_bar import ProgressBar, work
from srwm_smt.training.step import (
    Metrics,
    Phase,
    TracedStep,
    TrainState,
    initial_state,
    state_shapes,
    traced_step,
)

OnMetrics = Callable[[dict[str, float], int], object]

_UNREAD_STEPS = 2
"""Metrics are read this many steps late, so that the devices always have a step to run."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """A whole run.

    Attributes:
        phases: run in order; each starts a new optimiser on the last one's parameters.
        validate: params → metrics, from which the latest phase selects the deployed parameters.
        seed: with the phase and the step, it fixes each batch and each random key.
        log_every: steps between lines of training metrics.
        checkpoint_seconds: the longest time between checkpoints.
        time_budget_seconds: save and stop once this launch has run so long; 0 means never.
        check_lock: raises if the folder is no longer this run's to write.
        profile_steps: the steps, counted over all phases, of which a trace is written.
        step_of: gives a phase's step, which the caller may have compiled already.
        seconds_before: the time that this launch has already spent compiling.
        on_metrics: gets the scalars of each line of metrics, and its step.
    """

    phases: Sequence[Phase]
    validate: Callable[[Params], dict[str, Any]]
    seed: int
    log_every: int
    checkpoint_seconds: float
    time_budget_seconds: float = 0.0
    check_lock: Callable[[], None] = lambda: None
    profile_steps: range = range(0)
    step_of: Callable[[Phase, Params], TracedStep] = traced_step
    seconds_before: float = 0.0
    on_metrics: OnMetrics | None = None


def train(plan: Plan, params: Params, folder: RunFolder) -> None:
    """Trains from `params`, or from the folder's newest checkpoint, and ends on a checkpoint.

    After SIGTERM, SIGHUP or Ctrl-C on any host, it saves and then ends as the signal would have.
    """
    with contextlib.ExitStack() as stack:
        loop = _Loop(plan, params, folder, stack)
        loop.run(params)
    if number := int(hosts.gather(loop.signal_received()).max()):
        print(f"Saved step {loop.progress.step}. Run again to resume.", file=sys.stderr)
        signals.act_on(number)


class _Loop:
    """Resumes, and opens the log and the checkpoint writer, which `stack` closes."""

    def __init__(
        self, plan: Plan, params: Params, folder: RunFolder, stack: contextlib.ExitStack
    ) -> None:
        self.plan, by_name = plan, {phase.name: phase for phase in plan.phases}
        saved = checkpoints.resume(folder, lambda at: state_shapes(by_name[at.phase], params))
        self.state: TrainState | None
        self.progress, self.state, best = saved or (Progress(), None, None)
        self.best = None if self.progress.deployed_badness is None else best
        step = self.saved_step = self.progress.step
        if saved and hosts.is_lead():
            print(f"Resuming from step {step}", flush=True)
        self.signal_received = stack.enter_context(signals.deferred())
        with hosts.together():
            self.log = stack.enter_context(MetricLog(folder, step)) if hosts.is_lead() else None
        self.writer = stack.enter_context(checkpoints.Writer(folder))
        self.last_saved = time.monotonic()
        self.launched = self.last_saved - plan.seconds_before
        self.earlier_seconds, self.stopped = self.progress.seconds, False
        self.folder, self.profiler, self.poll = folder, contextlib.ExitStack(), hosts.Poll()
        self.traced_steps = range(max(plan.profile_steps.start, step + 1), plan.profile_steps.stop)

    @property
    def ends(self) -> dict[str, int]:
        return self.progress.ends({phase.name: phase.steps for phase in self.plan.phases})

    @property
    def saved_before(self) -> tuple[int, int]:
        """The first and the final validation, so that a failure in either loses one step."""
        first = next(phase for phase in self.plan.phases if phase.steps)
        return min(first.eval_every or first.steps, first.steps), max(self.ends.values())

    def after(self, phase: Phase) -> list[Phase]:
        """The later phases that have steps."""
        return [
            x for x in self.plan.phases if self.ends[x.name] > self.ends[phase.name] and x.steps
        ]

    def run(self, params: Params) -> None:
        with self.profiler:
            for phase in self.plan.phases:
                if self.stopped or self.progress.step >= (end := self.ends[phase.name]):
                    continue
                if self.state is None or self.progress.phase != phase.name:
                    self.state = initial_state(phase, self.state.params if self.state else params)
                    self.progress.phase = phase.name
                    if not phase.competes:
                        self.progress.deployed_badness, self.best = None, None
                step_once = self.plan.step_of(phase, params)
                later = sum(x.steps * work(self.plan.step_of(x, params)) for x in self.after(phase))
                start, steps_after = end - phase.steps, later / work(step_once)
                self.state = self.run_phase(phase, step_once, self.state, start, steps_after)

    def run_phase(
        self, phase: Phase, step_once: TracedStep, state: TrainState, start: int, steps_after: float
    ) -> TrainState:
        # Seeded by name, so that a phase draws the same data whatever ran before it.
        stream = zlib.crc32(phase.name.encode())
        key = jax.random.fold_in(jax.random.key(self.plan.seed), stream)
        key = mesh.on_all_devices(key)
        steps = range(self.progress.step - start + 1, phase.steps + 1)
        flops = costs.model_flops(step_once.traced.jaxpr)
        # Steps that the devices may still be running. Only logged ones have their batches' metrics.
        unread = collections.deque[tuple[int, Metrics, dict[str, float] | None]]()

        def read(keep: int) -> None:
            while len(unread) > keep:
                step, metrics, of_data = unread.popleft()
                values = _checked(step, phase, metrics)
                if of_data is not None:
                    self.write(step, _prefixed(phase.name, values | of_data) | meter.read(step))
                    bar.show(values["loss"])
                bar.update()

        with (
            contextlib.closing(self.batches(phase, state.params, stream, steps)) as batches,
            ProgressBar(phase, steps.start - 1, steps_after) as bar,
        ):
            meter = speed.Speedometer(step_once.tokens, flops, self.progress.step)
            for step in steps:
                overall, last = start + step, step == phase.steps
                if overall in self.traced_steps[:1] and hosts.is_lead():
                    read(keep=0)
                    self.profiler.enter_context(speed.profiled(self.folder.profile))
                with jax.profiler.StepTraceAnnotation(phase.name, step_num=overall):
                    try:
                        with meter.waiting_for_data():
                            batch = batches.next(state.params)
                    except InputError:  # Bad data must not cost the steps before it.
                        if self.saved_step < self.progress.step and jax.process_count() == 1:
                            read(keep=0)
                            self.save(state)
                        raise
                    state, metrics = step_once.run(state, batch, key)
                    self.progress.step = overall
                    is_logged = last or step == 1 or step % self.plan.log_every == 0
                    unread.append((overall, metrics, batches.metrics() if is_logged else None))
                    read(keep=_UNREAD_STEPS)
                if last or (phase.eval_every and step % phase.eval_every == 0):
                    read(keep=0)
                    last |= self.end_early(phase, step, self.validate(phase, state.params))
                # Clocks and signals differ between hosts, and all must save the same step.
                self.stopped, is_due = self.poll.any(self.wants_to_stop_and_to_save())
                if last or self.stopped or is_due or overall + 1 in self.saved_before:
                    read(keep=0)
                    self.save(state)
                if overall in self.traced_steps[-1:]:
                    read(keep=0)
                    self.profiler.close()
                if last or self.stopped:
                    break
        return state

    def batches(self, phase: Phase, params: Params, stream: int, steps: range) -> Batches:
        def seed(step: int) -> np.random.SeedSequence:
            return np.random.SeedSequence([self.plan.seed, stream, step])

        if phase.collect:
            return phase.collect(seed(steps.start), len(steps))
        tables = phase.tables(mesh.whole(params))

        def draw(step: int) -> Any:
            assert phase.draw
            rng = np.random.default_rng(seed(step))
            return mesh.shard_batch(phase.draw(rng, phase.batch_size, *tables))

        return (Prefetched if phase.prefetch else InOrder)(draw, steps)

    @jax.profiler.annotate_function
    def validate(self, phase: Phase, params: Params) -> dict[str, Any]:
        if self.progress.step in self.saved_before:
            self.writer.wait()
        metrics = (phase.validate or self.plan.validate)(mesh.whole(params))
        self.progress.validations[phase.name] = {
            name: x for name, x in metrics.items() if isinstance(x, float) and math.isfinite(x)
        }
        self.write(self.progress.step, _prefixed("valid", metrics))
        lowest = self.progress.deployed_badness
        criterion = phase.criterion(metrics) if phase.criterion else math.inf
        if criterion < (math.inf if lowest is None else lowest):
            self.progress.deployed_badness = criterion
            self.progress.deployed_step = self.progress.step
            self.best = jax.tree.map(jnp.copy, params)  # The next step overwrites `params`.
        return metrics

    def end_early(self, phase: Phase, step: int, metrics: dict[str, Any]) -> bool:
        """Ends `phase` after `step` if it is done, and with it the next ones that are."""
        is_done = step < phase.steps and phase.is_done(metrics)
        if is_done or step == phase.steps:
            skipped = itertools.takewhile(lambda x: x.is_done(metrics), self.after(phase))
            self.progress.ended_early |= {x.name: 0 for x in skipped}
        if is_done:
            self.progress.ended_early[phase.name] = step
        return is_done

    def write(self, step: int, values: dict[str, Any]) -> None:
        if self.log:
            self.log.write(step, self.progress.phase, values)
        if self.log and self.plan.on_metrics:
            self.plan.on_metrics({k: x for k, x in values.items() if not isinstance(x, list)}, step)

    def wants_to_stop_and_to_save(self) -> tuple[bool, bool]:
        now = time.monotonic()
        stop = self.signal_received() or 0 < self.plan.time_budget_seconds <= now - self.launched
        return bool(stop), now - self.last_saved >= self.plan.checkpoint_seconds

    @jax.profiler.annotate_function
    def save(self, state: TrainState) -> None:
        self.last_saved, self.saved_step = time.monotonic(), self.progress.step
        self.progress.seconds = self.earlier_seconds + self.last_saved - self.launched
        if self.best is None:
            self.progress.deployed_step = self.progress.step
        with hosts.together():
            self.plan.check_lock()
            if self.log:
                self.log.sync()
        self.writer.save(Checkpoint(self.progress, state, self.best or state.params))


def _checked(step: int, phase: Phase, metrics: Metrics) -> dict[str, float]:
    values = {name: float(value) for name, value in jax.device_get(metrics).items()}
    if not (math.isfinite(values["loss"]) and math.isfinite(values["gradient_norm"])):
        listed = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        raise DivergenceError(
            f"Training diverged at step {step}, in {phase.name}: {listed}. "
            "No checkpoint was written from this state."
        )
    return values


def _prefixed(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
