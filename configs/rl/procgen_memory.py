"""One SR-DeltaNet agent on four ProcGen games in their memory mode.

    srwm-smt train --config=rl/procgen_memory --workdir=runs/memory

docs/rl.md says how the variants differ, and how to choose another core.
The `cpu` variant takes about 13 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.rl import recipes, settings


def get_config(variant: str) -> ConfigDict:
    config = settings.defaults()
    config.env.update(games="dodgeball,heist,maze,miner", mode="memory", levels=500)
    config.core.name = "sr_deltanet"
    config.train.update(unroll=100, steps=250_000)  # 800 million frames.
    return recipes.sized(config, variant, cpu_steps=1500)
