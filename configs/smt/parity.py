"""The running parity of 16 bits.

    srwm-smt train --config=smt/parity --workdir=runs/parity

docs/results.md has the measured accuracy and time.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.synthetic("parity", length=16)
    if variant == "paper":
        return config

    recipes.shrink(config)
    return recipes.smoke(config) if variant == "smoke" else config
