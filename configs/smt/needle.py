"""Retrieval of one marked symbol among 16, at T = 32. The quickstart.

    srwm-smt train --config=smt/needle --workdir=runs/needle

docs/results.md has the measured accuracy.
The `cpu` variant takes about 1 minute.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.own_task("needle", variant, length=32, symbols=16, most_targets=1)
    if variant != "paper":  # SMT and DMT suffice, and each further phase is seconds of compiling.
        config.then_bptt, config.pretrain.steps = False, 0
    return config
