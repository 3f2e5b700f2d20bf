"""MNIST's digits, pixel by pixel.

    srwm-smt train --config=smt/mnist --workdir=runs/mnist

docs/results.md has the measured loss.
The `cpu` variant takes about 16 minutes on one core.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    return recipes.images("mnist", variant, side=28)
