"""Inferring a·u + b modulo 16 from eight examples.

    srwm-smt train --config=smt/modular --workdir=runs/modular

docs/results.md has the measured accuracy and time.
"""

from ml_collections import ConfigDict, FieldReference

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    examples = FieldReference(8)
    config = recipes.synthetic(
        "modular", length=examples * 2 - 1, symbols=16, examples=examples, difficulty=0.5
    )
    if variant == "paper":
        return config

    recipes.shrink(config)
    return recipes.smoke(config) if variant == "smoke" else config
