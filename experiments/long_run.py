"""Trains a config for ten times its steps, and prints the host's memory and what compiled when.

    python experiments/long_run.py --config=smt/needle:smoke --workdir=runs/long

Linux only. The exit status is 1 if anything compiles in a phase after its first validation and
its first checkpoint.
"""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags

import srwm_smt
from srwm_smt.cli.allocator import keep_freed_memory
from srwm_smt.runs import methods
from srwm_smt.training.metrics import MetricLog

_CONFIG = flags.DEFINE_string("config", None, "As for `srwm-smt train`.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "A new run folder.", required=True)
_FACTOR = 10


def _resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main(_: list[str]) -> int:
    keep_freed_memory()
    config = srwm_smt.load_config(_CONFIG.value, {"log_every": 1, "checkpoint_seconds": 1})
    for name in methods.phase_names(methods.resolve(config)):
        config[name].update(eval_every=config[name].steps, steps=_FACTOR * config[name].steps)

    compiled: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event) if "backend_compile" in event else None
    )
    validations: dict[str, list[tuple[float, int]]] = {}
    write = MetricLog.write

    def write_and_measure(log: MetricLog, step: int, phase: str, values: dict[str, Any]) -> None:
        write(log, step, phase, values)
        if any(name.startswith("valid/") for name in values):
            validations.setdefault(phase, []).append((_resident_megabytes(), len(compiled)))

    MetricLog.write = write_and_measure
    srwm_smt.train(config, _WORKDIR.value)
    late = 0
    for phase, rows in validations.items():
        memory, counts = np.array(rows).T
        late += counts[-1] - counts[1]
        print(f"{phase}, after each tenth of {config[phase].steps} steps")
        print("  resident MB:", *(f"{x:.0f}" for x in memory))
        print("  compilations so far:", *counts.astype(int))
    return int(late > 0)


if __name__ == "__main__":
    app.run(main)
