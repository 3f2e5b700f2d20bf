"""Next-byte prediction on TinyStories, or on your own text, by SMT then DMT.

    srwm-smt train --config=smt/tinystories --workdir=runs/stories
    srwm-smt train --config=smt/tinystories --config.task.path=book.txt --workdir=runs/book

docs/results.md has the measured loss and time.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import settings


def get_config(variant: str) -> ConfigDict:
    config = settings.defaults()
    config.task.update(name="text", path="", test_path="", encoding="", prompt="Once upon a time")
    config.eval.test_sequences = 2048
    if variant == "paper":
        config.dtype = "bfloat16"
        return config

    config.task.length = 512
    config.model.update(width=64, memory_tokens=4, context=16, heads=2, head_size=32)
    config.model.update(encoder_layers=2, decoder_layers=1, updater_layers=2)
    for phase in (config.smt, config.dmt, config.bptt):
        phase.update(batch_size=32, schedule="cosine")
    config.smt.update(steps=12_000, learning_rate=3e-3, splits=4, future=4, eval_every=1000)
    config.dmt.update(steps=1000, learning_rate=1e-3, rollout=32, label_every=1, eval_every=250)
    # As many input bytes as SMT and DMT read together.
    config.bptt.update(steps=9700, learning_rate=3e-3, rollout=32, eval_every=1000)
    config.eval.valid_sequences = 64
    if variant == "smoke":
        config.task.length = 128
        config.model.update(width=32, memory_tokens=2, context=4, heads=1)
        config.model.update(encoder_layers=1, updater_layers=1)
        config.smt.update(steps=300, learning_rate=1e-2, eval_every=100)
        config.dmt.update(steps=50, learning_rate=3e-3, rollout=16, eval_every=25)
        config.bptt.update(steps=250, learning_rate=1e-2, rollout=16, eval_every=100)
        config.eval.update(batch_size=128, valid_sequences=128, test_sequences=4096)
    return config
