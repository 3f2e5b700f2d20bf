"""Drift along a rollout before and after DMT, and one-step against rollout drift across runs."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from smt_trials import config_of, natural, natural_sets
from study import Row, Study, finished, launch, over_seeds

import srwm_smt
from srwm_smt import smt

_METRICS = ("test/loss", "test/drift", "test/one_step_drift", "test/expansion")
_USUAL = {"smt.dynamics_weight": 0.1, "smt.uniformity_weight": 0.001}


@jax.jit
def summed_errors(rnn: Any, teacher: smt.Teacher, batch: smt.Sequences) -> jax.Array:
    """[T]: the mean squared error of the RNN's memory, summed over the batch."""
    memories, _ = rnn.core.memories(rnn.embed(batch.inputs))
    errors = (memories - teacher.encode(batch.inputs, batch.input_mask)) ** 2
    return errors.mean((2, 3)).sum(0, where=batch.input_mask)


def drift_by_step(run: srwm_smt.Run) -> np.ndarray:
    """1 − R² of the RNN's memories against the teacher's, at each step of the test sequences."""
    test = smt.task_sequences(run.config, "test", run.config.eval.test_sequences)
    models, size = (run.model, run.teacher), run.config.eval.batch_size
    starts, counts = range(0, len(test.inputs), size), test.input_mask.sum(0)
    batches = (smt.Sequences(*(x[i : i + size] for x in test)) for i in starts)
    errors = sum(summed_errors(*models, batch) for batch in batches)
    return errors[counts > 0] / counts[counts > 0] / run.results["test/memory_variance"]


def measure(study: Study, data: str, along: Axes, across: Axes) -> list[Row]:
    # One validation, so that a run deploys SMT's last weights and not an earlier step's.
    base, config = natural(study, data) | {"smt.eval_every": 0}, config_of(data)
    over = {"smt.dynamics_weight": [0.01, 0.1, 1.0], "smt.uniformity_weight": [0.001, 0.1]}
    if study.size == "smoke":
        over = {name: [value] for name, value in _USUAL.items()}
    found = study.sweep(f"{data}/smt", config, base | {"dmt.steps": 0}, over=over)
    stages = {"before DMT": finished(found, **_USUAL), "after DMT": []}
    for trial in stages["before DMT"]:
        start = base | {"init_from": trial["folder"]}
        stages["after DMT"] += finished(
            study.sweep(f"{data}/dmt", config, start, seeds=[trial["seed"]])
        )

    for colour, (stage, trials) in enumerate(stages.items()):
        for trial in trials:
            curve = drift_by_step(srwm_smt.load(trial["folder"]))
            label = stage if trial is trials[0] else ""
            along.plot(range(1, len(curve) + 1), curve, color=f"C{colour}", label=label)
    along.set(xlabel="inputs read", ylabel="drift (1 − R²)")
    x, y = ([trial[f"test/{k}"] for trial in finished(found)] for k in ("one_step_drift", "drift"))
    across.loglog(x, y, "o")
    across.set(xlabel="one-step drift", ylabel="rollout drift")

    rows: list[Row] = [
        {"Data": data, "Stage": stage} | {name: over_seeds(trials, name) for name in _METRICS}
        for stage, trials in stages.items()
    ]
    if len(x) > 2:
        rows[0] |= {"Correlation": float(np.corrcoef(x, y)[0, 1]), "Over runs": len(x)}
    return rows


def run(study: Study) -> None:
    rows = []
    for data in natural_sets(study):
        with study.plot(data, ["Along a rollout", "Across runs, before DMT"]) as panels:
            rows += measure(study, data, *panels.values())
    study.table("drift", rows)


if __name__ == "__main__":
    launch(run)
