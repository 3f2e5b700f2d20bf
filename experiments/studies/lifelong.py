"""The bounded SRWM beside the published one, over a million steps with no reset.

How large do the weights grow, does a core still learn at the end, and what does the bound cost in
few-shot accuracy?
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from fewshot import train as train_fewshot
from smt_trials import config_of
from study import Row, Study, finished, launch, mean_and_spread, over_seeds

import srwm_smt
from srwm_smt import ops, smt

_RADII = {"published": 0.0, "bounded": 16.0}
_SEGMENT = 1000
_KEYS, _VALUES, _STREAMS = 4, 4, 4
_TRAINING = {"core.name": "srwm", "core.layers": 1, "core.heads": 4, "model.width": 64}
_TRAINING |= {"bptt.batch_size": 8, "bptt.learning_rate": 3e-3, "bptt.eval_every": 0}
_TRAINING |= {"eval.valid_sequences": 16, "eval.test_sequences": 64}


def swaps(rng: np.random.Generator, count: int, length: int) -> smt.Sequences:
    """Each token gives a key a new value, and its target is the value that the key had."""
    keys, values = (rng.integers(n, size=(count, length)) for n in (_KEYS, _VALUES))
    held, targets, rows = np.full((count, _KEYS), -1), np.zeros_like(keys), np.arange(count)
    for t in range(length):
        targets[:, t], held[rows, keys[:, t]] = held[rows, keys[:, t]], values[:, t]
    return smt.Sequences(keys * _VALUES + values, targets, np.ones(keys.shape, bool), targets >= 0)


def swap_task(*, length: int) -> object:
    return smt.token_task(functools.partial(swaps, length=length), vocabulary=_KEYS * _VALUES)


def growth(radius: float, seed: int, segments: int) -> np.ndarray:
    """max|W| / max|W0| in 32 random heads, after each segment of N(0, 1) inputs: [N, 32]."""
    w0_key, input_key = jax.random.split(jax.random.key(seed))
    w0 = jax.random.normal(w0_key, (32, 16, 52)) / 4

    def segment(offset: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = jax.random.normal(key, (1, _SEGMENT, 32, 16))
        _, offset = ops.srwm(x, w0, offset, radius=radius)
        return offset, jnp.abs(w0 + offset[0]).max((1, 2)) / jnp.abs(w0).max((1, 2))

    keys = jax.random.split(input_key, segments)
    ratios = jax.lax.scan(segment, jnp.zeros((1, *w0.shape)), keys)[1]
    return np.where(np.isfinite(ratios), ratios, np.inf)


def accuracies(trial: Row, segments: int) -> dict[str, float]:
    """On a new stretch of the task: at the start, and after `segments` of the task or of noise."""
    rnn, rng = srwm_smt.load(trial["folder"]).model, np.random.default_rng(trial["seed"])
    test, fresh = swaps(rng, _STREAMS, _SEGMENT), rnn.core.initial_state(_STREAMS)

    def task(key: jax.Array) -> jax.Array:
        return rnn.embed(jax.random.randint(key, test.inputs.shape, 0, _KEYS * _VALUES))

    def noise(key: jax.Array) -> jax.Array:
        return jax.random.normal(key, (*test.inputs.shape, _TRAINING["model.width"]))

    keys, states = jax.random.split(jax.random.key(trial["seed"]), segments), {"At first": fresh}
    for name, draw in {"After the task": task, "After noise": noise}.items():
        states[name], _ = jax.lax.scan(
            lambda state, key, draw=draw: (rnn.core(draw(key), state)[1], None), fresh, keys
        )
    right = {name: rnn(test.inputs, x)[0].argmax(-1) == test.targets for name, x in states.items()}
    return {name: float(x[test.target_mask].mean()) for name, x in right.items()}


def run(study: Study) -> None:
    segments = study.choose(smoke=2, cpu=1000, paper=1000)
    smt.register_task("swaps", swap_task)
    budget = study.choose(smoke=(8, 4), cpu=(256, 1000), paper=(1024, 20_000))
    overrides = _TRAINING | dict(zip(("task.length", "bptt.steps"), budget, strict=True))
    overrides |= {"task.name": "swaps", "method": "bptt"}
    found = study.sweep(
        "swaps", config_of("registered"), overrides, over={"core.radius": list(_RADII.values())}
    )
    rows = []
    with study.plot("growth", ["The worst of 32 random heads"]) as panels:
        (panel,) = panels.values()
        for colour, (name, radius) in enumerate(_RADII.items()):
            ratios = np.stack([growth(radius, seed, segments) for seed in study.seeds])
            lines = panel.loglog(
                _SEGMENT * np.arange(1, segments + 1), ratios.max(2).T, f"C{colour}"
            )
            lines[0].set_label(name)
            row: Row = {"SRWM": name, "Largest growth": float(ratios.max())}
            row["Heads past 100"] = f"{(ratios.max(1) > 100).sum()} of {ratios[:, 0].size}"
            tests = [accuracies(x, segments) for x in finished(found, **{"core.radius": radius})]
            row |= {when: mean_and_spread([x[when] for x in tests]) for when in tests[0]}
            if study.size != "smoke":  # The few-shot study's smoke size covers this.
                trials = train_fewshot(study, "Omniglot 1-shot", "srwm", {"core.radius": radius})
                row["Omniglot"] = over_seeds(trials, "test/accuracy")
            rows.append(row)
        panel.set(xlabel="steps", ylabel="max|W| / max|W0|")
    study.table("lifelong", rows)


if __name__ == "__main__":
    launch(run)
