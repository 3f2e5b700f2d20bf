"""20-way 1-shot Omniglot with the SRWM.

    srwm-smt train --config=fewshot/omniglot_20way --workdir=runs/20way

docs/results.md has the measured accuracy.
The `cpu` variant takes about 13 minutes.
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
    config.model.update(width=256, label_scale=10.0)
    config.core.update(layers=1, heads=4, ff_width=64)
    # Queries cost an SRWM little, and many small steps teach it more than a few large ones.
    config.episode.queries = 40
    config.train.update(steps=10_000, batch_size=8, learning_rate=2e-3, weight_decay=0.3)
    config.train.eval_every, config.log_every = 0, 100
    config.eval.update(valid_episodes=4000, test_episodes=16_000)
    return config
