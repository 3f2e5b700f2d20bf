"""MNIST pixel by pixel, by the paper's method at a small size."""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes

_SIDE = 28


def get_config(variant: str) -> ConfigDict:
    config = recipes.natural("mnist", variant, length=_SIDE * _SIDE)
    if variant == "paper":
        return config

    # A context reaches the row above, and a future the token below, so the memory holds a row.
    config.model.update(context=_SIDE + 4, heads=4, head_size=16)
    config.smt.update(steps=6000, splits=1, future=_SIDE, eval_every=2000)
    config.dmt.update(steps=400, batch_size=16, rollout=64, label_every=4, truncate=4)
    config.dmt.eval_every = 200
    config.bptt.update(steps=6500, rollout=64, eval_every=2000)
    config.eval.update(batch_size=16, valid_sequences=32, test_sequences=256)
    return recipes.smoke(config) if variant == "smoke" else config
