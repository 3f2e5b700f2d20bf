"""The stack at lengths beyond those of training: the RNN against its teacher.

The teacher either sees the whole sequence, or keeps the window that it was trained with.
"""

import numpy as np
from smt_trials import SMOKE, config_of
from study import Row, Study, finished, launch, over_seeds

import srwm_smt

_READERS = ("RNN", "Teacher, whole", "Teacher, window")


def losses(trial: Row, length: int, trained: int, sequences: int) -> Row:
    results = {}
    for context in {length, trained}:
        changes = {"task.length": length, "model.context": context, "eval.batch_size": 16}
        changes |= {"eval.valid_sequences": 1, "eval.test_sequences": sequences}
        results[context] = srwm_smt.load(trial["folder"], overrides=changes).evaluate()
    teachers = (results[x]["test/teacher_loss"] for x in (length, trained))
    return dict(zip(_READERS, (results[trained]["test/loss"], *teachers), strict=True))


def run(study: Study) -> None:
    trained, sequences = study.choose(smoke=(8, 16), cpu=(16, 256), paper=(64, 1024))
    base = (SMOKE if study.size == "smoke" else {}) | {"task.length": trained}
    trials = finished(study.sweep("stack", config_of("stack"), base))
    lengths = [trained * times for times in ((2,) if study.size == "smoke" else (1, 2, 8))]
    found = {x: [losses(trial, x, trained, sequences) for trial in trials] for x in lengths}

    rows = [{"Length": x} | {k: over_seeds(found[x], k) for k in _READERS} for x in lengths]
    study.table("stack_length", rows)
    with study.plot("stack_length", [f"Trained at {trained}"]) as panels:
        (panel,) = panels.values()
        for reader in _READERS:
            means = [np.mean([seed[reader] for seed in found[x]]) for x in lengths]
            panel.semilogx(lengths, means, ".-", base=2, label=reader)
        panel.set(xlabel="length", ylabel="test loss (nats)")


if __name__ == "__main__":
    launch(run)
