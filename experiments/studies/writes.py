"""Which self-modifications matter? SRWMs that may write to only some of their blocks."""

import switching
from fewshot import train as train_fewshot
from study import Study, finished, launch, over_seeds

# None; y alone; one block added to that; one removed from all; all.
_WRITES = ("", "y", "yq", "yk", "yb", "ykb", "yqb", "yqk", "yqkb")
_SHORT = {"train.steps": 800, "train.batch_size": 32, "train.eval_every": 0}


def run(study: Study) -> None:
    is_smoke = study.size == "smoke"
    choices = ["y"] if is_smoke else _WRITES
    over = {"core.writes": choices}
    found = study.sweep("switching", "smt/needle_bptt", switching.training(study), over=over)
    cells = {"Switching": {x: finished(found, **{"core.writes": x}) for x in choices}}
    if not is_smoke:  # The few-shot study's smoke size covers this.
        budget = _SHORT if study.size == "cpu" else {}
        cells["Omniglot 1-shot"] = {
            x: train_fewshot(study, "Omniglot 1-shot", "srwm", budget | {"core.writes": x})
            for x in choices[1:]
        }
    rows = [
        {"Writes": x or "none"}
        | {task: over_seeds(by[x], "test/accuracy") for task, by in cells.items() if x in by}
        for x in choices
    ]
    study.table("writes", rows)
    with study.plot("writes", cells) as panels:
        for task, panel in panels.items():
            for x, seeds in cells[task].items():
                panel.plot([x or "none"] * len(seeds), [s["test/accuracy"] for s in seeds], "C0o")
            panel.set(xlabel="blocks written", ylabel="test accuracy, by seed")


if __name__ == "__main__":
    launch(run)
