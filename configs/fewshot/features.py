"""5-way 5-shot learning with the SRWM on your own table of features.

    srwm-smt train --config=fewshot/features --config.data.path=own.parquet --workdir=runs/own

docs/fewshot.md describes the table.
The `cpu` variant takes about 3 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.fewshot import recipes, settings


def get_config(variant: str) -> ConfigDict:
    config = settings.defaults()
    config.vision.name = "none"
    config.model.update(label_scale=5.0, unit_features=True)
    config.train.feature_flips = True
    if variant == "paper":
        config.core.radius = 0.0
        return config

    recipes.stage(config)
    config.pretrain.steps = 0
    config.eval.test_episodes = 16_000
    if variant == "smoke":
        return recipes.smoke(config)

    # Embeddings have hundreds of features, so width matters more than depth.
    config.model.width = 256
    config.core.update(layers=1, heads=16, ff_width=64)
    config.episode.queries = 10
    config.train.update(steps=3000, eval_every=500)
    return config
