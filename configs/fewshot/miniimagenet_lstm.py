"""5-way 5-shot Mini-ImageNet with an LSTM. The paper ran one shot with the same settings."""

from ml_collections import ConfigDict

from srwm_smt import load_config
from srwm_smt.fewshot import recipes


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"fewshot/miniimagenet:{variant}", {"core.name": "lstm"})
    if variant == "paper":
        config.model.width = 1024
        config.core.update(layers=1, dropout=0.0)
        config.train.update(recipes.constant_rate(3e-4), steps=1_200_000)
    return config
