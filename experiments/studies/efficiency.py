"""Loss against tokens read and against serial compute, for three updaters and both methods.

Each BPTT run reads as many tokens as SMT and DMT together, at SMT's rate.
"""

import costs
from smt_cells import natural, natural_sets, stored_config, validations
from study import Study, finished, launch, over_seeds

from srwm_smt import load_config

_METHODS = {"smt": "-", "bptt": "--"}


def compare(study: Study, data: str) -> None:
    updaters = ["mlp"] if study.size == "smoke" else ["transformer", "mlp", "gru"]
    base = natural(study, data)
    config = load_config(f"smt/{data}:{study.size}", base)
    tokens = costs.until(config, config.smt.steps + config.dmt.steps).tokens
    steps = max(tokens // costs.of_step(config, "bptt").tokens, 1)
    base = base | {"bptt.steps": steps, "bptt.eval_every": steps // 8}
    over = {"model.updater": updaters, "method": list(_METHODS)}
    found = study.sweep(data, f"smt/{data}", base, over=over)

    rows = []
    with study.figure(data, costs.Cost._fields) as panels:
        for colour, updater in enumerate(updaters):
            for method, style in _METHODS.items():
                cells = finished(found, method=method, **{"model.updater": updater})
                row = {"Updater": updater, "Method": method}
                rows.append(row | {"Test loss": over_seeds(cells, "test/loss")})
                for cell in cells:
                    log, label = validations(cell), f"{updater}, {method}"
                    spent = [costs.until(stored_config(cell), line["step"]) for line in log]
                    rows[-1] |= {name: float(x) for name, x in spent[-1]._asdict().items()}
                    losses = [line["valid/loss"] for line in log]
                    for panel, x in zip(panels.values(), zip(*spent, strict=True), strict=True):
                        look = {"color": f"C{colour}", "label": label if cell is cells[0] else ""}
                        panel.semilogx(x, losses, style, marker=".", **look)
                if cells and method == "smt":
                    rows[-1]["Teacher"] = over_seeds(cells, "test/teacher_loss")
                    rows[-1]["Memory variance"] = over_seeds(cells, "test/memory_variance")
        for name, panel in panels.items():
            panel.set(xlabel=name.replace("_", " "), ylabel="the RNN's validation loss (nats)")
    study.table(data, rows)


def run(study: Study) -> None:
    for data in natural_sets(study):
        compare(study, data)


if __name__ == "__main__":
    launch(run)
