"""An SRWM agent on any one of the sixteen ProcGen games.

    srwm-smt train --config=rl/procgen_expert --config.env.games=bigfish --workdir=runs/bigfish

docs/rl.md says how the variants differ, and docs/results.md has the measured returns.
The `cpu` variant takes about 40 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.rl import recipes, settings


def get_config(variant: str) -> ConfigDict:
    config = settings.defaults()
    config.env.games = "fruitbot"
    config.train.steps = 31_250  # 50 million frames.
    recipes.sized(config, variant, cpu_steps=6000)
    if variant == "cpu":
        config.eval.update(episodes=200, valid_episodes=100, envs=20)
    config.eval.baselines = variant != "smoke"
    return config
