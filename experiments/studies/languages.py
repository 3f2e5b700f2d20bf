"""What self-reference buys: each core on formal languages, at lengths beyond its training.

A core takes the first learning rate at which its first seed gets all validation words right, or
else the one with the lowest validation loss.
"""

from collections.abc import Sequence

import numpy as np
from study import Row, Study, launch

_LANGUAGES = ("parity", "aa", "abab", "anbn", "anbncn", "dyck1", "reset_dyck1", "shuffle2", "s3")
_CORES: dict[str, Row] = {
    "SRWM, ours": {"core.radius": 16.0, "core.unit_heads": 1},
    "SRWM": {},
    "SRWM, 2023 initialisation": {"core.query_scale": 0.01, "core.gate_mean": -1.0},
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

    def trials(rate: float, seeds: Sequence[int]) -> list[Row]:
        name, changes = f"{language}/{core}", {"task.language": language} | _CORES[core]
        return study.sweep(name, "formal/parity", changes, tune={_RATE: [rate]}, seeds=seeds).cells

    losses = {}
    for rate in study.choose(smoke=[2e-2], cpu=[2e-2, 5e-3], paper=[2e-2, 5e-3, 1e-3]):
        (first,) = trials(rate, study.seeds[:1])
        losses[rate] = first.get("valid/loss", np.inf)
        if first.get("valid/accuracy") == 1:
            break
    return [x.get("test/accuracy", 0.0) for x in trials(min(losses, key=losses.get), study.seeds)]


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
