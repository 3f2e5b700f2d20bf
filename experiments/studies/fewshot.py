"""The SRWM paper's two supervised tables: few-shot accuracy, and labels that come late.

Below the paper's size, the cores of a data set share one vision net, from the first seed.
"""

from study import Row, Study, finished, launch, over_seeds

# Each column's config, and each core's where the paper gave it settings of its own.
_TABLE = {
    "Omniglot 1-shot": ("omniglot", 1, {"srwm": "", "deltanet": ""}),
    "Mini 1-shot": (
        "miniimagenet",
        1,
        {"srwm": "_1shot", "deltanet": "_1shot_deltanet", "lstm": "_lstm"},
    ),
    "Mini 5-shot": ("miniimagenet", 5, {"srwm": "", "deltanet": "_deltanet", "lstm": "_lstm"}),
    "FC100 5-shot": ("fc100", 5, {"srwm": "", "deltanet": "_deltanet"}),
    "Delayed": ("delayed", 15, {"srwm": "", "deltanet": ""}),
}
_SEGMENTS = ("omniglot_first", "miniimagenet_second", "miniimagenet_first", "omniglot_second")
# Shorter than the configs' own budgets, so that twelve cores fit in the hour.
_CPU_BUDGET = {"pretrain.steps": 1200, "train.steps": 1500, "train.eval_every": 500}
_CPU_BUDGET |= {"eval.valid_episodes": 4000, "eval.test_episodes": 16_000}


def train(study: Study, column: str, core: str, changes: Row | None = None) -> list[Row]:
    """The finished seeds of one entry, with further `changes` to its config."""
    data, shots, suffixes = _TABLE[column]
    overrides = dict(_CPU_BUDGET) if study.size == "cpu" and data != "delayed" else {}
    if study.size != "paper":
        alone = overrides | {"curriculum.steps": 0, "train.steps": 0}
        nets = study.sweep(f"{data}/vision", f"fewshot/{data}", alone, seeds=study.seeds[:1])
        overrides["vision.init_from"] = nets.cells[0]["folder"]
    overrides |= {"core.name": core, "episode.shots": shots}
    config = f"fewshot/{data}{suffixes[core]}"
    over = {field: [value] for field, value in (changes or {}).items()}
    return finished(study.sweep(f"{data}/{core}_{shots}", config, overrides, over=over))


def run(study: Study) -> None:
    columns = ["Mini 1-shot", "Delayed"] if study.size == "smoke" else list(_TABLE)
    cores = study.choose(smoke=["srwm"], cpu=None, paper=None)
    found = {c: {core: train(study, c, core) for core in cores or _TABLE[c][2]} for c in columns}
    delayed = found.pop("Delayed")

    rows = []
    for column, entries in found.items():
        row = {core: over_seeds(trials, "test/accuracy") for core, trials in entries.items()}
        nearest = over_seeds(entries["srwm"], "test/nearest_mean_accuracy")
        rows.append({"Accuracy": column, "nearest mean": nearest} | row)
    study.table("fewshot", rows)

    names = [f"{segment}/accuracy" for segment in _SEGMENTS]
    names += [f"miniimagenet_second/occurrence_{n}" for n in (1, 10)]
    rows = [
        {"Core": core} | {name: over_seeds(trials, f"test/{name}") for name in names}
        for core, trials in delayed.items()
    ]
    study.table("delayed", rows)

    with study.plot("delayed", _SEGMENTS) as panels:
        occurrences = (1, 2, 3, 5, 10)
        for segment, panel in panels.items():
            for core, trials in delayed.items():
                for trial in trials:
                    curve = [trial[f"test/{segment}/occurrence_{n}"] for n in occurrences]
                    panel.plot(occurrences, curve, ".-", label=f"{core}, seed {trial['seed']}")
            panel.set(xlabel="occurrence of the class", ylabel="accuracy", ylim=(0, 1))


if __name__ == "__main__":
    launch(run)
