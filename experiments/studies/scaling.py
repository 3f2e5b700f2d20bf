"""Text loss against the context, the memory's size and the model's, one at a time.

The contours are of the teacher's validation loss along the runs of the memory axis, so the
learning rate is constant.
"""

import costs
import numpy as np
from matplotlib.axes import Axes
from smt_trials import config_of, logged, natural, stored_config
from study import Row, Study, finished, launch, over_seeds

from srwm_smt import load_config

_CONFIG = config_of("tinystories")
_AXES = {
    "model.context": {"smoke": (4,), "cpu": (2, 4, 16), "paper": (4, 16, 64, 256)},
    "model.memory_tokens": {"smoke": (1, 2), "cpu": (1, 4, 16), "paper": (1, 4, 16, 64)},
    "model.width": {"smoke": (32,), "cpu": (16, 32, 64), "paper": (64, 128, 256, 512)},
}
_LOSSES = {"RNN": "test/loss", "Teacher": "test/teacher_loss"}


def contours(panel: Axes, runs_by_size: dict[int, list[Row]]) -> None:
    points = []
    for size, trials in runs_by_size.items():
        logs = [[x for x in logged(trial) if x["phase"] == "smt"] for trial in trials]
        for lines in zip(*logs, strict=True):
            flops = costs.teacher_flops(stored_config(trials[0]), lines[0]["step"])
            loss = np.mean([line["valid/teacher_loss"] for line in lines])
            points.append((np.log10(flops), np.log2(size), loss))
    x, y, loss = np.transpose(points)
    panel.clabel(panel.tricontour(x, y, loss, levels=8), fontsize="small")
    panel.plot(x, y, "k.", markersize=2)
    panel.set(xlabel="log₁₀ training FLOPs", ylabel="log₂ memory tokens")


def run(study: Study) -> None:
    base = natural(study, "tinystories") | {"smt.schedule": "constant"}
    config = load_config(f"{_CONFIG}:{study.size}", base)

    def label(axis: str, value: int) -> str:
        return "base" if value == config[axis] else f"{axis}-{value}"

    points = {label(a, x): {a: x} for a, values in _AXES.items() for x in values[study.size]}
    found = study.sweep("text", _CONFIG, base, over={"point": points})
    trials = {
        axis: {x: finished(found, point=label(axis, x)) for x in values[study.size]}
        for axis, values in _AXES.items()
    }
    rows = [
        {"Axis": axis, "Value": x} | {k: over_seeds(seeds, name) for k, name in _LOSSES.items()}
        for axis, runs in trials.items()
        for x, seeds in runs.items()
    ]
    study.table("scaling", rows)
    with study.plot("scaling", [*_AXES, "equal teacher loss"]) as panels:
        for axis, runs in trials.items():
            runs = {x: seeds for x, seeds in runs.items() if seeds}
            for title, name in _LOSSES.items():
                means = [np.mean([trial[name] for trial in seeds]) for seeds in runs.values()]
                panels[axis].semilogx(list(runs), means, ".-", base=2, label=title)
            panels[axis].set(xlabel=axis, ylabel="test loss (nats)")
        contours(panels["equal teacher loss"], trials["model.memory_tokens"])


if __name__ == "__main__":
    launch(run)
