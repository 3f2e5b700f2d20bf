"""How long each teacher takes to label every position of sequences of 256, in float32.

python experiments/teacher_speed.py
"""

from pathlib import Path

import jax
from absl import app
from step_timing import median_seconds

from srwm_smt import load_config
from srwm_smt.cli.allocator import keep_freed_memory
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.smt.labels import every_teacher_memory

_SMALL = {"model.width": 64, "model.memory_tokens": 4, "model.heads": 2, "model.encoder_layers": 2}
# The overrides, and the sequences in a batch.
_SIZES = {"small": (_SMALL, 8), "paper": ({}, 1)}


def seconds(overrides: dict[str, int], count: int, encoder: str) -> float:
    common = {"task.length": 256, "dtype": "float32", "model.encoder": encoder}
    experiment = SMTExperiment(load_config("smt/needle:paper", overrides | common), Path())
    label = jax.jit(lambda params, x: every_teacher_memory(experiment.model(params).teacher, x))
    batch = experiment.task.source.held_out("valid", count)
    return median_seconds(lambda: label(experiment.initial_params, batch), 3) / count


def main(_: list[str]) -> None:
    keep_freed_memory()
    for name, size in _SIZES.items():
        slow, fast = (1e3 * seconds(*size, encoder) for encoder in ("windowed", "one_pass"))
        print(f"{name}: windowed {slow:.1f} ms, one pass {fast:.1f} ms, ratio {slow / fast:.1f}")


if __name__ == "__main__":
    app.run(main)
