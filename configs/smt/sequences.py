"""Your own sequences from Python: ids or vectors, with classes or real values as targets.

    srwm_smt.train("smt/sequences", "runs/own", data=(inputs, targets))

The teacher reads, and predicts, a whole sequence. docs/data.md describes the sources.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.own_task("data", "paper" if variant == "paper" else "cpu", length=0)
    config.eval.batch_size = 32
    if variant == "smoke":
        recipes.smoke(config)
    config.eval.test_sequences = 0
    return config
