"""The five generated tasks: SMT then DMT, its teacher, and the same RNN by BPTT at equal time.

A short run times BPTT's step, to give it about as long as SMT and DMT took. It tries further
settings wherever its first seed is not ahead on validation data.
"""

import functools
import itertools
import statistics

from smt_trials import SMOKE, config_of, fields, logged, stored_config
from study import Row, Study, finished, launch, mean_and_spread, over_seeds, picked

_LENGTHS = (4, 8, 16, 32, 64, 128, 256)
_PAPER_AXES = {
    "needle": {"task.length": _LENGTHS, "task.label_noise": (0, 0.5, 0.9)},
    "copy": {"task.length": _LENGTHS, "model.memory_tokens": (1, 4, 16)},
    "stack": {"task.length": _LENGTHS, "task.depth": (2, 4, 10, 32)},
    "keys_values": {"task.pairs": (2, 4, 8), "task.string_length": (1, 2, 3)},
    "modular": {"task.examples": (4, 16, 32), "task.difficulty": (0.25, 0.5, 1)},
}
_CPU_AXES = {
    "needle": {"task.length": [64]},
    "copy": {"task.length": [64], "task.reverse": [False, True]},
    "stack": {"task.length": [64]},
    "keys_values": {"task.pairs": [16], "task.string_length": [2], "task.symbols": [4]},
    "modular": {"task.examples": [33]},
}
_PHASES = "pretrain smt dmt bptt"
_SMALL = (
    fields("model", encoder="one_pass", short_convolution=True, width=32, heads=2, head_size=16)
    | fields("model", encoder_layers=1, decoder_layers=1, updater_layers=2)
    | fields(_PHASES, optimizer="muon", learning_rate=6e-3, weight_decay=0.1, batch_size=16)
    | fields(_PHASES, schedule="linear", warmup_share=0.03, eval_every=0)
    | fields("pretrain", start_share=0.0, target_share=1.0)
    | fields("smt", splits=0, dynamics_weight=0.3, uniformity_weight=0.0, start_share=1.0)
    | fields("dmt", label_every=1, truncate=4, start_share=1.0)
    | fields("eval", batch_size=32, valid_sequences=256, test_sequences=1024)
    | {"log_every": 100}
)
_RECIPES = {
    "needle": fields("model", memory_tokens=1, updater="mlp")
    | fields("pretrain", steps=500, batch_size=128, splits=1, learning_rate=1e-2)
    | fields("smt", steps=300, far_splits=1)
    | fields("dmt", steps=1000, sweeps=1, block=32),
    "copy": fields("model", memory_tokens=32, head_size=32, updater_layers=1)
    | fields("model", short_convolution=False)
    | fields("smt", steps=2000, splits=2, far_splits=1, future=32, learning_rate=1e-2)
    | fields("smt", start_share=0.02, target_share=0.3, dynamics_weight=3.0, uniformity_weight=0.1)
    | fields("dmt", steps=1200, rollout=33, truncate=16, start_share=0.3, batch_size=4)
    | fields("bptt", batch_size=8),
    "stack": fields("model", memory_tokens=8, encoder_layers=2)
    | fields("smt", steps=1000, splits=16, future=6, start_share=0.25, step_weight=1.0)
    | fields("smt", batch_size=8, dynamics_weight=1.0)
    | fields("dmt", steps=1500, rollout=17, start_share=0.25, batch_size=8),
    "keys_values": fields("model", memory_tokens=16)
    | fields("pretrain", steps=1200, splits=4, future=4)
    | fields("smt", steps=800, splits=8, future=4, step_weight=1.0)
    | fields("smt", start_share=0.05, target_share=0.3)
    | fields("dmt", steps=5000, rollout=25, truncate=8, start_share=0.2, batch_size=8),
    "modular": fields("model", memory_tokens=1, updater="mlp", width=64, heads=4, encoder_layers=2)
    | fields("smt", steps=1400, future=2, dynamics_weight=1.0, uniformity_weight=0.03)
    | fields("dmt", steps=800, sweeps=1, block=16),
}
_REVERSED = (
    fields("model", memory_tokens=16)
    | fields("pretrain", steps=1500, splits=1, future=12, batch_size=32, learning_rate=1e-2)
    | fields("smt", steps=1200, splits=4, future=12, dynamics_weight=1.0)
    | fields("dmt", steps=1600)
)
_COLUMNS = {
    "BPTT": ("bptt", "test/accuracy"),
    "SMT then DMT": ("smt", "test/accuracy"),
    "Teacher": ("smt", "test/teacher_accuracy"),
}


