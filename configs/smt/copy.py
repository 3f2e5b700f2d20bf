"""Repeating a string of 8 symbols among 16, backwards.

srwm-smt train --config=smt/copy --workdir=runs/copy
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    return recipes.own_task("copy", variant, length=16, symbols=16, reverse=True)
