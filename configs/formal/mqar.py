"""Multi-query associative recall (Arora et al., 2023), by Gated DeltaNet.

    srwm-smt train --config=formal/mqar --workdir=runs/mqar

Only `paper` has the standard vocabulary of 8,192. docs/results.md compares the cores.
The `cpu` variant takes about 1 minute.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    length, symbols = (128, 4096) if variant == "paper" else (32, 64)
    config = recipes.for_cores("mqar", variant, length=length, symbols=symbols, pairs=8)
    config.model.width = 64
    config.core.update(name="gated_deltanet", layers=2, ff_width=64)
    config.bptt.update(optimizer="muon", learning_rate=1e-2, weight_decay=0.1)
    if variant != "paper":
        recipes.mix_heads(config)
    if variant == "cpu":
        # An SRWM with a second layer settles on guessing among the values shown, and one with
        # narrower heads sometimes confuses keys.
        config.model.width, config.core.layers, config.bptt.steps = 96, 1, 2000
    return config
