"""5-way 5-shot Mini-ImageNet with DeltaNet."""

from ml_collections import ConfigDict

from srwm_smt import load_config
from srwm_smt.fewshot import recipes


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"fewshot/miniimagenet:{variant}", {"core.name": "deltanet"})
    if variant == "paper":
        config.core.update(layers=4, dropout=0.0)
        config.vision.dropout = 0.2
        config.train.update(recipes.constant_rate(3e-4))
    return config
