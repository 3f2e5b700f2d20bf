"""5-way 5-shot FC100 with the SRWM on Res-12."""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"fewshot/fc100:{variant}", {"vision.name": "res12"})
    if variant == "paper":
        config.core.dropout = config.vision.dropout = 0.3
    elif variant == "cpu":  # An image costs thirty times what it does in Conv-4.
        config.pretrain.update(steps=400, batch_size=32, eval_every=0)
    return config
