"""The gradient of the retrieval loss with respect to each embedded input, at initialisation.

SMT's gradient passes through the teacher, and BPTT's through the RNN.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from smt_trials import SMOKE, config_of
from study import Study, finished, launch

import srwm_smt
from srwm_smt import smt

# One cheap step at a learning rate of 0 leaves a run with its initial weights.
_UNTRAINED = {"phases": "bptt", "bptt.steps": 1, "bptt.learning_rate": 0.0, "bptt.rollout": 1}
_UNTRAINED |= {"eval.batch_size": 1, "eval.valid_sequences": 1, "eval.test_sequences": 1}


@jax.jit
def gradient_sizes(rnn: Any, teacher: smt.Teacher, batch: smt.Sequences) -> dict[str, jax.Array]:
    """Mean norms [T] for each method, from the last input back to the first."""

    def through_teacher(x: jax.Array) -> jax.Array:
        memory = teacher.encode_embedded(x, batch.input_mask)
        return teacher.read(memory)

    def through_time(x: jax.Array) -> jax.Array:
        return rnn.head(rnn.core(x)[0][:, -1])

    def sizes(predict: Callable, x: jax.Array) -> jax.Array:
        loss = jax.grad(lambda x: rnn.head.scores(predict(x), batch.targets[:, -1])["loss"].sum())
        return jnp.linalg.norm(loss(x), axis=-1).mean(0)[::-1]

    return {
        "SMT": sizes(through_teacher, teacher.embed(batch.inputs)),
        "BPTT": sizes(through_time, rnn.embed(batch.inputs)),
    }


def run(study: Study) -> None:
    length = study.choose(smoke=8, cpu=256, paper=256)
    base = (SMOKE if study.size == "smoke" else {}) | {"task.length": length, "dtype": "float32"}
    trials = finished(study.sweep("untrained", config_of("needle"), base | _UNTRAINED))
    runs = [srwm_smt.load(trial["folder"]) for trial in trials]
    batch = smt.task_sequences(runs[0].config, "test", 32)
    found = [gradient_sizes(x.model, x.teacher, batch) for x in runs]
    sizes = {method: np.median([x[method] for x in found], axis=0) for method in found[0]}

    distances = [d for d in (0, 1, 4, 16, 64) if d < length - 1] + [length - 1]
    rows = [{"Distance": d} | {k: float(x[d]) for k, x in sizes.items()} for d in distances]
    study.table("gradients", rows)
    with study.plot("gradients", ["At initialisation"]) as panels:
        (panel,) = panels.values()
        for method, curve in sizes.items():
            panel.semilogy(curve, label=method)
        panel.set(xlabel="steps before the target", ylabel="gradient norm, median over seeds")


if __name__ == "__main__":
    launch(run)
