"""A stack at T = 16, by the paper's method at a small size."""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.synthetic("stack", length=16, symbols=4, depth=10)
    if variant == "paper":
        return config

    recipes.shrink(config)
    config.model.update(memory_tokens=4, head_size=32, decoder_layers=2)
    config.smt.update(steps=3500, eval_every=500)
    config.dmt.update(steps=600, learning_rate=1e-3, truncate=4, label_every=2, eval_every=300)
    return recipes.smoke(config) if variant == "smoke" else config
