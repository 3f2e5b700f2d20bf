"""TinyStories, or your own text, by SMT on every split and then DMT. It beats smt/tinystories.

    srwm-smt train --config=smt/stories --workdir=runs/stories
    srwm-smt train --config=smt/stories --config.task.path=book.txt --workdir=runs/book

docs/results.md has the measured loss.
The `cpu` variant takes about 15 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.text(variant, length=1024 if variant == "paper" else 512)
    if variant == "cpu":
        config.smt.steps, config.dmt.steps = 3000, 500
    return config
