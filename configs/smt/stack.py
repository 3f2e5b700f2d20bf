"""Pushes and pops on a stack, at T = 16.

srwm-smt train --config=smt/stack --workdir=runs/stack
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    return recipes.own_task("stack", variant, length=16, symbols=4, depth=10)
