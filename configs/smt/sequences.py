"""Your own sequences from Python: ids or vectors, with classes or real values as targets.

    srwm_smt.train("smt/sequences", "runs/own", data=(inputs, targets))

Sizes and budgets follow from the data. docs/data.md describes the sources.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.own_task("data", variant, length=0)
    config.eval.batch_size = 32
    config.eval.test_sequences = 0
    return config
