"""5-way 1-shot Mini-ImageNet with DeltaNet."""

from ml_collections import ConfigDict

from srwm_smt import load_config
from srwm_smt.fewshot import recipes


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"fewshot/miniimagenet_1shot:{variant}", {"core.name": "deltanet"})
    if variant == "paper":
        config.core.update(layers=4, ff_width=2048)
        config.vision.dropout = 0.3
        config.train.update(recipes.constant_rate(1e-4))
    return config
