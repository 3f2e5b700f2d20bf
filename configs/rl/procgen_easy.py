"""One SRWM agent on six easy ProcGen games.

    srwm-smt train --config=rl/procgen_easy --workdir=runs/easy

docs/rl.md says how the variants differ, and how to choose another core.
The `cpu` variant takes about 23 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.rl import recipes, settings


def get_config(variant: str) -> ConfigDict:
    return recipes.sized(settings.defaults(), variant, cpu_steps=2500)
