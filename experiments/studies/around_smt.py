"""What should surround SMT? Noise on its memories in place of DMT, and BPTT after DMT.

The control for the last phase is BPTT alone, for the FLOPs of all three.
"""

import costs
from smt_trials import SMOKE, config_of
from study import Row, Study, finished, launch, over_seeds

from srwm_smt import load_config

_CONFIG = config_of("stack")
# Shorter than the config's own budget, at which the RNN is near the ceiling.
_CPU = {"smt.steps": 1200, "smt.batch_size": 32, "dmt.steps": 200, "bptt.batch_size": 32}
_CPU |= {"model.head_size": 16, "eval.test_sequences": 1024}
_CPU |= {f"{phase}.eval_every": 0 for phase in ("smt", "dmt", "bptt")}


def continued(study: Study, name: str, overrides: Row, trials: list[Row]) -> list[Row]:
    """The finished runs that start from each of `trials`."""
    starts = [(overrides | {"init_from": trial["folder"]}, [trial["seed"]]) for trial in trials]
    return [x for start, s in starts for x in finished(study.sweep(name, _CONFIG, start, seeds=s))]


def run(study: Study) -> None:
    base = study.choose(smoke=SMOKE, cpu=_CPU, paper={"smt.eval_every": 0})
    noises = [0.0] if study.size == "smoke" else [0.0, 0.1, 0.3]
    found = study.sweep("smt", _CONFIG, base | {"dmt.steps": 0}, over={"smt.memory_noise": noises})
    stages = {}
    for noise in noises:
        stages["SMT", noise] = finished(found, **{"smt.memory_noise": noise})
        stages["SMT, DMT", noise] = continued(study, f"dmt_{noise}", base, stages["SMT", noise])

    config = load_config(f"{_CONFIG}:{study.size}", base)
    last = {"method": "bptt", "bptt.steps": config.dmt.steps}
    last["bptt.learning_rate"] = config.dmt.learning_rate
    stages["SMT, DMT, BPTT", 0.0] = continued(study, "last", base | last, stages["SMT, DMT", 0.0])
    budget = costs.until(config, config.smt.steps + config.dmt.steps).flops
    steps = budget // costs.of_step(config, "bptt").flops + config.dmt.steps
    alone = base | {"method": "bptt", "bptt.steps": steps}
    stages["BPTT", 0.0] = finished(study.sweep("bptt", _CONFIG, alone))

    names = ("test/loss", "test/accuracy", "test/teacher_loss", "test/drift")
    rows = [
        {"Training": training, "Noise": noise}
        | {name: over_seeds(trials, name) for name in names if all(name in x for x in trials)}
        for (training, noise), trials in stages.items()
    ]
    study.table("around_smt", rows)
    with study.plot("around_smt", ["The RNN on a stack"]) as panels:
        (panel,) = panels.values()
        for training in dict.fromkeys(training for training, _ in stages):
            points = [
                (noise, trial["test/loss"])
                for noise in noises
                for trial in stages.get((training, noise), [])
            ]
            panel.semilogy(*zip(*points, strict=True), "o", alpha=0.6, label=training)
        panel.set(xlabel="noise on memories", ylabel="test loss, by seed (nats)")


if __name__ == "__main__":
    launch(run)
