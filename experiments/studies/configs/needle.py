"""Retrieval at T = 32, by the paper's method at a small size."""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.synthetic("needle", length=32, symbols=16, label_noise=0.0)
    if variant == "paper":
        return config

    recipes.shrink(config)
    # Strong decay, given time, frees a teacher that has settled on part of the symbols.
    config.smt.weight_decay = 0.5
    # With one-step gradients some seeds still drift. Four steps do not reach the needle.
    config.dmt.update(truncate=4, label_every=4)
    return recipes.smoke(config) if variant == "smoke" else config
