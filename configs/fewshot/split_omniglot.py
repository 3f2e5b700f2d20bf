"""Continual learning in an SRWM's weights: five 5-way Omniglot tasks in turn, then all are tested.

    srwm-smt train --config=fewshot/split_omniglot --workdir=runs/split

docs/fewshot.md has the protocol, and docs/results.md the measured accuracy.
The `cpu` variant takes about 12 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"fewshot/omniglot_20way:{variant}")
    config.episode.update(tasks=5, ways=5, shots=5)
    if variant == "cpu":
        config.curriculum.update(steps=1200, shots=1, batch_size=32, learning_rate=6e-3)
        config.train.update(steps=800, batch_size=16, learning_rate=3e-3, eval_every=0)
        config.eval.update(valid_episodes=2000, test_episodes=8000)
    return config
