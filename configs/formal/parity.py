"""Parity by one SRWM layer: trained on up to 50 bits, and tested on 51 to 100.

    srwm-smt train --config=formal/parity --workdir=runs/parity
    srwm-smt train --config=formal/parity --config.task.language=dyck1 --workdir=runs/dyck

A word counts only if every step is right. docs/results.md compares the cores.
The `cpu` variant takes about 1 minute.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.for_cores("formal", variant, language="parity", length=50, test_length=100)
    config.core.window = config.task.get_oneway_ref("test_length") + 0
    if variant != "paper":
        recipes.mix_heads(config)
    return config
