"""The splits of a text, for next-byte prediction."""

from pathlib import Path

import numpy as np

from srwm_smt.data import published, tfds
from srwm_smt.data.streams import Stream, divide
from srwm_smt.data.text_files import SEPARATOR, read_tokens
from srwm_smt.errors import InputError

_FEWEST_BYTES = 200


def from_files(path: Path, test_path: Path | None, encoding: str = "") -> dict[str, Stream]:
    """A text file, and perhaps another to test on."""
    tokens = {"train": read_tokens(path, encoding)}
    if test_path:
        tokens["test"] = read_tokens(test_path, encoding)
    return _divide(tokens, path)


def tinystories(data_dir: Path, test_path: Path | None, encoding: str = "") -> dict[str, Stream]:
    """The publisher's validation file is the test set."""
    try:
        train, *own = published.locate("tinystories", data_dir, 1 if test_path else 2)
    except InputError as error:
        raise InputError(f"{error} Or train on your own file with --config.task.path.") from None
    return from_files(train, test_path or own[0], encoding)


def from_tfds(name: str, folder: Path, feature: str, test_path: Path | None) -> dict[str, Stream]:
    """A set of tensorflow-datasets, with those of its own splits that it has."""
    tokens = tfds.text_tokens(name, folder, feature)
    return _divide(tokens | ({"test": read_tokens(test_path)} if test_path else {}), name)


def _divide(tokens: dict[str, np.ndarray], where: object) -> dict[str, Stream]:
    if len(tokens["train"]) < _FEWEST_BYTES:
        raise InputError(
            f"{where} holds {len(tokens['train']) - 1} bytes of text. Training and held-out parts "
            f"need at least {_FEWEST_BYTES}."
        )
    streams = {split: Stream.of_next_tokens(x, SEPARATOR) for split, x in tokens.items()}
    return divide(streams.pop("train"), **streams)
