"""Your own token ids, in a .npy or .bin file.

    srwm-smt train --config=smt/tokens --config.task.path=ids.npy --workdir=runs/tokens

docs/data.md describes the files. The sizes are those of smt/tinystories.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.natural("tokens", variant, length=512)
    # A batch's logits number sequences × length × vocabulary.
    config.eval.update(batch_size=4, test_sequences=512)
    return recipes.smoke(config) if variant == "smoke" else config
