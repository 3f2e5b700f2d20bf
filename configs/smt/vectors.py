"""Your own real-valued sequences, as floats [N, T, D] in a .npy file.

    srwm-smt train --config=smt/vectors --config.task.path=series.npy --workdir=runs/vectors

docs/data.md describes the file.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    return recipes.stored("vectors", variant, window=32)
