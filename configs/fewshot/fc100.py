"""5-way 5-shot FC100 with the SRWM.

    srwm-smt train --config=fewshot/fc100 --workdir=runs/fc100

docs/fewshot.md says how the variants differ, and docs/results.md has the measured accuracy.
The `cpu` variant takes about 5 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"fewshot/miniimagenet:{variant}", {"data.name": "fc100"})
    if variant == "paper":
        config.images.size = 32
        config.core.ff_width = 1024
    return config
