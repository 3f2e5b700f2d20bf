"""Labels one step late, in a stream that switches between Omniglot and Mini-ImageNet.

    srwm-smt train --config=fewshot/delayed --workdir=runs/delayed

docs/fewshot.md says how the variants differ, and docs/results.md has the measured accuracy.
The `cpu` variant takes about 13 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.fewshot import recipes, settings


def get_config(variant: str) -> ConfigDict:
    config = settings.defaults()
    config.protocol = "delayed"
    config.data.update(name="omniglot", rotations=True, invert=True)
    config.second_data.update(name="miniimagenet", mirror=True)
    config.images.standardize = True
    config.episode.update(shots=15, trim=60)
    config.core.ff_width = 256
    # The paper counts batches of 16, two to an update: 1M of them, and 4K between validations.
    config.train.update(steps=500_000, batch_size=32, accumulate=2, eval_every=2_000)
    config.train.update(recipes.constant_rate(3e-4))
    config.eval.update(valid_episodes=1_000, test_episodes=16_000)
    if variant == "paper":
        config.core.radius = 0.0
        return config

    recipes.stage(config)
    config.pretrain.update(steps=2500, eval_every=1250)
    config.episode.update(trim=30, trim_together=False)
    # Without both of these the model settles on counting labels.
    config.curriculum.update(steps=2000, eval_every=500)
    config.train.recall_weight = 1.0
    config.train.update(steps=3000, batch_size=8, accumulate=1, eval_every=500)
    config.eval.update(batch_size=64, valid_episodes=256, test_episodes=2_000)
    return recipes.smoke(config) if variant == "smoke" else config
