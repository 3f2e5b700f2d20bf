"""An SRWM agent that must name one of four cues, 10 to 15 blank steps after it saw it.

    srwm-smt train --config=rl/recall --config.core.name=deltanet --workdir=runs/recall

No paper has this task: its `paper` variant is the ProcGen agent and optimiser, unchanged.
The `cpu` variant takes about 3 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.rl import recipes, settings


def get_config(variant: str) -> ConfigDict:
    config = settings.defaults()
    config.env.name = "recall"
    config.train.update(steps=12_500, eval_every=500)
    config.eval.update(episodes=2000, valid_episodes=500, envs=100, baselines=True)
    if variant == "paper":
        config.core.radius = 0.0
        return config

    config.model.update(features=32, width=64, lstm_width=64)
    # A softmax over a large head starts out nearly flat, so its writes leave almost no trace.
    config.core.update(heads=16, ff_width=128)
    config.actors.update(envs=64, threads=1)
    config.train.update(steps=2500, eval_every=250, discount=0.5)
    config.train.update(optimizer="adam", eps=1e-5, learning_rate=1.5e-3, warmup_share=0.01)
    return recipes.smoke(config) if variant == "smoke" else config
