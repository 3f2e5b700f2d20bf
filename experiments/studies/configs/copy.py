"""Reversed copying at T = 16, by the paper's method at a small size."""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.synthetic("copy", length=16, symbols=16, reverse=True)
    if variant == "paper":
        return config

    recipes.shrink(config)
    config.model.update(width=64, memory_tokens=4, heads=4, head_size=32, decoder_layers=2)
    config.smt.update(steps=4500, learning_rate=3e-3, weight_decay=0.2, dynamics_weight=0.1)
    config.smt.eval_every = 500
    config.dmt.update(steps=600, learning_rate=1e-3, truncate=4, label_every=2, eval_every=300)
    return recipes.smoke(config) if variant == "smoke" else config
