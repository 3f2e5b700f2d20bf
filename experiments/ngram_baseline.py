"""The test loss of n-gram baselines on a config's data.

    python experiments/ngram_baseline.py --config=smt/mnist --longest=2

The config's data must be one stream with a vocabulary of at most 256. The models use Witten-Bell
interpolation, which needs no tuning. Like the RNN, they see nothing before a test sequence.
"""

import numpy as np
from absl import app, flags

from srwm_smt import load_config, smt

_CONFIG = flags.DEFINE_string("config", "smt/text", "Or smt/mnist, or smt/sketchy.")
_DATA_DIR = flags.DEFINE_string("data_dir", None, "Where data sets are.")
_LONGEST = flags.DEFINE_integer("longest", 5, "The highest order.", lower_bound=1, upper_bound=7)


def grams(inputs: np.ndarray, targets: np.ndarray, order: int) -> np.ndarray:
    """Each target [..., T] with the `order` − 1 inputs up to it, as one number."""
    numbers = targets.astype(np.int64)
    for back in range(order - 1):
        numbers += np.roll(inputs, back, axis=-1).astype(np.int64) << 8 * (back + 1)
    return numbers


def occurrences(ordered: np.ndarray, queries: np.ndarray) -> np.ndarray:
    return np.searchsorted(ordered, queries, "right") - np.searchsorted(ordered, queries, "left")


def main(_: list[str]) -> None:
    config, data_dir = load_config(_CONFIG.value), _DATA_DIR.value
    train = smt.task_sequences(config, "train", data_dir=data_dir)
    test = smt.task_sequences(config, "test", config.eval.test_sequences, data_dir=data_dir)
    stream = train.inputs[train.input_mask], train.targets[train.input_mask]
    probability = np.full(test.targets.shape, 1 / 256)
    for order in range(1, _LONGEST.value + 1):
        seen = np.sort(grams(*stream, order))
        asked = grams(test.inputs, test.targets, order)
        context_count = occurrences(seen >> 8, asked >> 8)
        followers = np.maximum(occurrences(np.unique(seen) >> 8, asked >> 8), 1)
        mixed = (occurrences(seen, asked) + followers * probability) / (context_count + followers)
        probability = np.where(np.arange(asked.shape[1]) >= order - 2, mixed, probability)
        print(f"{order}-gram: {-np.log(probability[test.target_mask]).mean():.3f} nats per token")


if __name__ == "__main__":
    app.run(main)
