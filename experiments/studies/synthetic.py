"""The five generated tasks over two axes each: SMT then DMT, its teacher, and BPTT.

Both methods train the same RNN on as many sequences. BPTT's learning rate is tuned at each
grid's first point, and SMT's is the config's.
"""

import numpy as np
from smt_cells import SMOKE
from study import Row, Study, finished, launch, over_seeds, picked

# Each axis has its values at `cpu` size, and at the paper's.
_LENGTHS = (4, 8, 16, 32, 64)
_GRIDS = {
    "needle": {"task.length": ((8, 32), _LENGTHS), "task.label_noise": ((0, 0.5), (0, 0.5, 0.9))},
    "copy": {"task.length": ((8, 16), _LENGTHS), "model.memory_tokens": ((1, 4), (1, 4, 16))},
    "stack": {"task.length": ((8, 16), _LENGTHS), "task.depth": ((2, 10), (2, 4, 10, 32))},
    "keys_values": {"task.pairs": ((2, 4), (2, 4, 8)), "task.string_length": ((1, 2), (1, 2, 3))},
    "modular": {
        "task.examples": ((4, 8), (4, 16, 32)),
        "task.difficulty": ((0.25, 0.5), (0.25, 0.5, 1)),
    },
}
_CPU = {"model.width": 32, "model.heads": 4, "model.head_size": 16, "model.decoder_layers": 1}
_CPU |= {"smt.steps": 1500, "dmt.steps": 200, "eval.test_sequences": 1024}
_CPU |= {"smt.eval_every": 0, "dmt.eval_every": 100, "bptt.eval_every": 400}
_COLUMNS = {
    "BPTT": ("bptt", "test/loss"),
    "SMT then DMT": ("smt", "test/loss"),
    "Teacher": ("smt", "test/teacher_loss"),
}


def grid(study: Study, task: str) -> None:
    axes = {
        name: study.choose(smoke=cpu[:1], cpu=cpu, paper=paper)
        for name, (cpu, paper) in _GRIDS[task].items()
    }
    config, base = f"smt/{task}", study.choose(smoke=SMOKE, cpu=_CPU, paper={})
    rates = study.choose(smoke=[1e-3], cpu=[1e-3, 3e-3], paper=[1e-4, 3e-4, 1e-3])
    bptt = base | {"method": "bptt"}
    first = {name: values[:1] for name, values in axes.items()}
    tried = study.sweep(
        f"{task}/bptt", config, bptt, over=first, tune={"bptt.learning_rate": rates}
    )
    best = {"bptt.learning_rate": [row["bptt.learning_rate"] for row in picked(tried)] or rates[:1]}
    found = {
        "bptt": study.sweep(f"{task}/bptt", config, bptt, over=axes, tune=best),
        "smt": study.sweep(f"{task}/smt", config, base, over=axes),
    }

    (down, rows), (across, columns) = axes.items()
    places = [{down: y, across: x} for y in rows for x in columns]

    def line(place: Row) -> Row:
        return place | {
            title: over_seeds(finished(found[method], **place), name)
            for title, (method, name) in _COLUMNS.items()
        }

    rate = {"BPTT's rate": best["bptt.learning_rate"][0]}
    study.table(task, [line(place) | rate for place in places])
    losses = {
        title: [(picked(found[method], **place) or [{}])[0].get(name, np.nan) for place in places]
        for title, (method, name) in _COLUMNS.items()
    }
    with study.plot(task, _COLUMNS) as panels:
        for title, panel in panels.items():
            values = np.reshape(losses[title], (len(rows), len(columns)))
            image = panel.imshow(values, vmin=0, vmax=np.nanmax(list(losses.values())))
            panel.set_xticks(range(len(columns)), columns)
            panel.set_yticks(range(len(rows)), rows)
            panel.set(xlabel=across, ylabel=down)
        panel.figure.colorbar(image, label="test loss (nats)")


def run(study: Study) -> None:
    for task in ["keys_values"] if study.size == "smoke" else _GRIDS:
        grid(study, task)


if __name__ == "__main__":
    launch(run)
