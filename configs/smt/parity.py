"""The running parity of 16 bits.

    srwm-smt train --config=smt/parity --workdir=runs/parity

docs/results.md has the measured accuracy.
The `cpu` variant takes about 2 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.synthetic("parity", length=16)
    if variant == "paper":
        return config

    recipes.shrink(config)
    config.model.update(heads=4, head_size=16)
    # The parity so far is all that a memory needs, so the teacher predicts no further.
    config.smt.update(future=1, steps=4000, learning_rate=2e-3, weight_decay=0.01, eval_every=500)
    config.dmt.eval_every = 300
    return recipes.smoke(config) if variant == "smoke" else config
