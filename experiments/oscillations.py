"""Trains smt/vectors on noisy oscillations, and compares it with repeating the last value.

python experiments/oscillations.py --workdir=runs/oscillations
"""

from pathlib import Path

import numpy as np
from absl import app, flags, logging

import srwm_smt

_WORKDIR = flags.DEFINE_string("workdir", None, "The output folder.", required=True)
_NOISE = 0.1


def oscillations(rng: np.random.Generator) -> np.ndarray:
    """[4000, 128, 2]: each feature is a sine with a random phase and a period of 8 to 32."""
    period, phase = rng.uniform(8, 32, (4000, 1, 2)), rng.random((4000, 1, 2))
    waves = np.sin(2 * np.pi * (np.arange(128)[:, None] / period + phase))
    return (waves + rng.normal(0, _NOISE, waves.shape)).astype(np.float32)


def main(_: list[str]) -> None:
    srwm_smt.bench.keep_freed_memory()
    logging.set_verbosity(logging.WARNING)
    path = Path(_WORKDIR.value) / "oscillations.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, oscillations(np.random.default_rng(0)))
    run = srwm_smt.train(srwm_smt.load_config("smt/vectors", {"task.path": path}), path.parent)
    for name in ("squared_error", "teacher_squared_error", "last_value_squared_error"):
        print(f"{name}: {run.results[f'test/{name}']:.4f}")
    print(f"The noise alone: {_NOISE**2:.4f}")


if __name__ == "__main__":
    app.run(main)
