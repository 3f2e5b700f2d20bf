"""Next-byte prediction on TinyStories with the paper's teacher, which the studies vary."""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.natural("text", variant)
    config.bptt.start_share = 1.0  # On text, half of those are inside a document.
    if variant == "cpu":
        config.task.length = 512
    elif variant == "smoke":
        config.task.length = 128
        config.model.update(width=32, memory_tokens=2, context=4, heads=1)
        config.model.update(encoder_layers=1, updater_layers=1)
        config.smt.update(steps=300, learning_rate=1e-2, eval_every=100)
        config.dmt.update(steps=50, learning_rate=3e-3, rollout=16, eval_every=25)
        config.bptt.update(steps=250, learning_rate=1e-2, rollout=16, eval_every=100)
        config.eval.update(batch_size=128, valid_sequences=128, test_sequences=4096)
    return config
