"""Next-token prediction on text."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from srwm_smt.data import overlap, published, text_files, tfds
from srwm_smt.data.sources import Source, Stream, divide
from srwm_smt.data.text_files import SEPARATOR, read_tokens
from srwm_smt.errors import InputError
from srwm_smt.run_folder import TOKENIZER_FILE
from srwm_smt.tasks.kinds import Ids
from srwm_smt.tasks.task import REPORT_LENGTH, Context, Deployed, Files, Task

_FEWEST_BYTES = 200
_REPORT_TEMPERATURE = 0.8


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Writing(Task):
    """`codec` has `encode` and `decode`, and `prompt` is what the report's samples continue."""

    codec: Any
    prompt: str
    tokens_per_byte: Callable[[str], float] = lambda split: 1

    def metrics(self, model: Deployed, split: str, count: int, loss: float) -> dict[str, float]:
        ratio = self.tokens_per_byte(split)
        return {"bits_per_byte": loss / math.log(2) * ratio} if ratio else {}

    def sample(self, model: Deployed, prompt: str, length: int, **options: Any) -> str:
        read, decode = self.codec.encode(prompt), self.codec.decode
        drawn = model.generate(read[None], length, **options)[0]
        # Decoded together, since a tokenizer may drop the space that starts a text.
        return prompt + decode(np.concatenate([read, drawn]))[len(decode(read)) :]

    def for_report(self, model: Deployed) -> list[dict[str, Any]]:
        sample = functools.partial(self.sample, model, temperature=_REPORT_TEMPERATURE)
        return [
            {"prompt": prompt, "output": sample(prompt, REPORT_LENGTH, seed=seed)[len(prompt) :]}
            for seed, prompt in enumerate((self.prompt, self.prompt, ""))
        ]


class Text(Files):
    """A set of tensorflow-datasets, else the text at `path`, else a published one."""

    encoding: str = ""
    """A Python codec name such as `cp1251`, for all files. Empty detects each file's."""
    dataset: str = ""
    """`shakespeare`, for an empty `path`. Or a text set of tensorflow-datasets, as `tfds:NAME`;
    `path` is then its folder."""
    feature: str = ""
    """Which field or column holds the text, in such a set or in JSONL, Parquet or CSV."""
    tokenizer: str = "bytes"
    """`bytes`, `chars`, `bpe:N` (learned), a `tokenizer.json`, or a Hugging Face model's name."""
    prompt: str = "Once upon a time"
    """What the report's samples continue."""

    def build(self, context: Context) -> Task:
        read = functools.cache(lambda: self.streams(context.data_dir))
        if self.tokenizer == "bytes":
            source, ids = Source(read, self.length), Ids(256)
            return _Writing(source, ids, ids, codec=text_files, prompt=self.prompt)

        from srwm_smt.data import tokenizers  # Imported late, to keep other runs quick to start.

        saved = (context.kept or {}).get(TOKENIZER_FILE)
        codec = tokenizers.Tokenizer(saved) if saved else tokenizers.named(self.tokenizer, read)
        parts = functools.cache(lambda: {k: codec.stream(k, x) for k, x in read().items()})

        @functools.cache
        def tokens_per_byte(split: str) -> float:
            """0 for a tokenizer that lowers case or drops characters: it would seem to compress."""
            own = read()[split]
            return 0 if codec.loses_text(own) else (len(parts()[split]) + 1) / len(own)

        ids, kept = Ids(codec.vocabulary), {TOKENIZER_FILE: codec.json}
        more: dict[str, Any] = {"prompt": self.prompt, "tokens_per_byte": tokens_per_byte}
        return _Writing(Source(parts, self.length), ids, ids, kept=kept, codec=codec, **more)

    def encodings(self) -> dict[str, str]:
        paths = [x for split, x in self.paths().items() if split != "train" or not self.dataset]
        return {str(x): self.encoding or text_files.detect_encoding(x) for x in paths}

    def streams(self, data_dir: Path) -> dict[str, Stream]:
        """The bytes of each split. One that nothing gives is cut from the end of the first."""
        paths: dict[str, Any] = self.paths()
        feature, as_given, tokens = self.feature, self.as_given, dict[str, Any]()
        if self.dataset not in ("", "shakespeare"):  # Which keeps its own held-out splits.
            folder = paths.pop("train", None) or tfds.home(data_dir)
            tokens, feature = tfds.text_tokens(self.dataset, folder, feature), ""
        elif self.dataset and not self.path:
            tokens = _shakespeare(data_dir)
        elif not self.path:
            paths, as_given = _tinystories(data_dir, paths) | paths, as_given or not paths
        tokens |= {split: read_tokens(x, self.encoding, feature) for split, x in paths.items()}
        paths = {"train": self.dataset} | paths
        if not as_given:  # A publisher's own held-out splits stay as they are.
            own = {split: x for split, x in tokens.items() if split in paths}
            tokens |= overlap.apart(own, paths, SEPARATOR, [Path(x.filename) for x in own.values()])
        if len(tokens["train"]) < _FEWEST_BYTES:
            raise InputError(
                f"{paths['train']} holds {len(tokens['train']) - 1} bytes of text. The training, "
                f"validation and test splits need at least {_FEWEST_BYTES}."
            )
        streams = {split: Stream(x[:-1], x[1:], SEPARATOR) for split, x in tokens.items()}
        return divide(streams.pop("train"), **streams)


def _tinystories(data_dir: Path, named: dict[str, Path]) -> dict[str, Path]:
    """The publisher's validation file is the test set."""
    try:
        files = published.locate("tinystories", data_dir, 1 if "test" in named else 2)
    except InputError as error:
        raise InputError(f"{error} Or train on your own file with --config.task.path.") from None
    return dict(zip(("train", "test"), files, strict=False))


def _shakespeare(data_dir: Path) -> dict[str, np.ndarray]:
    """Tiny Shakespeare. Its last tenth, which nanoGPT scores, is the test set.

    Its beginning validates, so that training keeps the start of the play in which the test begins.
    """
    tokens = read_tokens(published.locate("shakespeare", data_dir)[0])
    first, last = len(tokens) * 3 // 100, (len(tokens) - 1) * 9 // 10
    return {"valid": tokens[: first + 1], "train": tokens[first : last + 1], "test": tokens[last:]}
