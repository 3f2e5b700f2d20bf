"""Frames per second of the paper's ProcGen agent: for the learner alone, and with its actors.

    python tools/rl_speed.py --cores=feedforward,srwm --rounds=2

A learner's step is the replay, the backward pass and RMSProp, on real unrolls. The cores alternate
within each round.
"""

import contextlib
import time

import jax
import numpy as np
from absl import app, flags
from step_timing import median_seconds

from srwm_smt import bench, load_config
from srwm_smt.rl.experiment import RLExperiment
from srwm_smt.training.step import initial_state, make_step

_CONFIG = flags.DEFINE_string("config", "rl/procgen_easy:paper", "The config to time.")
_CORES = flags.DEFINE_list("cores", "feedforward,srwm", "The cores to time.")
_STEPS = flags.DEFINE_integer("steps", 6, "Timed steps; best a multiple of 3.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 2, "Rounds of timing.", lower_bound=1)
_WARM_STEPS = 3


def frames_per_second(core: str) -> tuple[float, float]:
    """For the learner alone, and for the learner with its actors."""
    experiment = RLExperiment(load_config(_CONFIG.value, {"core.name": core}))
    (phase,) = experiment.phases()
    state, key = initial_state(phase, experiment.initial_params), jax.random.key(0)
    step = make_step(phase, state)

    def learn(batch: object) -> object:
        nonlocal state
        state, _ = step(state, batch, key)
        return jax.block_until_ready(state)

    # The actors are equally far ahead at the start and at the end of the timing.
    with contextlib.closing(phase.collect(np.random.SeedSequence(0), phase.steps)) as batches:
        times = []
        for _ in range(_WARM_STEPS + _STEPS.value):
            learn(batch := batches.next(state.params))
            times.append(time.perf_counter())
    frames = batch.actions.size
    together = frames * _STEPS.value / (times[-1] - times[_WARM_STEPS - 1])
    return frames / median_seconds(lambda: learn(batch), 3), together


def main(_: list[str]) -> None:
    bench.keep_freed_memory()
    for core in _CORES.value * _ROUNDS.value:
        alone, together = frames_per_second(core)
        print(f"{core}: learner {alone:.0f}, with actors {together:.0f} frames/s", flush=True)


if __name__ == "__main__":
    app.run(main)
