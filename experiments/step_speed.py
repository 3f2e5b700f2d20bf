"""Times a training step of each phase of the recipe, on retrieval at two lengths.

    python experiments/step_speed.py

Both lengths have one batch size here, though the recipe halves it at the longer.
"""

import tempfile
import time

import numpy as np
from absl import app, flags, logging

import srwm_smt

_LENGTHS = flags.DEFINE_list("lengths", "512,2048", "The ratio is the last's over the first's.")
_PHASES = ("pretrain", "smt", "dmt", "bptt")
_FIELDS = {"steps": 30, "batch_size": 8, "enough": 0}


def milliseconds(length: int) -> dict[str, float]:
    """Each phase's median, from the run's own log."""
    overrides = {f"{phase}.{name}": x for phase in _PHASES for name, x in _FIELDS.items()}
    overrides |= {"task.length": length, "log_every": 5}
    overrides |= {"eval.valid_sequences": 64, "eval.test_sequences": 64}
    ends: dict[str, list[float]] = {phase: [] for phase in _PHASES}

    def note(metrics: dict[str, float], step: int) -> None:
        for phase in (x for x in _PHASES if f"{x}/loss" in metrics):
            ends[phase].append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        srwm_smt.train("smt/needle_long", folder, overrides, on_metrics=note)
    return {phase: 1e3 / 5 * np.median(np.diff(x)) for phase, x in ends.items()}


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    srwm_smt.bench.keep_freed_memory()
    first, *others = (milliseconds(int(x)) for x in _LENGTHS.value)
    for phase in _PHASES:
        short, long = first[phase], others[-1][phase]
        print(f"{phase}: {short:.0f} and {long:.0f} ms, a ratio of {long / short:.1f}")


if __name__ == "__main__":
    app.run(main)
