"""5-way 1-shot Mini-ImageNet with the SRWM."""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"fewshot/miniimagenet:{variant}", {"episode.shots": 1})
    if variant == "paper":
        config.core.ff_width = 1024
    return config
