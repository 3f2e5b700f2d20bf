"""Your own real-valued sequences, as floats [N, T, D] in a .npy file.

    srwm-smt train --config=smt/vectors --config.task.path=series.npy --workdir=runs/vectors

docs/data.md describes the file.
The `cpu` variant takes about 2 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.natural("vectors", variant)
    if variant == "paper":
        return config

    config.model.update(width=32, memory_tokens=2, head_size=16)
    config.smt.update(steps=3000, splits=2, future=8, dynamics_weight=1.0)
    config.dmt.update(steps=500, label_every=2, truncate=2)
    config.bptt.steps = 3000
    return recipes.smoke(config) if variant == "smoke" else config
