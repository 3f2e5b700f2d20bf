"""Turns a text's bytes into the ids of a `tokenizers.Tokenizer`, and ids into text."""

import codecs
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from srwm_smt.data import files, folders, text_files
from srwm_smt.data.sources import Stream
from srwm_smt.data.text_files import MARKER, SEPARATOR
from srwm_smt.errors import InputError, summary

_SEPARATORS = (MARKER, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_PIECE_BYTES, _PIECES_AT_ONCE, _MOST_LEARNED_BYTES = 1 << 14, 64, 1 << 28


class Tokenizer:
    """One of the library's tokenizers, from its JSON, with a token before each document."""

    def __init__(self, json_text: str) -> None:
        self._inner = inner = tokenizers.Tokenizer.from_str(json_text)
        inner.no_truncation()
        inner.no_padding()
        name = next((x for x in _SEPARATORS if inner.token_to_id(x) is not None), MARKER)
        inner.add_special_tokens([name])
        inner.encode_special_tokens = True  # A text that mentions one stays text.
        self.json = json_text
        self.separator: Any = inner.token_to_id(name)
        self.vocabulary = max(inner.get_vocab().values()) + 1

    def _ids(self, stream: np.ndarray) -> Iterator[list[int]]:
        pieces = _pieces(stream)
        while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            texts = [piece or "" for piece in batch]
            encoded = self._inner.encode_batch_fast(texts, add_special_tokens=False)
            yield from (
                x.ids if p else [self.separator] for p, x in zip(batch, encoded, strict=True)
            )

    def encode(self, text: str) -> np.ndarray:
        """As `text_files.encode`."""
        stream = text_files.encode(text).astype(np.uint8)
        return np.fromiter(itertools.chain(*self._ids(stream)), np.int32)

    def decode(self, ids: np.ndarray) -> str:
        """As `text_files.decode`."""
        first, *rest = np.split(ids, np.flatnonzero(ids == self.separator))
        documents = [first.tolist(), *(x[1:].tolist() for x in rest)]
        return f"\n{MARKER}\n".join(self._inner.decode_batch(documents, False))

    def loses_text(self, source: Stream) -> bool:
        """Whether it changes more than the spaces at the start of these bytes."""
        text = text_files.decode(source.targets[:_PIECE_BYTES]).strip("\ufffd")
        return "".join(self.decode(self.encode(text)[1:]).split()) != "".join(text.split())

    def stream(self, split: str, source: Stream) -> Stream:
        """A split of bytes as one of ids, which the cache keeps."""

        def write(path: Path) -> None:
            with path.open("wb") as out:
                out.writelines(np.array(x, np.int32).tobytes() for x in self._ids(source.inputs))
            if path.stat().st_size < 8:
                raise InputError(f"The {split} split has under two tokens. Add more text.")

        recipe = f"ids-1-{split}-{hashlib.sha256(self.json.encode()).hexdigest()}"
        ids = np.memmap(_cached([source], recipe, write), np.int32, "r")
        return Stream(ids[:-1], ids[1:], self.separator)


def _cached(sources: list[Any], recipe: str, write: Callable[[Path], object]) -> Path:
    paths = [Path(x.inputs.filename) for x in sources]
    return folders.cached(paths, f"{recipe}-{[len(x) for x in sources]}", write)


def _pieces(stream: np.ndarray) -> Iterator[str | None]:
    """Short texts that end before a space if they can, and None for each separator."""
    decoder, start = codecs.getincrementaldecoder("utf-8")("ignore"), 0
    while block := stream[start : start + _PIECE_BYTES].tobytes():
        if start + len(block) < len(stream) and (space := block.rfind(b" ")) > 0:
            block = block[:space].rstrip() or block
        start += len(block)
        for i, part in enumerate(block.split(bytes([SEPARATOR]))):
            yield from [None] * (i > 0)
            yield from filter(None, [decoder.decode(part)])


def named(name: str, read: Callable[[], Mapping[str, Stream]]) -> Tokenizer:
    """The tokenizer of `task.tokenizer`. `read` gives the splits' bytes, to learn one from."""
    if name == "chars":
        learned = _cached([*read().values()], "chars-1", functools.partial(_characters, read()))
    elif name.startswith("bpe"):
        if not re.fullmatch(r"bpe:\d{1,6}", name) or int(name[4:]) < 258:
            raise InputError(f"task.tokenizer must be bpe:N, N from 258 to 999999; got {name!r}.")
        train = read()["train"]
        learned = _cached([train], f"{name}-1", functools.partial(_pairs, train, int(name[4:])))
    else:
        return _existing(name)
    return Tokenizer(learned.read_text("utf-8"))


def _existing(name: str) -> Tokenizer:
    try:
        if (path := Path(name).expanduser()).is_dir():
            path /= "tokenizer.json"
        if path.suffix.lower() != ".json":
            return Tokenizer(tokenizers.Tokenizer.from_pretrained(name).to_str())
        folders.check_is_file(path)
        with files.open_text(path) as text:
            return Tokenizer(text.read())
    except Exception as error:  # The library raises plain exceptions.
        raise InputError(
            f"task.tokenizer, {name!r}, cannot be loaded ({summary(error)}). It must be bytes, "
            "chars, bpe:N, a tokenizer.json, or the name of a Hugging Face model that has one."
        ) from None


def _characters(splits: Mapping[str, Stream], path: Path) -> None:
    """Every split's characters, so that no held-out one is scored as unknown."""
    found = {"\ufffd"}
    for piece in filter(None, itertools.chain(*(_pieces(x.inputs) for x in splits.values()))):
        found.update(piece)
    ids = {character: i for i, character in enumerate(sorted(found))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="\ufffd"))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(path))


def _pairs(train: Stream, size: int, path: Path) -> None:
    """Byte-level byte-pair encoding, as GPT-2's."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts = filter(None, _pieces(train.inputs[:_MOST_LEARNED_BYTES]))
    tokenizer.train_from_iterator(texts, size, show_progress=False, special_tokens=[MARKER])
    tokenizer.save(str(path))
