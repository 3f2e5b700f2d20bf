"""Modular arithmetic from eight examples, by the paper's method at a small size."""

from ml_collections import ConfigDict, FieldReference

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    examples = FieldReference(8)
    config = recipes.synthetic(
        "modular", length=examples * 2 - 1, symbols=16, examples=examples, difficulty=0.5
    )
    if variant == "paper":
        return config

    recipes.shrink(config)
    config.model.update(width=64, memory_tokens=4, heads=4, head_size=16, decoder_layers=2)
    config.smt.update(steps=3500, learning_rate=2e-3, eval_every=500)
    config.dmt.update(learning_rate=1e-3, eval_every=300)
    return recipes.smoke(config) if variant == "smoke" else config
