"""Next-byte prediction on one long concatenation of documents."""

import dataclasses
import functools
import itertools
from pathlib import Path

import numpy as np

from srwm_smt.data.sequences import Sequences, Window
from srwm_smt.data.text_files import SEPARATOR, read_tokens
from srwm_smt.errors import InputError

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT_BYTES = 10_000_000
_FEWEST_BYTES = 200
# How far to look for a document's beginning near a given position.
_SEARCH_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Text:
    """A `Source` on a text file, which is first read when a batch is needed.

    The last twentieth of the file is for validation. Without a `test_path`, the twentieth
    after that is for testing. Held-out documents are cut into pieces of at most `length`.
    """

    path: Path
    test_path: Path | None
    length: int
    encoding: str = ""
    advice_if_missing: str = ""

    @functools.cached_property
    def streams(self) -> dict[str, np.ndarray]:
        """The tokens of "train", "valid" and "test", each [N] uint8."""
        for path in filter(None, (self.path, self.test_path)):
            if self.advice_if_missing and not path.exists():
                raise InputError(f"{path} does not exist. {self.advice_if_missing}")
        rest = read_tokens(self.path, self.encoding)
        if len(rest) < _FEWEST_BYTES:
            raise InputError(
                f"{self.path} holds {len(rest) - 1} bytes of text. Training and held-out parts "
                f"need at least {_FEWEST_BYTES}."
            )
        size = min(int(len(rest) * _HELD_OUT_SHARE), _MOST_HELD_OUT_BYTES)
        if self.test_path:
            test = read_tokens(self.test_path, self.encoding)
        else:
            rest, test = _split_off(rest, size)
        train, valid = _split_off(rest, size)
        return {"train": train, "valid": valid, "test": test}

    def windows(self, rng: np.random.Generator, at_start: np.ndarray, window: Window) -> Sequences:
        tokens = self.streams["train"]
        offsets = rng.integers(0, len(tokens) - 1, len(at_start))
        # A sequence may begin with a document, as a prompt does, or inside one, as a piece does.
        for row in np.flatnonzero(at_start & (rng.random(len(at_start)) < 0.5)):
            offsets[row] = _next_document(tokens, offsets[row], _SEARCH_BYTES)
        relative = np.arange(-window.before, window.after)
        return _gather(tokens, offsets[:, None] + relative, ~at_start[:, None] | (relative >= 0))

    def held_out(self, split: str, count: int) -> Sequences:
        tokens = self.streams[split]
        documents = np.union1d([0, len(tokens) - 1], np.flatnonzero(tokens == SEPARATOR))
        starts = np.concatenate(
            [np.arange(a, b, self.length) for a, b in itertools.pairwise(documents)]
        )
        lengths = np.diff(starts, append=len(tokens) - 1)
        if 0 < count < len(starts):
            chosen = np.arange(count) * len(starts) // count
            starts, lengths = starts[chosen], lengths[chosen]
        relative = np.arange(self.length)
        return _gather(tokens, starts[:, None] + relative, relative < lengths[:, None])


def _gather(tokens: np.ndarray, positions: np.ndarray, mask: np.ndarray) -> Sequences:
    """The inputs at `positions` [B, T], each with the next token as its target."""
    mask = mask & (positions >= 0) & (positions < len(tokens) - 1)
    positions = positions.clip(0, len(tokens) - 2)
    inputs, targets = (np.asarray(tokens[p], np.int32) for p in (positions, positions + 1))
    return Sequences(inputs, targets, mask, mask)


def _next_document(tokens: np.ndarray, position: int, reach: int) -> int:
    """The first separator within `reach` of `position`, or `position` if there is none."""
    return position + int(np.argmax(tokens[position : position + reach] == SEPARATOR))


def _split_off(tokens: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts about `size` tokens from the end, between documents if a boundary is near."""
    cut = _next_document(tokens, len(tokens) - size, size // 2)
    return tokens[:cut], tokens[cut:]
