"""Repeating a string of 8 symbols among 16, backwards.

    srwm-smt train --config=smt/copy --workdir=runs/copy

docs/results.md has the measured accuracy and time.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.synthetic("copy", length=16, symbols=16, reverse=True)
    if variant == "paper":
        return config

    recipes.shrink(config)
    return recipes.smoke(config) if variant == "smoke" else config
