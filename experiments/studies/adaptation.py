"""Does adaptation last? Cores that trained on five visits to tasks go through a thousand.

Every fourth visit returns to the task of two visits before, and all others are new.
"""

import jax
import numpy as np
import switching
from smt_trials import config_of
from study import Row, Study, finished, launch, mean_and_spread, picked
from switching import KEYS, LABELS, ROUNDS, TASK_KEYS

import srwm_smt

_CORES: dict[str, Row] = {
    "srwm": {},
    "bounded_srwm": {"core.radius": 16.0},
    "deltanet": {"core.name": "deltanet"},
    "lstm": {"core.name": "lstm", "model.width": 128},
}
_STREAMS, _CYCLE = 128, 4
_RECOVERED = 0.9


def last_told(inputs: np.ndarray) -> np.ndarray:
    """The answers [B, T] of a table that holds each key's latest label."""
    table, rows, answers = np.zeros((len(inputs), KEYS), int), np.arange(len(inputs)), []
    for asked, told in inputs.reshape(len(inputs), -1, 2).transpose(1, 2, 0):
        answers.append(table[rows, asked])
        table[rows, asked] = (told - KEYS) % LABELS
    return np.stack(answers, 1).repeat(2, 1)


def metrics(right: np.ndarray) -> dict[str, float]:
    """Recovery and retention, from the accuracy [visit of the cycle, trial of the visit]."""
    new, returned = right[1:-1].mean(0), right[-1]
    return {
        "trials to recover": float(np.r_[np.flatnonzero(new >= _RECOVERED), np.inf][0]),
        "settled accuracy": float(new[-TASK_KEYS:].mean()),
        "retention": float(returned[:TASK_KEYS].mean()),
    }


def run(study: Study) -> None:
    cycles, is_smoke = study.choose(smoke=2, cpu=250, paper=250), study.size == "smoke"
    visits = np.arange(cycles * _CYCLE)
    visits = np.where(visits % _CYCLE == _CYCLE - 1, visits - 2, visits)
    test = switching.stream(np.random.default_rng(0), np.tile(visits, (_STREAMS, 1)))

    def accuracy(answers: np.ndarray) -> np.ndarray:
        right = (answers == test.targets)[:, ::2].mean(0)
        return right.reshape(cycles, _CYCLE, ROUNDS * TASK_KEYS)

    curves, base = {"table": [accuracy(last_told(test.inputs))]}, switching.training(study)
    answer = jax.jit(lambda rnn, inputs: rnn(inputs)[0].argmax(-1))
    for core in ["deltanet"] if is_smoke else _CORES:
        arguments = core, config_of("registered"), base | _CORES[core]
        rates = {"bptt.learning_rate": [1e-2] if is_smoke else [3e-3, 1e-2, 3e-2]}
        (best,) = picked(study.sweep(*arguments, tune=rates, seeds=study.seeds[:1]))
        found = study.sweep(*arguments, tune={name: [best[name]] for name in rates})
        models = [srwm_smt.load(x["folder"]).model for x in finished(found)]
        curves[core] = [
            accuracy(np.vstack([answer(rnn, part) for part in np.split(test.inputs, 16)]))
            for rnn in models
        ]

    rows = []
    with study.plot("adaptation", ["Settled on a new task", "On return"]) as panels:
        for colour, (core, seeds) in enumerate(curves.items()):
            for when, cycle in {"first 4": slice(1), "last 40": slice(-10, None)}.items():
                each = [metrics(x[cycle].mean(0)) for x in seeds]
                trials = (f"{x.pop('trials to recover'):g}".replace("inf", "never") for x in each)
                row = {"trials to recover": ", ".join(trials)}
                row |= {name: mean_and_spread([x[name] for x in each]) for name in each[0]}
                rows.append({"Core": core, "Visits": when} | row)
            for name, panel in zip(("settled accuracy", "retention"), panels.values(), strict=True):
                lines = np.array([[metrics(cycle)[name] for cycle in x] for x in seeds]).T
                panel.semilogx(visits[::_CYCLE] + _CYCLE, lines, f"C{colour}")[0].set_label(core)
                panel.set(xlabel="visits", ylabel="accuracy, by seed", ylim=(0, 1.02))
    study.table("adaptation", rows)


if __name__ == "__main__":
    launch(run)
