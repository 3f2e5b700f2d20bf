"""Split-MNIST, learned in context by an SRWM that has trained on Omniglot alone.

    srwm-smt train --config=fewshot/split_mnist --workdir=runs/split_mnist

docs/fewshot.md has the protocol.
"""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"fewshot/split_omniglot:{variant}")
    config.episode.update(ways=2, shots=15)
    config.test_data.update(name="mnist", in_order=True)
    return config
