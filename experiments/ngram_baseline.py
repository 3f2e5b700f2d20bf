"""Scores byte n-gram models on the bytes that smt/tinystories tests on, as a yardstick.

    python experiments/ngram_baseline.py --data_dir=DIR

The models use Witten-Bell interpolation, which has nothing to tune.
"""

import numpy as np
from absl import app, flags

from srwm_smt.data import folders
from srwm_smt.data.text import Text

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder that holds tinystories/.")
_LONGEST = 5


def grams(tokens: np.ndarray, order: int) -> np.ndarray:
    """Each byte after the first few, with the `order` − 1 before it, as one number."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, _LONGEST)[:, -order:]
    return windows @ 256 ** np.arange(order - 1, -1, -1)


def occurrences(ordered: np.ndarray, queries: np.ndarray) -> np.ndarray:
    return np.searchsorted(ordered, queries, "right") - np.searchsorted(ordered, queries, "left")


def main(_: list[str]) -> None:
    folder = folders.data_dir(_DATA_DIR.value) / "tinystories"
    streams = Text(folder / "TinyStories-train.txt", folder / "TinyStories-valid.txt", 1).streams
    probability = np.float64(1 / 256)
    for order in range(1, _LONGEST + 1):
        seen, asked = np.sort(grams(streams["train"], order)), grams(streams["test"], order)
        context_count = occurrences(seen >> 8, asked >> 8)
        followers = np.maximum(occurrences(np.unique(seen) >> 8, asked >> 8), 1)
        probability = (occurrences(seen, asked) + followers * probability) / (
            context_count + followers
        )
        print(f"{order}-gram: {-np.log(probability).mean():.3f} nats a byte")


if __name__ == "__main__":
    app.run(main)
