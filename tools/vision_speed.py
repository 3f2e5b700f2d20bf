"""Conv-4's training throughput, and the time to load a batch against the time of its step.

    python tools/vision_speed.py
    python tools/vision_speed.py --configs=fewshot/omniglot:paper

A step is the forward pass, the backward pass and Adam, on 192 random images.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from flax import nnx
from step_timing import time_phase

from srwm_smt import bench, load_config
from srwm_smt.data import folders
from srwm_smt.fewshot.experiment import FewShotExperiment
from srwm_smt.nn.vision import Conv4, Training
from srwm_smt.ops import sharding
from srwm_smt.training import parameters
from srwm_smt.training.step import STATISTICS, Phase

_STEPS = flags.DEFINE_integer("steps", 15, "Timed steps.", lower_bound=1)
_CONFIGS = flags.DEFINE_list("configs", "", "Time the phases of these few-shot configs instead.")
_IMAGES = 192
# The image's side and channels, and the net's channels.
_NETS = {"Omniglot": (28, 1, 64), "FC100": (32, 3, 32), "Mini-ImageNet": (84, 3, 32)}


def conv4_seconds(size: int, colours: int, channels: int) -> float:
    net = Conv4(size, colours, channels=channels, rngs=nnx.Rngs(0))
    params, rebuild = parameters.split(net)
    untrained = parameters.statistics(net)

    def loss(params: parameters.Params, images: jax.Array, key: jax.Array) -> Any:
        net = rebuild(params)
        features = net(images, Training(key, jnp.ones(len(images), bool), sharding.total))
        return jnp.square(features).mean(), {STATISTICS: parameters.statistics(net)}

    def draw(rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.random((count, size, size, colours), np.float32)

    phase = Phase("conv4", 1, _IMAGES, draw, loss, optax.adam(1e-3), lambda x: x not in untrained)
    return time_phase(phase, params, _STEPS.value)[1]


def main(_: list[str]) -> None:
    bench.keep_freed_memory()
    for name, sizes in {} if _CONFIGS.value else _NETS.items():
        print(f"{name} {sizes}: {_IMAGES / conv4_seconds(*sizes):.0f} images/s", flush=True)
    for name in _CONFIGS.value:
        experiment = FewShotExperiment(load_config(name), folders.data_dir())
        for phase in experiment.phases():
            draw, step = time_phase(phase, experiment.initial_params, _STEPS.value)
            print(f"{name}, {phase.name}: draw {1e3 * draw:.1f} ms, step {1e3 * step:.0f} ms")


if __name__ == "__main__":
    app.run(main)
