"""Retrieval at T = 256: DMT on whole rollouts and on short ones, against BPTT and BPTT by DEER.

Each seed's DMT runs share one SMT run. BPTT's steps take about as long as SMT and DMT together.
"""

import functools

import jax
import numpy as np
from smt_trials import config_of, fields
from study import Row, Study, finished, launch, mean_and_spread, over_seeds, picked

import srwm_smt
from srwm_smt import smt

_CONFIG = config_of("needle_long")
# The `cpu` variant's method, at the paper's sizes.
_PAPER = (
    fields("model", encoder="one_pass", short_convolution=True)
    | fields("pretrain smt dmt bptt", optimizer="muon", learning_rate=1e-3, weight_decay=0.1)
    | fields("pretrain smt dmt bptt", schedule="linear", warmup_share=0.03, start_share=1.0)
    | fields("pretrain", steps=500, splits=1, start_share=0.0, target_share=1.0)
    | fields("smt", far_splits=1, dynamics_weight=0.3, uniformity_weight=0.0)
    | fields("dmt", truncate=4, sweeps=1, block=32)
)
_ROLLOUTS: dict[str, Row] = {"parallel": {}, "sequential": {"dmt.sweeps": 0}}
_DEER = {"bptt.sweeps": 4, "bptt.block": 8, "bptt.sweep_method": "newton"}
_ITERATIONS, _BLOCK = (1, 2, 4, 8, 16), 8


def errors_by_iteration(trial: Row, method: str, from_teacher: bool) -> list[float]:
    """The squared distance from the true rollout, over the variance of the teacher's memories."""
    run = srwm_smt.load(trial["folder"])
    inputs, core = smt.task_sequences(run.config, "valid", 8).inputs, run.model.core
    problem = core.update, core.initial_state(len(inputs)), run.model.embed(inputs)
    truth, labels = smt.roll_out(*problem), run.teacher.encode(inputs)
    guess = labels if from_teacher else np.broadcast_to(problem[1][:, None], labels.shape)
    swept = functools.partial(smt.parallel_roll_out, *problem, block=_BLOCK, method=method)
    found = (jax.jit(functools.partial(swept, sweeps=n))(guess) for n in _ITERATIONS)
    return [float(np.square(x - truth).mean() / labels.var((0, 1)).mean()) for x in found]


def line(name: str, trials: list[Row], seconds_before: float = 0) -> Row:
    seconds = mean_and_spread([seconds_before + x["train_seconds"] for x in trials], 0)
    return {"Training": name, "Accuracy": over_seeds(trials, "test/accuracy"), "Seconds": seconds}


def run(study: Study) -> None:
    is_smoke = study.size == "smoke"
    base = study.choose(smoke={"task.length": 16}, cpu={}, paper=_PAPER)
    before = finished(study.sweep("smt", _CONFIG, base | {"dmt.steps": 0}))
    after: dict[str, list[Row]] = {name: [] for name in _ROLLOUTS}
    for trial in before:
        start, over = base | {"init_from": trial["folder"]}, {"rollout": _ROLLOUTS}
        found = study.sweep(
            f"dmt_{trial['seed']}", _CONFIG, start, over=over, seeds=[trial["seed"]]
        )
        for x in finished(found):
            after[x["rollout"]].append(x)
    seconds = float(np.mean([x["train_seconds"] for x in before]))
    rows = [line("SMT", before)] + [line(f"SMT, {k} DMT", x, seconds) for k, x in after.items()]

    guesses = [("jacobi", True), ("newton", True), ("newton", False)][: 1 if is_smoke else None]
    errors, stages = [], {"Before DMT": before, "After DMT": after["parallel"]}
    with study.plot("sweeps", stages) as panels:
        for stage, trials in stages.items():
            for method, from_teacher in guesses:
                label = f"{method}, from {'the teacher' if from_teacher else 'the initial state'}"
                median = np.median(
                    [errors_by_iteration(x, method, from_teacher) for x in trials], 0
                )
                errors.append({"RNN": stage, "Iterations": label})
                errors[-1] |= dict(zip(map(str, _ITERATIONS), median.tolist(), strict=True))
                panels[stage].loglog(_ITERATIONS, median, ".-", label=label)
            panels[stage].set(
                xlabel=f"iterations of {_BLOCK} steps", ylabel="error against the rollout"
            )
    study.table("sweeps", errors)

    if not is_smoke:
        bptt, rate = base | {"method": "bptt"}, "bptt.learning_rate"
        rates = study.choose(smoke=[], cpu=[3e-3, 1e-2], paper=[3e-4, 1e-3, 3e-3])
        tried = study.sweep("bptt", _CONFIG, bptt, tune={rate: rates}, seeds=study.seeds[:1])
        best = {rate: [picked(tried)[0][rate]]}
        rows.append(line("BPTT", finished(study.sweep("bptt", _CONFIG, bptt, tune=best))))
        deer = bptt | _DEER | study.choose(smoke={}, cpu={"bptt.steps": 50}, paper={})
        found = study.sweep("deer", _CONFIG, deer, tune=best, seeds=study.seeds[:1])
        rows.append(line("BPTT by DEER", finished(found)))
    study.table("long_retrieval", rows)


if __name__ == "__main__":
    launch(run)
