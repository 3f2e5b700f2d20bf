"""RNNs trained by the one-pass teacher against those trained by the windowed teacher."""

from smt_trials import SMOKE, config_of, natural
from study import Study, finished, launch, over_seeds

_ENCODERS = ("windowed", "one_pass")
_METRICS = ("test/loss", "test/accuracy", "test/teacher_loss", "test/drift", "train_seconds")
# Shorter than the config's own budget, at which both teachers' RNNs are near the ceiling.
_STACK = {"smt.steps": 1200, "smt.eval_every": 0, "dmt.steps": 200, "dmt.eval_every": 0}


def run(study: Study) -> None:
    tasks = {"tinystories": natural(study, "tinystories")}
    if study.size != "smoke":
        tasks["stack"] = study.choose(smoke=SMOKE, cpu=_STACK, paper={})
    encoders, rows = _ENCODERS[study.size == "smoke" :], []
    with study.plot("losses", tasks) as panels:
        for task, overrides in tasks.items():
            found = study.sweep(task, config_of(task), overrides, over={"model.encoder": encoders})
            for encoder in encoders:
                trials = finished(found, **{"model.encoder": encoder})
                metrics = {name: over_seeds(trials, name) for name in _METRICS}
                rows.append({"Task": task, "Teacher": encoder} | metrics)
                panels[task].plot([encoder] * len(trials), [x["test/loss"] for x in trials], "o")
            panels[task].set(ylabel="test loss, by seed (nats)", xmargin=0.5)
    study.table("one_pass", rows)


if __name__ == "__main__":
    launch(run)
