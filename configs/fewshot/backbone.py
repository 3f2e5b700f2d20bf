"""5-way 5-shot learning on a frozen DINOv2's features, of Mini-ImageNet or of your own images.

    srwm-smt train --config=fewshot/backbone --workdir=runs/backbone
    srwm-smt train --config=fewshot/backbone --config.data.path=photos/ --workdir=runs/photos

It downloads 88 MB of weights. They were trained on images of Mini-ImageNet's test classes too.
The `cpu` variant takes about 7 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"fewshot/features:{variant}")
    config.data.name, config.vision.name = "miniimagenet", "dinov2"
    config.images.size = {"smoke": 28, "cpu": 168, "paper": 224}[variant]
    return config
