"""Retrieval at T = 64 by an SRWM distilled from the teacher, with gradients cut at 8 steps.

    srwm-smt train --config=smt/needle_srwm --workdir=runs/needle_srwm

docs/results.md has the measured accuracy.
The `cpu` variant takes about 9 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.synthetic("needle", length=64, symbols=16, label_noise=0.0)
    config.core.update(name="srwm", heads=16)
    # Only DMT trains this core, so it needs more than the paper's short, gentle schedule.
    config.dmt.update(steps=15_000, learning_rate=3e-4, truncate=8, start_share=1.0)
    if variant == "paper":
        return config

    recipes.shrink(config)
    config.model.update(encoder="one_pass", head_size=16)
    config.core.update(width=64, heads=4, ff_width=64)
    # With the whole future from the start, the teacher of a long sequence stays at chance.
    config.pretrain.update(steps=2000, batch_size=32, learning_rate=5e-3, weight_decay=0.5)
    config.pretrain.update(schedule="cosine", warmup_share=0.05, eval_every=250)
    config.smt.update(steps=600, batch_size=32, learning_rate=2e-3, weight_decay=0.5)
    # A uniformity loss fills half of a memory with other inputs, which the core then chases.
    config.smt.uniformity_weight = 0.0
    config.dmt.update(steps=2500, learning_rate=1e-2, warmup_share=0.03, eval_every=250)
    config.bptt.update(steps=5100, batch_size=32, eval_every=250)
    return recipes.smoke(config) if variant == "smoke" else config
