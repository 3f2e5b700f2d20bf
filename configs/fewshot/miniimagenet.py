"""5-way 5-shot Mini-ImageNet with the SRWM.

    srwm-smt train --config=fewshot/miniimagenet --workdir=runs/miniimagenet

docs/fewshot.md says how the variants differ, and docs/results.md has the measured accuracy.
The `cpu` variant takes about 5 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.fewshot import recipes, settings


def get_config(variant: str) -> ConfigDict:
    config = settings.defaults()
    config.data.update(name="miniimagenet", mirror=True)
    config.vision.dropout = 0.1
    config.core.update(ff_width=2048, dropout=0.1)
    if variant == "paper":
        config.core.radius = 0.0
        return config

    recipes.stage(config)
    config.train.feature_noise = 1.0  # Or the core learns a small set's features by heart.
    return recipes.smoke(config) if variant == "smoke" else config
