"""Trains smt/sequences on the adding problem, and counts the targets inside its intervals.

python experiments/adding.py --workdir=runs/adding

Each step has a value and a marker, and the target is the sum of the two marked values (Hochreiter
and Schmidhuber, 1997).
"""

import numpy as np
from absl import app, flags, logging

import srwm_smt

_WORKDIR = flags.DEFINE_string("workdir", None, "The run folder.", required=True)
_LENGTH = flags.DEFINE_integer("length", 50, "Steps in a sequence.", lower_bound=2)
_SEED = flags.DEFINE_integer("seed", 0, "Of the data and of the run.")
_COUNTS = {"train": 30_000, "valid": 512, "test": 1024}


def adding(rng: np.random.Generator, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs [count, length, 2], with one marker in each half, and sums [count]."""
    values, markers = rng.random((count, length)), np.zeros((count, length))
    for half in ((0, length // 2), (length // 2, length)):
        markers[np.arange(count), rng.integers(*half, size=count)] = 1
    return np.stack([values, markers], -1), (values * markers).sum(1)


def main(_: list[str]) -> None:
    srwm_smt.bench.keep_freed_memory()
    logging.set_verbosity(logging.WARNING)
    rng = np.random.default_rng(_SEED.value)
    data = {split: adding(rng, count, _LENGTH.value) for split, count in _COUNTS.items()}
    run = srwm_smt.train("smt/sequences", _WORKDIR.value, {"seed": _SEED.value}, data=data)
    print(f"Squared error: {run.results['test/squared_error']:.4f}")
    inputs, sums = data["test"]
    for calibrate in (True, False):
        found = srwm_smt.load(_WORKDIR.value, overrides={"eval.calibrate": calibrate}).predict(
            inputs
        )
        inside = (found.low[:, 0] <= sums) & (sums <= found.high[:, 0])
        print(f"Inside the 90% interval, with eval.calibrate={calibrate}: {inside.mean():.3f}")


if __name__ == "__main__":
    app.run(main)
