"""Settings that the bundled few-shot configs have in common."""

from typing import Any

from ml_collections import ConfigDict


def constant_rate(rate: float) -> dict[str, Any]:
    """A constant learning rate, with no warm-up and no decay.

    Args:
        rate: the learning rate.

    Returns:
        Fields for a phase's section, as in `config.train.update(constant_rate(1e-3))`.
    """
    return {"learning_rate": rate, "schedule": "constant", "warmup_share": 0.0}


def stage(config: ConfigDict) -> None:
    """Applies the `:cpu` recipe: pretrain the vision net, then train a small core on its features.

    Args:
        config: a few-shot config, which is changed in place.
    """
    config.images.update(size=32, standardize=False)
    config.vision.update(channels=32, dropout=0.0, frozen=True)
    # A one-hot of 1 is hard to find among a hundred features of that size.
    config.model.update(width=128, label_scale=5.0, unit_features=True)
    config.core.update(layers=2, heads=8, ff_width=256, dropout=0.0)
    config.episode.queries = 5
    config.pretrain.update(steps=1500, learning_rate=5e-3, warmup_share=0.05, weight_decay=0.05)
    config.pretrain.update(offset_weight=2.0, eval_every=500)
    config.train.update(steps=2000, batch_size=32, learning_rate=2e-3, schedule="cosine")
    config.train.update(warmup_share=0.05, weight_decay=0.01, clip_norm=1.0, eval_every=250)
    config.eval.valid_episodes = 4_000


def smoke(config: ConfigDict) -> ConfigDict:
    """Shrinks a config so that it trains in seconds.

    Args:
        config: a few-shot config after `stage`, which is changed in place.

    Returns:
        `config`.
    """
    config.images.size, config.vision.channels, config.model.width = 16, 8, 16
    config.core.update(heads=2, ff_width=16)
    config.data.rotations = False
    for phase in (config.pretrain, config.curriculum, config.train):
        phase.update(steps=min(phase.steps, 10), batch_size=8 * phase.accumulate, eval_every=5)
    config.eval.update(batch_size=32, valid_episodes=32, test_episodes=64)
    return config
