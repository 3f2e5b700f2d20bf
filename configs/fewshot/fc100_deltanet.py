"""5-way 5-shot FC100 with DeltaNet."""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"fewshot/fc100:{variant}", {"core.name": "deltanet"})
    if variant == "paper":
        config.core.update(ff_width=2048, dropout=0.0)
        config.vision.dropout = 0.2
    return config
