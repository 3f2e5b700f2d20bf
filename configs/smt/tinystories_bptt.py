"""The baseline for smt/tinystories: its RNN, trained by backpropagation through time.

    srwm-smt train --config=smt/tinystories_bptt --workdir=runs/tinystories_bptt

The budget and the rate are in that config's `bptt` section. docs/results.md has the figures.
The `cpu` variant takes about 17 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    return load_config(f"smt/tinystories:{variant}", {"method": "bptt"})
