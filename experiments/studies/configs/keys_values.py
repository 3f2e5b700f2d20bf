"""Keys and values with the settings from which the other generated tasks start."""

from ml_collections import ConfigDict, FieldReference

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    pairs, size = FieldReference(4), FieldReference(1)
    length = (pairs + 1) * size * 2 - 1
    config = recipes.synthetic(
        "keys_values", length=length, symbols=16, pairs=pairs, string_length=size
    )
    if variant != "paper":
        recipes.shrink(config)
    return recipes.smoke(config) if variant == "smoke" else config
