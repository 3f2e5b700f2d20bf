"""Retrieval against the teacher's future window, with joint and with detached training."""

from smt_trials import SMOKE, config_of
from study import Study, finished, launch, over_seeds, picked

# A loss at every time step, as in the paper. Two prefixes a step also predict past their targets.
_CPU = {"model.encoder": "one_pass", "model.head_size": 32, "eval.test_sequences": 1024}
_CPU |= {"smt.splits": 0, "smt.far_splits": 2, "smt.batch_size": 32, "smt.steps": 1200}
_CPU |= {"dmt.steps": 200, "smt.eval_every": 0, "dmt.eval_every": 0}


def run(study: Study) -> None:
    futures = study.choose(smoke=[1], cpu=[1, 32], paper=[1, 2, 4, 8, 16, 32, 64])
    base = study.choose(smoke=SMOKE, cpu=_CPU, paper={"task.length": 64})
    modes = study.choose(smoke=["detached"], cpu=["joint", "detached"], paper=["joint", "detached"])
    over = {"smt.future": futures, "mode": {x: {"smt.detach": x == "detached"} for x in modes}}
    found = study.sweep("needle", config_of("needle"), base, over=over)

    rows = [{"Future": future} for future in futures]
    for row in rows:
        for mode in modes:
            trials = finished(found, mode=mode, **{"smt.future": row["Future"]})
            row[f"Accuracy, {mode}"] = over_seeds(trials, "test/accuracy")
            row[f"Its teacher, {mode}"] = over_seeds(trials, "test/teacher_accuracy")
    study.table("future_window", rows)
    with study.plot("future_window", ["Retrieval"]) as panels:
        for mode in modes:
            x, y = (
                [r[k] for r in picked(found, mode=mode)] for k in ("smt.future", "test/accuracy")
            )
            panels["Retrieval"].semilogx(x, y, ".-", base=2, label=mode)
        panels["Retrieval"].set(xlabel="future window", ylabel="test accuracy", ylim=(0, 1.05))


if __name__ == "__main__":
    launch(run)
