"""Your own token ids, in a .npy or .bin file.

    srwm-smt train --config=smt/tokens --config.task.path=ids.npy --workdir=runs/tokens

docs/data.md describes the files. The recipe is that of smt/text.
"""

from ml_collections import ConfigDict

from srwm_smt import load_config
from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"smt/text:{variant}").unlock()
    task = recipes.natural("tokens", variant).task
    task.length = config.task.get_ref("length")  # The sizes of evaluation follow it.
    config.task = task
    config.bptt.start_share = 0.05  # For `:paper` too, or it would see only a long row's start.
    config.eval.batch_size = 4  # A batch's logits number sequences × length × vocabulary.
    return config
