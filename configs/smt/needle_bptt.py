"""The baseline for smt/needle: its RNN, trained by backpropagation through time.

    srwm-smt train --config=smt/needle_bptt --workdir=runs/needle_bptt

The budget and the rate are in that config's `bptt` section. docs/results.md has more.
"""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    return load_config(f"smt/needle:{variant}", {"method": "bptt"})
