"""Recalling the value of one of four keys, with a memory token for each key that there can be.

    srwm-smt train --config=smt/keys_values --workdir=runs/keys_values

It has settings of its own, since the library's recipe does not learn which value is whose.
docs/results.md has the measured accuracy of both.
The `cpu` variant takes about 8 minutes.
"""

from ml_collections import ConfigDict, FieldReference

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    pairs, size = FieldReference(4), FieldReference(1)
    length = (pairs + 1) * size * 2 - 1
    config = recipes.synthetic(
        "keys_values", length=length, symbols=16, pairs=pairs, string_length=size
    )
    if variant == "paper":
        return config

    recipes.shrink(config)
    recipes.every_split(config)
    # With fewer tokens than keys, the teacher learns far more slowly which value is whose.
    config.model.update(memory_tokens=16, head_size=16, encoder_layers=1)
    # The memory before the question must hold every pair, so the decoder is asked from there.
    config.pretrain.update(steps=1500, batch_size=32, splits=3, start_share=0.0, target_share=1.0)
    config.pretrain.future = config.smt.future = 2
    config.smt.update(dynamics_weight=0.3, step_weight=1.0, uniformity_weight=0.0)
    config.dmt.sweeps = 0
    for section, steps in ((config.smt, 1200), (config.dmt, 5000), (config.bptt, 12_000)):
        section.update(steps=steps, batch_size=16, learning_rate=6e-3, eval_every=0)
    config.log_every, config.eval.valid_sequences = 100, 2048
    return recipes.smoke(config) if variant == "smoke" else config
