"""Test loss and the memories' dispersion, over the weights λ_dyn and λ_unif."""

import statistics

import numpy as np
from smt_trials import config_of, logged, natural
from study import Row, Study, finished, launch, over_seeds

_DYNAMICS, _UNIFORMITY = "smt.dynamics_weight", "smt.uniformity_weight"
_METRICS = ("test/loss", "test/teacher_loss", "test/memory_variance", "L_unif")
_OFF = 1e-12  # At 0, L_unif would not be computed.


def final_uniformity(trial: Row) -> float:
    """L_unif over the last ten logged training batches."""
    return statistics.fmean(x["smt/uniformity_loss"] for x in logged(trial, "smt/loss")[-10:])


def grid(study: Study, data: str) -> None:
    dynamics = study.choose(smoke=[0.1], cpu=[0.01, 0.1, 10.0], paper=[0.01, 0.1, 1.0, 10.0])
    uniformity = study.choose(
        smoke=[0.001], cpu=[_OFF, 0.001, 0.1], paper=[_OFF, 0.001, 0.003, 0.1]
    )
    over = {_DYNAMICS: dynamics, _UNIFORMITY: uniformity}
    found = study.sweep(data, config_of(data), natural(study, data), over=over)
    for trial in finished(found):
        trial["L_unif"] = final_uniformity(trial)

    places = [{_DYNAMICS: y, _UNIFORMITY: x} for y in dynamics for x in uniformity]
    rows = [x | {name: over_seeds(finished(found, **x), name) for name in _METRICS} for x in places]
    study.table(data, rows)
    with study.plot(data, _METRICS) as panels:
        for name, panel in panels.items():
            means = [np.mean([c[name] for c in finished(found, **x)] or np.nan) for x in places]
            panel.figure.colorbar(panel.imshow(np.reshape(means, (len(dynamics), -1))))
            panel.set_xticks(range(len(uniformity)), uniformity)
            panel.set_yticks(range(len(dynamics)), dynamics)
            panel.set(xlabel="λ_unif", ylabel="λ_dyn")


def run(study: Study) -> None:
    for data in ["tinystories", "mnist"] if study.size == "paper" else ["tinystories"]:
        grid(study, data)


if __name__ == "__main__":
    launch(run)
