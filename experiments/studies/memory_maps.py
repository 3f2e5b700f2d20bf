"""Two-dimensional memories: the teacher's, their transitions, and the updater's vector field.

A cluster joins memories that are within a fiftieth of the map's extent of one another.
"""

import jax
import numpy as np
from matplotlib.collections import LineCollection
from scipy.cluster.hierarchy import fclusterdata
from smt_trials import SMOKE, config_of
from study import Row, Study, finished, launch

import srwm_smt
from srwm_smt import smt

_TASKS = {
    "needle": {"task.length": 8, "task.symbols": 3},
    "copy": {"task.length": 6, "task.symbols": 2},
}
_CPU = {"model.width": 32, "model.heads": 2, "model.head_size": 16, "model.decoder_layers": 1}
_CPU |= {"smt.steps": 2500, "smt.learning_rate": 3e-3, "smt.weight_decay": 0.01, "dmt.steps": 200}
_MAP = "Memories, by inputs read"


def draw(study: Study, task: str, trial: Row) -> Row:
    run = srwm_smt.load(trial["folder"])
    batch = smt.task_sequences(run.config, "test", 256)
    memories = jax.jit(smt.Teacher.encode)(run.teacher, batch.inputs, batch.input_mask)
    paths = np.asarray(memories)[:, :, 0]
    points = paths.reshape(-1, 2)
    grid = np.stack(np.meshgrid(*np.linspace(points.min(0), points.max(0), 16).T), -1).reshape(
        -1, 2
    )
    update = jax.jit(lambda rnn, x: rnn(x[:, None], grid[:, None])[1][:, 0])

    fields = {f"Update on input {x}": x for x in np.unique(batch.inputs)}
    with study.plot(f"{task}_seed{trial['seed']}", [_MAP, *fields]) as panels:
        panels[_MAP].add_collection(LineCollection(paths, color="grey", linewidth=0.2, zorder=0))
        times = np.tile(np.arange(1, paths.shape[1] + 1), len(paths))
        panels[_MAP].figure.colorbar(panels[_MAP].scatter(*points.T, c=times, s=12))
        for title, token in fields.items():
            moves = update(run.model, np.full(len(grid), token)) - grid
            panels[title].quiver(*grid.T, *moves.T, angles="xy", color="grey")
            panels[title].plot(*points.T, ".", markersize=3)

    clusters = fclusterdata(points, np.ptp(points, axis=0).max() / 50, "distance").max()
    prefixes = len({tuple(x[: t + 1]) for x in batch.inputs for t in range(len(x))})
    row = {"Task": task, "Seed": trial["seed"], "Prefixes": prefixes, "Clusters": int(clusters)}
    return row | {name: trial[name] for name in ("test/accuracy", "test/teacher_accuracy")}


def run(study: Study) -> None:
    rows = []
    for task in ["copy"] if study.size == "smoke" else _TASKS:
        base = study.choose(smoke=SMOKE, cpu=_CPU, paper={}) | _TASKS[task]
        found = study.sweep(task, config_of(task), base | {"model.bottleneck": 2})
        rows += [draw(study, task, trial) for trial in finished(found)]
    study.table("memory_maps", rows)


if __name__ == "__main__":
    launch(run)
