"""Times SMT's step, DMT's step and generation, in float32 on random bytes.

    python tools/smt_speed.py
    python tools/smt_speed.py --scaling

A step is the forward and backward passes, clipping and AdamW. --scaling measures generation
against its length, and DMT's working memory against the rollout and truncation lengths.
"""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags
from step_timing import median_seconds, time_phase

from srwm_smt import bench, load_config
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.smt.generation import generate
from srwm_smt.training.step import initial_state, make_step

_SHAPES = flags.DEFINE_list("shapes", "small,paper", "Which sizes to time.")
_SCALING = flags.DEFINE_bool("scaling", False, "Measure growth with length instead.")
_SMALL = {"model.width": 64, "model.memory_tokens": 4, "model.heads": 2, "model.context": 64}
_SMALL |= {"model.encoder_layers": 2, "model.updater_layers": 2, "model.decoder_layers": 1}
_SMALL |= {"smt.batch_size": 32, "smt.future": 16}
_SMALL |= {"dmt.batch_size": 16, "dmt.rollout": 64, "dmt.label_every": 4}
_PAPER = {"smt.batch_size": 8, "dmt.batch_size": 2, "dmt.rollout": 32}
# The overrides, the timed steps, and the tokens to generate.
_SETTINGS = {"small": (_SMALL, 15, 2000), "paper": (_PAPER, 3, 200)}


def experiment_on(text: Path, overrides: dict[str, Any]) -> SMTExperiment:
    overrides = overrides | {"dtype": "float32", "task.path": text}
    return SMTExperiment(load_config("smt/text:paper", overrides), text.parent)


def generation(experiment: SMTExperiment, length: int) -> tuple[float, float]:
    """Seconds per token at batch 1, and the working memory in MB."""

    def draw(params: Any, key: jax.Array) -> jax.Array:
        prompt = np.zeros((1, 1), np.int32)
        return generate(experiment.deployed(params), prompt, key, 1.0, length=length, top_k=0)

    arguments = experiment.initial_params, jax.random.key(0)
    compiled = jax.jit(draw).lower(*arguments).compile()
    return median_seconds(lambda: compiled(*arguments), 3) / length, working_mb(compiled)


def working_mb(compiled: Any) -> float:
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def speed(text: Path, shape: str) -> None:
    overrides, steps, tokens = _SETTINGS[shape]
    experiment = experiment_on(text, overrides)
    smt, dmt = (time_phase(x, experiment.initial_params, steps)[1] for x in experiment.phases())
    rate = 1 / generation(experiment, tokens)[0]
    print(f"{shape}: SMT {smt:.3f} s, DMT {dmt:.3f} s, {rate:.0f} tokens/s", flush=True)


def scaling(text: Path) -> None:
    for length in (1_000, 10_000, 100_000):
        seconds, memory = generation(experiment_on(text, _SMALL), length)
        print(f"Generating {length}: {1e6 * seconds:.0f} µs a token, {memory:.3f} MB", flush=True)
    for rollout, truncate in [(64, 1), (1024, 1), (1024, 16), (1024, 64), (1024, 0)]:
        changes = {"dmt.rollout": rollout, "dmt.truncate": truncate}
        experiment = experiment_on(text, _SMALL | changes)
        phase = experiment.phases()[1]
        state = initial_state(phase, experiment.initial_params)
        batch = phase.draw(np.random.default_rng(0), phase.batch_size)
        memory = working_mb(
            make_step(phase, state).lower(state, batch, jax.random.key(0)).compile()
        )
        print(f"DMT, rollout {rollout}, truncate {truncate}: {memory:.1f} MB", flush=True)


def main(_: list[str]) -> None:
    bench.keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "letters.txt"
        text.write_bytes(np.random.default_rng(0).integers(33, 127, 100_000, np.uint8).tobytes())
        if _SCALING.value:
            scaling(text)
        else:
            for shape in _SHAPES.value:
                speed(text, shape)


if __name__ == "__main__":
    app.run(main)
