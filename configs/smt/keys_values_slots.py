"""Recalling the value of one of four keys, with a memory token for each key that there can be.

    srwm-smt train --config=smt/keys_values_slots --workdir=runs/slots

docs/results.md has the measured accuracy.
The `cpu` variant takes about 8 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt import load_config
from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"smt/keys_values:{'paper' if variant == 'paper' else 'cpu'}")
    recipes.every_split(config)
    # The memory before the question must hold every pair, so the decoder is asked from there.
    config.pretrain.update(steps=1500, batch_size=32, splits=3, start_share=0.0, target_share=1.0)
    config.pretrain.future = config.smt.future = 2
    config.smt.update(dynamics_weight=0.3, step_weight=1.0, uniformity_weight=0.0)
    config.dmt.sweeps = 0
    if variant == "paper":
        for section in (config.pretrain, config.smt, config.dmt, config.bptt):
            section.learning_rate = 1e-3
        return config

    # With fewer tokens than keys, the teacher learns far more slowly which value is whose.
    config.model.update(memory_tokens=16, heads=2, head_size=16, encoder_layers=1)
    for section, steps in ((config.smt, 1200), (config.dmt, 5000), (config.bptt, 12_000)):
        section.update(steps=steps, batch_size=16, learning_rate=6e-3, eval_every=0)
    config.log_every, config.eval.valid_sequences = 100, 2048
    return recipes.smoke(config) if variant == "smoke" else config
