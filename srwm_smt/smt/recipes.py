"""What the bundled configs of generated tasks share."""

from typing import Any

from ml_collections import ConfigDict

from srwm_smt.smt import settings


def synthetic(name: str, **task: Any) -> ConfigDict:
    """The paper's settings for a generated task: every window spans a whole sequence."""
    config = settings.defaults()
    config.dtype = "bfloat16"
    config.task.update(name=name, **task)
    # References, so that overriding task.length moves these too.
    length = config.task.get_oneway_ref("length")
    config.model.context = length + 0
    config.smt.update(batch_size=32, future=length + 0, splits=0)
    config.dmt.update(rollout=length + 1, label_every=1)
    config.bptt.update(batch_size=32, rollout=length + 0)
    config.eval.update(batch_size=128, valid_sequences=256, test_sequences=4096)
    return config


def shrink(config: ConfigDict) -> None:
    """Sets the sizes and budgets from which each task's `:cpu` variant starts."""
    config.dtype = "float32"
    # With narrower heads, the teachers of some seeds never tell two or three symbols apart.
    config.model.update(width=32, memory_tokens=2, heads=2, head_size=64)
    config.model.update(encoder_layers=2, decoder_layers=1, updater_layers=2)
    for phase in (config.smt, config.dmt, config.bptt):
        phase.update(batch_size=64, schedule="cosine", weight_decay=0.1)
    # More sequences teach more than more splits of each.
    config.smt.update(steps=2000, learning_rate=5e-3, splits=1, warmup_share=0.05, eval_every=200)
    # A heavier dynamics loss merges symbols. With no uniformity loss, memories can collapse.
    config.smt.update(dynamics_weight=0.03, uniformity_weight=0.0003)
    config.dmt.update(
        steps=300, batch_size=32, learning_rate=4e-4, warmup_share=0.1, eval_every=100
    )
    config.bptt.update(steps=2150, learning_rate=3e-3, eval_every=200)  # As many sequences.


def smoke(config: ConfigDict) -> ConfigDict:
    """Shrinks a small `config` to seconds, and returns it."""
    config.model.update(head_size=32, encoder_layers=1, updater_layers=1)
    for phase in (config.smt, config.dmt, config.bptt):
        phase.update(steps=20, batch_size=16, eval_every=10)
    config.eval.update(valid_sequences=128, test_sequences=128)
    return config
