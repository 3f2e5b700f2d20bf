"""Retrieval of one marked symbol among 16, at T = 32, by SMT then DMT. The quickstart.

    srwm-smt train --config=smt/needle --workdir=runs/needle

docs/results.md has the measured accuracy and time.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import settings


def get_config(variant: str) -> ConfigDict:
    config = settings.defaults()
    config.task.update(name="needle", length=32, symbols=16)
    # References, so that overriding task.length moves these too.
    length = config.task.get_oneway_ref("length")
    config.model.context = length + 0
    config.smt.update(batch_size=32, future=length + 0, splits=0)
    config.dmt.update(rollout=length + 1, label_every=1)
    config.bptt.update(batch_size=32, rollout=length + 0)
    config.eval.update(batch_size=128, valid_sequences=256, test_sequences=4096)
    if variant == "paper":
        config.dtype = "bfloat16"
        return config

    # With narrower heads, the teachers of some seeds never tell two or three symbols apart.
    config.model.update(width=32, memory_tokens=2, heads=2, head_size=64)
    config.model.update(encoder_layers=2, decoder_layers=1, updater_layers=2)
    for phase in (config.smt, config.dmt, config.bptt):
        phase.update(batch_size=64, schedule="cosine", weight_decay=0.1)
    # A sequence has one label, so more sequences teach more than more splits of each.
    config.smt.update(steps=2000, learning_rate=5e-3, splits=1, eval_every=200)
    # Strong decay, given time, frees a teacher that has settled on part of the symbols.
    config.smt.update(weight_decay=0.5, warmup_share=0.05)
    # A heavier dynamics loss merges symbols too. With no uniformity loss, memories can collapse.
    config.smt.update(dynamics_weight=0.03, uniformity_weight=0.0003)
    config.dmt.update(steps=300, batch_size=32, learning_rate=4e-4, warmup_share=0.1)
    # With one-step gradients some seeds still drift. Four steps do not reach the needle.
    config.dmt.update(truncate=4, label_every=4, eval_every=100)
    config.bptt.update(steps=2150, learning_rate=3e-3, eval_every=200)  # As many sequences.
    if variant == "smoke":
        config.model.update(head_size=32, encoder_layers=1, updater_layers=1)
        for phase in (config.smt, config.dmt, config.bptt):
            phase.update(steps=20, batch_size=16, eval_every=10)
        config.eval.update(valid_sequences=128, test_sequences=128)
    return config
