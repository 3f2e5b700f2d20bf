"""Inferring a·u + b modulo 16 from eight examples.

srwm-smt train --config=smt/modular --workdir=runs/modular
"""

from ml_collections import ConfigDict, FieldReference

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    examples = FieldReference(8)
    fields = {"symbols": 16, "examples": examples, "difficulty": 0.5}
    return recipes.own_task("modular", variant, length=examples * 2 - 1, **fields)
