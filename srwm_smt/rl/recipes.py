"""The `:cpu` and `:smoke` variants of the bundled ProcGen configs."""

from ml_collections import ConfigDict


def sized(config: ConfigDict, variant: str, cpu_steps: int) -> ConfigDict:
    """Turns the paper's config into one of its variants.

    Args:
        config: an agent's config at the paper's size, which is changed in place.
        variant: "paper", "cpu" or "smoke".
        cpu_steps: `train.steps` in the "cpu" variant.

    Returns:
        `config`.
    """
    if variant == "paper":
        config.core.radius = 0.0
        return config
    config.env.threads = 1
    config.vision.update(blocks=0, patch=2, standardize=True)
    config.train.update(steps=cpu_steps, batch_size=24, unroll=20, eval_every=cpu_steps // 5)
    config.train.update(optimizer="adam", eps=1e-5, learning_rate=6e-4, warmup_share=0.01)
    config.train.discount = 0.95
    config.actors.threads = 1
    config.eval.update(episodes=20, valid_episodes=10, envs=10)
    config.log_every = 50
    return smoke(config) if variant == "smoke" else config


def smoke(config: ConfigDict) -> ConfigDict:
    """Shrinks a config to a few steps of a tiny agent, with truncated evaluation episodes.

    Args:
        config: an agent's config, which is changed in place.

    Returns:
        `config`.
    """
    config.vision.update(channels=4, blocks=1)
    config.model.update(features=16, width=16, lstm_width=16)
    config.core.update(layers=1, heads=2, ff_width=16)
    config.actors.update(envs=12, threads=2)
    config.train.update(steps=6, batch_size=8, unroll=5, eval_every=3)
    config.eval.update(episodes=2, valid_episodes=2, envs=2, most_steps=20)
    config.log_every = 2
    return config
