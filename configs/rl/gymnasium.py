"""An SRWM agent on any Gymnasium environment with discrete actions; by default CartPole.

    srwm-smt train --config=rl/gymnasium --workdir=runs/cartpole
    srwm-smt train --config=rl/gymnasium --config.env.name=Acrobot-v1 --workdir=runs/acrobot

No paper has this task: its `paper` variant is the ProcGen agent and optimiser.
The `cpu` variant takes about 4 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.rl import recipes, settings


def get_config(variant: str) -> ConfigDict:
    config = settings.defaults()
    config.env.update(library="gymnasium", name="CartPole-v1")
    config.train.update(steps=12_500, eval_every=500, reward_scale=0.1)
    config.eval.update(episodes=100, valid_episodes=25, envs=25, most_steps=20_000, select=True)
    if variant == "paper":
        config.core.radius = 0.0
        return config

    config.model.update(features=32, width=64, lstm_width=64)
    config.core.update(heads=16, ff_width=128)
    config.actors.update(envs=32, threads=1)
    config.train.update(steps=4000, unroll=20, eval_every=200, discount=0.95)
    config.train.update(optimizer="adam", eps=1e-5, learning_rate=1.5e-3, warmup_share=0.01)
    return recipes.smoke(config) if variant == "smoke" else config
