"""MNIST's digits, pixel by pixel.

    srwm-smt train --config=smt/mnist --workdir=runs/mnist

docs/results.md has the measured loss, and samples.
The `cpu` variant takes about 25 minutes on one core.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.images("mnist", variant, side=28)
    if variant == "cpu":  # The shape of a whole digit is the last thing that it learns.
        config.bptt.update(steps=5000, batch_size=8, eval_every=500)
    return config
