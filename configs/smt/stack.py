"""Pushes and pops on a stack, at T = 16.

    srwm-smt train --config=smt/stack --workdir=runs/stack

docs/results.md has the measured accuracy and time.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.synthetic("stack", length=16, symbols=4, depth=10)
    if variant == "paper":
        return config

    recipes.shrink(config)
    return recipes.smoke(config) if variant == "smoke" else config
