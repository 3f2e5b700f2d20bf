"""TinyStories, or your own text, by SMT on every split and then DMT. It beats smt/tinystories.

    srwm-smt train --config=smt/stories --workdir=runs/stories
    srwm-smt train --config=smt/stories --config.task.path=book.txt --workdir=runs/book

docs/results.md has the measured loss.
The `cpu` variant takes about 12 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.text(variant, length=1024 if variant == "paper" else 512)
    # Half of the windows at a start open a story, and those few would be learned by heart.
    config.smt.start_share = config.bptt.start_share = 0.05
    config.dmt.start_share = 0.25
    if variant == "cpu":  # Drift builds up over more steps than a short rollout has.
        config.dmt.update(steps=600, batch_size=8, rollout=128, truncate=16, sweeps=0)
    return config
