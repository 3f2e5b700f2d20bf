"""Continual learning in an SRWM's weights: five 5-way Omniglot tasks in turn, then all are tested.

    srwm-smt train --config=fewshot/split_omniglot --workdir=runs/split

docs/fewshot.md has the protocol, and docs/results.md the measured accuracy.
The `cpu` variant takes about 26 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"fewshot/omniglot_20way:{variant}")
    config.episode.update(tasks=5, ways=5, shots=5)
    if variant == "cpu":
        # Five classes share each label, and one layer answers by a linear map of the query.
        config.core.update(layers=2, ff_width=256)
        config.episode.queries = 50
        config.curriculum.update(steps=5000, shots=2, batch_size=4, learning_rate=2e-3)
        config.curriculum.update(schedule="cosine", warmup_share=0.05, weight_decay=0.3)
        config.train.update(steps=12_000, batch_size=4, learning_rate=1.5e-3)
        config.eval.update(valid_episodes=2000, test_episodes=8000)
    return config
