"""20-way 1-shot Omniglot with the SRWM.

    srwm-smt train --config=fewshot/omniglot_20way --workdir=runs/20way

docs/results.md has the measured accuracy.
The `cpu` variant takes about 12 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"fewshot/omniglot:{variant}", {"episode.ways": 20})
    if variant != "cpu":
        return config

    config.vision.channels = 64
    config.pretrain.update(steps=1800, eval_every=0)
    # Twenty classes need wide heads, and one layer of those learns sooner than two.
    config.core.update(layers=1, heads=2)
    config.episode.queries = 10
    config.train.update(steps=3000, batch_size=32, learning_rate=6e-3)
    config.eval.update(valid_episodes=4000, test_episodes=16_000)
    return config
