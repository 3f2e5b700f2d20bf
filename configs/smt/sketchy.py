"""Sketchy's drawings at 64 × 64, as binary patches of 2 × 2.

srwm-smt train --config=smt/sketchy --workdir=runs/sketchy
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    return recipes.images("sketchy", variant, side=32)
