"""A small model for a task that a study registers, and names in its overrides."""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.synthetic("", length=32)
    if variant != "paper":
        recipes.shrink(config)
    return recipes.smoke(config) if variant == "smoke" else config
