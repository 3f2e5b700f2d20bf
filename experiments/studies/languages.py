"""What self-reference buys: each core on formal languages, at lengths beyond its training.

Every core tries the same learning rates on the first seed of each language.
"""

import numpy as np
from study import Row, Study, Sweep, launch, picked

_LANGUAGES = ("parity", "aa", "abab", "anbn", "anbncn", "dyck1", "reset_dyck1", "shuffle2", "s3")
_CORES: dict[str, Row] = {
    "SRWM": {},
    "SRWM, later start": {"core.query_scale": 0.01, "core.gate_mean": -1.0},
    "SRWM, y alone": {"core.writes": "y"},
    "DeltaNet": {"core.name": "deltanet"},
    "Gated DeltaNet": {"core.name": "gated_deltanet"},
    "Gated, negative": {"core.name": "gated_deltanet", "core.negative_eigenvalues": True},
    "LSTM": {"core.name": "lstm"},
    "Transformer": {"core.name": "transformer"},
}
_RATE = "bptt.learning_rate"


def accuracies(study: Study, language: str, core: str) -> list[float]:
    """Each seed's on the longer words. A run that diverges scores 0."""

    def sweep(rates: list[float], seeds: list[int]) -> Sweep:
        changes = {"task.language": language} | _CORES[core]
        name = f"{language}/{core}"
        return study.sweep(name, "formal/parity", changes, tune={_RATE: rates}, seeds=seeds)

    rates = study.choose(smoke=[2e-2], cpu=[5e-3, 2e-2], paper=[1e-3, 3e-3, 1e-2, 3e-2])
    best = [row[_RATE] for row in picked(sweep(rates, study.seeds[:1]))] or rates[:1]
    return [cell.get("test/accuracy", 0.0) for cell in sweep(best, study.seeds).cells]


def run(study: Study) -> None:
    count = 1 if study.size == "smoke" else None
    languages, cores = _LANGUAGES[:count], list(_CORES)[:count]
    found = np.array([[accuracies(study, x, core) for core in cores] for x in languages])
    rows = [
        {"Language": x}
        | {core: f"{y.mean():.2f} ({y.max():.2f})" for core, y in zip(cores, row, strict=True)}
        for x, row in zip(languages, found, strict=True)
    ]
    study.table("languages", rows)
    with study.plot("languages", ["Whole words of 51 to 100 symbols"]) as panels:
        (panel,) = panels.values()
        panel.figure.set_size_inches(6.5, 4)
        image = panel.imshow(found.mean(-1).T, vmin=0, vmax=1, cmap="Blues", aspect="auto")
        panel.set_xticks(range(len(languages)), languages, rotation=40, ha="right")
        panel.set_yticks(range(len(cores)), cores)
        panel.figure.colorbar(image, label="test accuracy, mean of seeds")


if __name__ == "__main__":
    launch(run)
