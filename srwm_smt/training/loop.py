"""The one training loop: phases in order, with logs, validation and checkpoints."""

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
from tqdm.auto import tqdm

from srwm_smt.errors import DivergenceError
from srwm_smt.run_folder import RunFolder
from srwm_smt.training import mesh
from srwm_smt.training.batches import Batches, Prefetched
from srwm_smt.training.checkpoints import Checkpoints, Progress
from srwm_smt.training.metrics import MetricLog
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import Metrics, Phase, TrainState, initial_state, make_step


@dataclasses.dataclass(frozen=True)
class Plan:
    """A whole run.

    Attributes:
        phases: run in order; each starts a new optimiser on the last one's parameters.
        validate: params → figures. By these the latest phase chooses what is deployed.
        seed: with the phase and the step, it fixes each batch and each random key.
        log_every: steps between lines of training metrics.
        checkpoint_seconds: the longest time between checkpoints.
        time_budget_seconds: save and stop once this launch has run so long; 0 means never.
    """

    phases: Sequence[Phase]
    validate: Callable[[Params], dict[str, Any]]
    seed: int
    log_every: int
    checkpoint_seconds: float
    time_budget_seconds: float = 0.0


def train(plan: Plan, params: Params, folder: RunFolder) -> None:
    """Trains from `params`, or from the folder's newest checkpoint, and ends on a checkpoint."""
    with Checkpoints(folder.checkpoints, writable=True) as checkpoints:
        progress = checkpoints.progress()
        if progress.step:
            print(f"Resuming from step {progress.step}", flush=True)
        with MetricLog(folder, progress.step) as log:
            _Loop(plan, progress, checkpoints, log).run(params)


class _Loop:
    def __init__(
        self, plan: Plan, progress: Progress, checkpoints: Checkpoints, log: MetricLog
    ) -> None:
        self.plan, self.progress, self.checkpoints, self.log = plan, progress, checkpoints, log
        self.best = checkpoints.deployed() if progress.deployed_badness is not None else None
        self.launched = self.saved = time.monotonic()
        self.earlier_seconds = progress.seconds

    def run(self, params: Params) -> None:
        phases = self.plan.phases
        for phase, end in zip(phases, itertools.accumulate(p.steps for p in phases), strict=True):
            start = end - phase.steps
            if not phase.steps or self.progress.step > end:
                continue
            state = initial_state(phase, params)
            if self.progress.step > start:
                state = self.checkpoints.state(like=state)
            else:
                self.progress.phase, self.progress.deployed_badness, self.best = (
                    phase.name,
                    None,
                    None,
                )
            if self.progress.step < end:
                state = self.run_phase(phase, state, start)
                if self.out_of_time():
                    return
            params = state.params

    def run_phase(self, phase: Phase, state: TrainState, start: int) -> TrainState:
        # Seeded by name, so that a phase draws the same data whatever ran before it.
        stream = zlib.crc32(phase.name.encode())
        step_once, key = (
            make_step(phase),
            jax.random.fold_in(jax.random.key(self.plan.seed), stream),
        )
        done = self.progress.step - start
        steps = range(done + 1, phase.steps + 1)
        interval = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30.0
        with (
            contextlib.closing(self.batches(phase, state.params, stream, steps)) as batches,
            tqdm(
                desc=phase.name, total=phase.steps, initial=done, unit="step", mininterval=interval
            ) as bar,
        ):
            for step in steps:
                state, metrics = step_once(state, batches.next(state.params), key)
                self.progress.step = start + step
                values = self.checked(phase, metrics)
                last = step == phase.steps
                if last or step == 1 or step % self.plan.log_every == 0:
                    self.write(phase.name, values | batches.figures())
                    bar.set_postfix(loss=f"{values['loss']:.4f}", refresh=False)
                bar.update()
                if last or (phase.eval_every and step % phase.eval_every == 0):
                    self.validate(phase, state.params)
                stop = self.out_of_time()
                if last or stop or time.monotonic() - self.saved >= self.plan.checkpoint_seconds:
                    self.save(state)
                if stop:
                    break
        return state

    def batches(self, phase: Phase, params: Params, stream: int, steps: range) -> Batches:
        def seed(step: int) -> np.random.SeedSequence:
            return np.random.SeedSequence([self.plan.seed, stream, step])

        if phase.collect:
            return phase.collect(seed(steps.start), len(steps))
        tables = phase.tables(params)

        def draw(step: int) -> Any:
            assert phase.draw
            rng = np.random.default_rng(seed(step))
            return mesh.shard_batch(phase.draw(rng, phase.batch_size, *tables))

        return Prefetched(draw, steps)

    def checked(self, phase: Phase, metrics: Metrics) -> dict[str, float]:
        values = {name: float(value) for name, value in jax.device_get(metrics).items()}
        if not (math.isfinite(values["loss"]) and math.isfinite(values["gradient_norm"])):
            figures = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
            raise DivergenceError(
                f"Training diverged at step {self.progress.step}, in {phase.name}: {figures}. "
                "No checkpoint was written from this state."
            )
        return values

    def validate(self, phase: Phase, params: Params) -> None:
        figures = self.plan.validate(params)
        self.write("valid", figures)
        lowest = self.progress.deployed_badness
        badness = phase.badness(figures) if phase.badness else math.inf
        if badness < (math.inf if lowest is None else lowest):
            self.progress.deployed_badness = badness
            self.progress.deployed_step = self.progress.step
            self.best = jax.tree.map(jnp.copy, params)  # The next step overwrites `params`.

    def write(self, prefix: str, values: dict[str, Any]) -> None:
        named = {f"{prefix}/{name}": value for name, value in values.items()}
        self.log.write(self.progress.step, self.progress.phase, named)

    def save(self, state: TrainState) -> None:
        self.saved = time.monotonic()
        self.progress.seconds = self.earlier_seconds + self.saved - self.launched
        if self.best is None:
            self.progress.deployed_step = self.progress.step
        self.checkpoints.save(self.progress, state, self.best or state.params)

    def out_of_time(self) -> bool:
        return 0 < self.plan.time_budget_seconds <= time.monotonic() - self.launched
