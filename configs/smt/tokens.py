"""Your own token ids, in a .npy or .bin file.

    srwm-smt train --config=smt/tokens --config.task.path=ids.npy --workdir=runs/tokens

docs/data.md describes the files. The recipe is that of smt/text.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.stored("tokens", variant, 64, length=1024 if variant == "paper" else 512)
    config.eval.batch_size = 4  # A batch's logits number sequences × length × vocabulary.
    return config
