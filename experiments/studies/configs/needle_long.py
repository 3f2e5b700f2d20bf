"""Retrieval at T = 256 by the one-pass Transformer, with DMT on short rollouts and no BPTT."""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.synthetic("needle", length=256, symbols=16, label_noise=0.0)
    if variant == "paper":
        return config

    recipes.shrink(config)
    recipes.every_split(config)
    config.model.update(memory_tokens=1, head_size=16, encoder_layers=1, updater="mlp")
    # A sequence has one target. The memory there costs a fiftieth of them all, so it learns first.
    config.pretrain.update(steps=500, batch_size=128, splits=1, start_share=0.0, target_share=1.0)
    config.smt.update(steps=300, batch_size=16, learning_rate=5e-3, eval_every=0)
    config.smt.update(far_splits=1, dynamics_weight=0.3, uniformity_weight=0.0)
    config.dmt.update(steps=1000, batch_size=16, learning_rate=6e-3, block=32, eval_every=0)
    config.bptt.update(steps=4000, batch_size=16, eval_every=1000)
    config.eval.test_sequences = 1024
    return recipes.smoke(config) if variant == "smoke" else config
