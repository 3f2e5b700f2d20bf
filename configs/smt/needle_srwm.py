"""Retrieval at T = 64 by an SRWM that a teacher's memories train, with gradients cut at 8 steps.

    srwm-smt train --config=smt/needle_srwm --workdir=runs/needle_srwm

docs/results.md has the measured accuracy and time.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.synthetic("needle", length=64, symbols=16, label_noise=0.0)
    config.model.encoder = "one_pass"
    config.core.update(name="srwm", heads=16)
    # The registers find the needle in the same way at every position, so no future is needed.
    config.smt.update(future=1, start_share=1.0)
    config.dmt.update(steps=15_000, learning_rate=3e-4, truncate=8, start_share=1.0)
    if variant == "paper":
        return config

    recipes.shrink(config)
    config.model.update(width=64, memory_tokens=1, head_size=16)
    config.core.update(heads=4, ff_width=64)
    # A uniformity loss fills half of a memory with other inputs, which the core then chases.
    config.smt.update(steps=1500, batch_size=32, splits=0, uniformity_weight=0.0, weight_decay=0.5)
    config.dmt.update(steps=2000, learning_rate=1e-2, warmup_share=0.03, eval_every=250)
    config.bptt.update(steps=3500, batch_size=32, learning_rate=1e-2, eval_every=250)
    return recipes.smoke(config) if variant == "smoke" else config
