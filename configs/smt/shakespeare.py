"""Next-character prediction on tiny Shakespeare, with nanoGPT's test set.

    srwm-smt data shakespeare
    srwm-smt train --config=smt/shakespeare --workdir=runs/shakespeare

docs/results.md has the measured loss.
The `cpu` variant takes about 8 minutes on one core.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.text(variant, dataset="shakespeare", tokenizer="chars", length=256)
    config.task.prompt = "ROMEO:"
    return config
