"""Loss against tokens read and against serial compute, for three updaters and both methods.

Each BPTT run reads as many tokens as SMT and DMT together, at SMT's learning rate. Its "early"
loss is that of its first validation after it has spent their serial compute.
"""

import costs
from smt_trials import config_of, fields, logged, natural, natural_sets, stored_config
from study import Row, Study, finished, launch, over_seeds

from srwm_smt import load_config

_METHODS = {"smt": "-", "bptt": "--"}
_EVERY_STEP = (
    fields("model", encoder="one_pass", short_convolution=True, context=32, memory_tokens=1)
    | fields("smt dmt bptt", optimizer="muon", schedule="linear", warmup_share=0.03)
    | fields("smt bptt", learning_rate=1e-2, weight_decay=0.1, batch_size=16)
    | fields("smt", steps=800, splits=64, future=1, eval_every=200)
    | fields("smt", dynamics_weight=3.0, uniformity_weight=0.1, step_weight=1.0)
    | fields("dmt", learning_rate=2e-3, batch_size=16, label_every=1, truncate=4, sweeps=1)
    | fields("dmt bptt", rollout=64)
)
_COLUMNS = {
    "SMT then DMT": ("smt", "test/loss"),
    "Teacher": ("smt", "test/teacher_loss"),
    "Memory variance": ("smt", "test/memory_variance"),
    "BPTT": ("bptt", "test/loss"),
    "SMT then DMT, validation": ("smt", "valid/loss"),
    "BPTT early, validation": ("bptt", "early_loss"),
}


def add_curve(trial: Row, serial_budget: int) -> None:
    """Adds to a trial its validation losses, each with the training cost up to it."""
    config, log = stored_config(trial), logged(trial)
    trial["curve"] = [(costs.until(config, line["step"]), line["valid/loss"]) for line in log]
    later = (loss for cost, loss in trial["curve"] if cost.serial_flops >= serial_budget)
    trial["early_loss"] = next(later, trial["valid/loss"])


def compare(study: Study, data: str) -> None:
    updaters = ["mlp"] if study.size == "smoke" else ["transformer", "mlp", "gru"]
    base = natural(study, data) | study.choose(smoke={}, cpu=_EVERY_STEP, paper={})
    config = load_config(f"{config_of(data)}:{study.size}", base)
    budget = costs.until(config, config.smt.steps + config.dmt.steps)
    steps = max(budget.tokens // costs.of_step(config, "bptt").tokens, 1)
    base = base | {"bptt.steps": steps, "bptt.eval_every": steps // 8}
    over = {"model.updater": updaters, "method": list(_METHODS)}
    found = study.sweep(data, config_of(data), base, over=over)
    for trial in finished(found):
        add_curve(trial, budget.serial_flops)

    def seeds(updater: str, method: str) -> list[Row]:
        return finished(found, method=method, **{"model.updater": updater})

    rows = [
        {"Updater": updater}
        | {title: over_seeds(seeds(updater, x), name) for title, (x, name) in _COLUMNS.items()}
        for updater in updaters
    ]
    study.table(data, rows)
    with study.plot(data, ("tokens", "serial_flops")) as panels:
        for name, panel in panels.items():
            for trial in finished(found):
                updater, method = trial["model.updater"], trial["method"]
                spent, losses = zip(*trial["curve"], strict=True)
                label = f"{updater}, {method}" if trial["seed"] == study.seeds[0] else ""
                look = f"C{updaters.index(updater)}.{_METHODS[method]}"
                panel.semilogx([getattr(cost, name) for cost in spent], losses, look, label=label)
            panel.set(xlabel=name.replace("_", " "), ylabel="the RNN's validation loss (nats)")


def run(study: Study) -> None:
    for data in natural_sets(study):
        compare(study, data)


if __name__ == "__main__":
    launch(run)
