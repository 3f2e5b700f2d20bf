"""Retrieval at T = 256.

    srwm-smt train --config=smt/needle_long --workdir=runs/needle_long

docs/results.md has the measured accuracy.
The `cpu` variant takes about 2 minutes on one core. The `paper` variant has the paper's teacher,
which encodes each of the 256 prefixes on its own, and so needs far more memory.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    return recipes.own_task("needle", variant, length=256, symbols=16, most_targets=1)
