"""Fast weights trained on a teacher's memories, against truncated and full BPTT, by length.

Every model trains on the lengths in order, starting from its weights at the previous length.
All seeds share the first seed's teacher.
"""

from pathlib import Path

from ml_collections import ConfigDict
from smt_trials import SMOKE
from study import Row, Study, finished, launch, over_seeds

from srwm_smt import load_config

# The stack's config is `get_config` in this file.
_CONFIGS = {"needle": "smt/needle_srwm", "deep_stack": __file__}
_METHODS: dict[str, Row] = {
    "taught": {},
    "truncated": {"method": "bptt", "bptt.truncate": 8},
    "full": {"method": "bptt"},
}
_PHASES = ("smt", "dmt", "bptt")
_EVALUATION = {"eval.valid_sequences": 128, "eval.test_sequences": 512}
_EVALUATION |= {f"{phase}.eval_every": 0 for phase in ("pretrain", *_PHASES)}
# Steps of pretrain, SMT and the student at the first length. A stack has many more targets.
_FIRST_STEPS = {"needle": (2000, 600, 1500), "deep_stack": (1500, 400, 400)}
_PAPER = {"model.encoder": "one_pass", "pretrain.steps": 15_000, "pretrain.batch_size": 32}
_LATER = {f"{phase}.learning_rate": 1e-3 for phase in _PHASES}
_LATER |= {f"{phase}.batch_size": 16 for phase in _PHASES}


def get_config(variant: str) -> ConfigDict:
    """smt/needle_srwm with the stack as its task."""
    config = load_config(f"smt/needle_srwm:{variant}").unlock()
    del config.task.label_noise
    config.task.update(name="stack", symbols=4, depth=10)
    return config


def budget(study: Study, task: str, is_first: bool) -> Row:
    """BPTT gets twice the student's steps, which take about as long."""
    pretrain, teacher, student = _FIRST_STEPS[task] if is_first else (0, 200, 100)
    cpu = {"pretrain.steps": pretrain, "smt.steps": teacher, "dmt.steps": student}
    cpu |= {"bptt.steps": 2 * student} | _EVALUATION | ({} if is_first else _LATER)
    smoke = SMOKE | {"pretrain.steps": 0, "core.layers": 1}
    return study.choose(smoke=smoke, cpu=cpu, paper=_PAPER)


def teachers(study: Study, task: str, lengths: list[int]) -> dict[int, Row]:
    """The finished trial of each length's teacher."""
    trials: dict[int, Row] = {}
    source: Path | str = ""
    for length in lengths:
        alone = budget(study, task, not source) | {"task.length": length}
        alone |= {"dmt.steps": 0, "teacher_from": source, "smt.retrain": True}
        name = f"{task}/{length}/teacher"
        found = study.sweep(name, _CONFIGS[task], alone, seeds=study.seeds[:1])
        trials[length], source = found.cells[0], found.cells[0]["folder"]
    return trials


def students(
    study: Study, task: str, taught_by: dict[int, Row], core: str, method: str
) -> list[Row]:
    """The finished trials of one core and method, at every length and seed."""
    trials = []
    for seed in study.seeds:
        source: Path | str = ""
        for length, teacher in taught_by.items():
            changes = budget(study, task, not source) | _METHODS[method] | {"init_from": source}
            changes |= {"task.length": length, "core.name": core}
            changes |= {"teacher_from": teacher["folder"] if method == "taught" else ""}
            name = f"{task}/{length}/{core}_{method}"
            if not (ended := finished(study.sweep(name, _CONFIGS[task], changes, seeds=[seed]))):
                break
            trials.append(ended[0] | {"length": length})
            source = ended[0]["folder"]
    return trials


def run(study: Study) -> None:
    is_smoke, rows = study.size == "smoke", []
    tasks, lengths = (["deep_stack"], [8, 16]) if is_smoke else (_FIRST_STEPS, [64, 128, 256])
    for task in tasks:
        taught_by = teachers(study, task, lengths)
        with study.plot(task, ["srwm"] if is_smoke else ["srwm", "deltanet"]) as panels:
            for core, panel in panels.items():
                for method in ["taught"] if is_smoke else _METHODS:
                    trials, row = students(study, task, taught_by, core, method), {}
                    for length in lengths:
                        seeds = [trial for trial in trials if trial["length"] == length]
                        row[f"T = {length}"] = over_seeds(seeds, "test/accuracy")
                    rows.append({"Task": task, "Core": core, "Training": method} | row)
                    points = ([trial[x] for trial in trials] for x in ("length", "test/accuracy"))
                    panel.plot(*points, "o", alpha=0.6, label=method)
                panel.set(xlabel="length", ylabel="test accuracy, by seed", xticks=lengths)
        metrics = {f"T = {x}": trial["test/teacher_accuracy"] for x, trial in taught_by.items()}
        rows.append({"Task": task, "Core": "teacher"} | metrics)
    study.table("taught", rows)


if __name__ == "__main__":
    launch(run)
