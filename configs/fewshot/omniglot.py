"""5-way 1-shot Omniglot with the SRWM.

    srwm-smt train --config=fewshot/omniglot --workdir=runs/omniglot

docs/fewshot.md says how the variants differ, and docs/results.md has the measured accuracy.
The `cpu` variant takes about 16 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.fewshot import recipes, settings


def get_config(variant: str) -> ConfigDict:
    config = settings.defaults()
    config.data.update(name="omniglot", rotations=True, invert=True)
    config.images.update(size=28, channels=1)
    config.episode.shots = 1
    config.vision.channels = 64
    config.core.layers = 2
    config.train.update(steps=300_000, batch_size=128, eval_every=10_000)
    config.train.update(recipes.constant_rate(1e-3))
    if variant == "paper":
        config.core.radius = 0.0
        return config

    recipes.stage(config)
    config.pretrain.update(steps=4000, temperature=0.07, eval_every=2000)
    config.train.update(steps=7000, batch_size=64, learning_rate=3e-3, weight_decay=0.1)
    config.train.eval_every = 1000
    config.eval.valid_episodes = 16_000
    return recipes.smoke(config) if variant == "smoke" else config
