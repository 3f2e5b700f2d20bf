"""The gradient of retrieval's loss by each embedded input, against its distance, untrained.

SMT's passes through the teacher, and BPTT's through the RNN. Nothing is trained, so this study
has no sweep.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from smt_cells import SMOKE
from study import Study, launch

from srwm_smt import load_config
from srwm_smt.data import folders
from srwm_smt.data.sequences import Sequences
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.smt.networks import Model


@jax.jit
def gradient_sizes(model: Model, batch: Sequences) -> dict[str, jax.Array]:
    """Mean norms [T] for each method, from the last input back to the first."""
    teacher, rnn = model.teacher, model.rnn

    def through_teacher(x: jax.Array) -> jax.Array:
        memory = teacher.encode_embedded(x, batch.input_mask)
        return teacher.decode(memory, batch.inputs[:, :0])[:, 0]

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
    found = []
    for seed in study.seeds:
        config = load_config(f"smt/needle:{study.size}", base | {"seed": seed})
        experiment = SMTExperiment(config, folders.data_dir())
        batch = experiment.task.source.held_out("test", 32)
        found.append(gradient_sizes(experiment.model(experiment.initial_params), batch))
    sizes = {method: np.median([x[method] for x in found], axis=0) for method in found[0]}

    distances = [d for d in (0, 1, 4, 16, 64) if d < length - 1] + [length - 1]
    rows = [{"Distance": d} | {k: float(x[d]) for k, x in sizes.items()} for d in distances]
    study.table("gradients", rows)
    with study.figure("gradients", ["At initialisation"]) as panels:
        (panel,) = panels.values()
        for method, curve in sizes.items():
            panel.semilogy(curve, label=method)
        panel.set(xlabel="steps before the target", ylabel="gradient norm, median over seeds")


if __name__ == "__main__":
    launch(run)
