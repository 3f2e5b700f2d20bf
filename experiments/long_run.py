"""Trains a config for ten times its steps, and prints its memory use and compilation counts.

    python experiments/long_run.py --config=smt/needle:smoke --workdir=runs/long

Linux only. The exit status is 1 if anything compiles in a phase after its first validation and
its first checkpoint.
"""

import json
import os
from pathlib import Path

import jax
import numpy as np
from absl import app, flags

import srwm_smt

_CONFIG = flags.DEFINE_string("config", None, "As for `srwm-smt train`.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "A new run folder.", required=True)
_FACTOR = 10


def _resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main(_: list[str]) -> int:
    srwm_smt.bench.keep_freed_memory()
    config = srwm_smt.load_config(_CONFIG.value, {"log_every": 1, "checkpoint_seconds": 1})
    budgets = {name: x.steps for name, x in config.items() if hasattr(x, "steps")}
    for name, steps in budgets.items():
        config[name].update(eval_every=steps, steps=_FACTOR * steps)

    compiled: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event) if "backend_compile" in event else None
    )
    readings: list[tuple[float, int]] = []

    def measure(metrics: dict[str, float], step: int) -> None:
        if any(name.startswith("valid/") for name in metrics):
            readings.append((_resident_megabytes(), len(compiled)))

    srwm_smt.train(config, _WORKDIR.value, on_metrics=measure)
    log = Path(_WORKDIR.value, "metrics.jsonl").read_text("utf-8").splitlines()
    phases, late = np.array([json.loads(x)["phase"] for x in log if '"valid/' in x]), 0
    for phase in dict.fromkeys(phases):
        memory, counts = np.array(readings)[phases == phase].T
        late += counts[-1] - counts[1]
        print(f"{phase}, after each tenth of {config[phase].steps} steps")
        print("  resident MB:", *(f"{x:.0f}" for x in memory))
        print("  compilations so far:", *counts.astype(int))
    return int(late > 0)


if __name__ == "__main__":
    app.run(main)