def steps_per_second(trial: Row) -> float:
    """The speed of a BPTT run's last logged steps."""
    name, bptt = "speed/tokens_per_second", stored_config(trial).bptt
    return logged(trial, name)[-1][name] / (bptt.batch_size * bptt.rollout)


def compare(study: Study, task: str, place: Row) -> dict[str, list[Row]]:
    """Each method's trials, one for each seed."""
    folder, config = "/".join([task, *map(str, place.values())]), config_of(task)
    recipe = _SMALL | _RECIPES[task] | (_REVERSED if place.get("task.reverse") else {})
    base = study.choose(smoke=SMOKE, cpu=recipe, paper={}) | place
    taught, first_seed = finished(study.sweep(f"{folder}/smt", config, base)), study.seeds[:1]

    bptt = base | {"method": "bptt"}
    short = bptt | {"bptt.steps": 60, "log_every": 30}
    timed = study.sweep(f"{folder}/timing", config, short, seeds=first_seed)
    seconds = statistics.fmean(trial["train_seconds"] for trial in taught)
    if study.size != "smoke":
        bptt["bptt.steps"] = round(seconds * steps_per_second(finished(timed)[0]))

    trained = functools.partial(study.sweep, f"{folder}/bptt", config, bptt)
    grid = study.choose(
        smoke=fields("bptt", learning_rate=[1e-3]),
        cpu=fields("bptt", learning_rate=[6e-3, 2e-3, 2e-2], optimizer=["muon", "adamw"]),
        paper=fields("bptt", learning_rate=[3e-4, 1e-4, 1e-3]),
    )
    tried = trained(tune={name: x[:1] for name, x in grid.items()}, seeds=first_seed)
    if not any(x["valid/loss"] < taught[0]["valid/loss"] for x in finished(tried)):
        tried = trained(tune=grid, seeds=first_seed)
    best = {name: [picked(tried)[0][name]] for name in grid}
    return {"smt": taught, "bptt": finished(trained(tune=best))}


def places(study: Study, task: str) -> list[Row]:
    """The points of a task's grid."""
    axes = study.choose(smoke={"task.pairs": [2]}, cpu=_CPU_AXES[task], paper=_PAPER_AXES[task])
    return [dict(zip(axes, x, strict=True)) for x in itertools.product(*axes.values())]


def run(study: Study) -> None:
    found = {}
    for task in ["keys_values"] if study.size == "smoke" else _RECIPES:
        for place in places(study, task):
            settings = (f"{name.split('.')[1]} {x}" for name, x in place.items())
            found[", ".join([task, *settings])] = compare(study, task, place)
    rows = [
        {"Task": label}
        | {title: over_seeds(trials[x], name) for title, (x, name) in _COLUMNS.items()}
        | {f"Loss, {x}": over_seeds(trials[x], "test/loss") for x in trials}
        | {
            f"Seconds, {x}": mean_and_spread([y["train_seconds"] for y in trials[x]], 0)
            for x in trials
        }
        for label, trials in found.items()
    ]
    study.table("synthetic", rows)
    with study.plot("synthetic", ["Generated tasks"]) as panels:
        panel = panels["Generated tasks"]
        panel.figure.set_size_inches(8, 2 + len(found) / 5)
        for title, (method, name) in _COLUMNS.items():
            points = [(x[name], label) for label, trials in found.items() for x in trials[method]]
            panel.plot(*zip(*points, strict=True), ".", label=title)
        panel.set(xlabel="test accuracy of each seed", xlim=(0, 1.02))


if __name__ == "__main__":
    launch(run)
