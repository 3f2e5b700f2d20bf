"""Timing helpers for the `*_speed.py` scripts."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from srwm_smt.training import mesh
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import Phase, initial_state, make_step


def median_seconds(function: Callable[[], Any], calls: int) -> float:
    """The median time of `calls` calls, after one warm-up call."""
    seconds = []
    for _ in range(calls + 1):
        start = time.perf_counter()
        jax.block_until_ready(function())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def time_phase(phase: Phase, params: Params, steps: int) -> tuple[float, float]:
    """The seconds to load a batch, and to run a training step."""
    rng, tables = np.random.default_rng(0), phase.tables(params)
    state, key = initial_state(phase, params), jax.random.key(0)
    step = make_step(phase, state)

    def draw() -> Any:
        return mesh.shard_batch(phase.draw(rng, phase.batch_size, *tables))

    def advance() -> Any:
        nonlocal state
        state, _ = step(state, batch, key)
        return state

    batch = draw()
    return median_seconds(draw, steps), median_seconds(advance, steps)
