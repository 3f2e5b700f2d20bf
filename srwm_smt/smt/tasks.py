"""A task: its sequences, and the parts that join them to a model."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.data import synthetic, text_files
from srwm_smt.data.sequences import Sequences, Source
from srwm_smt.data.text import Text
from srwm_smt.errors import InputError
from srwm_smt.nn.basic import linear
from srwm_smt.registry import Registry

_GET_STORIES = (
    "`srwm-smt data tinystories` downloads it. Or choose another data folder with --data_dir, "
    "or train on your own file with --config.task.path."
)


class Head(nnx.Module):
    """Turns features into predictions, scores those, and samples from them."""

    @abc.abstractmethod
    def __call__(self, features: jax.Array) -> jax.Array:
        """[..., D] → float32 predictions [..., ·]."""

    @abc.abstractmethod
    def scores(self, predictions: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        """A "loss", and any other figures, for each position [...]."""

    @abc.abstractmethod
    def sample(
        self, predictions: jax.Array, key: jax.Array, temperature: jax.Array, top_k: int
    ) -> jax.Array:
        """Draws the next input from `predictions` [B, ·]."""


class TokenHead(Head):
    """Logits over a vocabulary, with cross-entropy in nats."""

    def __init__(self, vocabulary: int, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.linear = linear(width, vocabulary, dtype=dtype, rngs=rngs)

    def __call__(self, features: jax.Array) -> jax.Array:
        return self.linear(features).astype(jnp.float32)

    def scores(self, predictions: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        return {
            "loss": optax.softmax_cross_entropy_with_integer_labels(predictions, targets),
            "accuracy": (predictions.argmax(-1) == targets).astype(jnp.float32),
        }

    def sample(
        self, predictions: jax.Array, key: jax.Array, temperature: jax.Array, top_k: int
    ) -> jax.Array:
        logits = predictions
        if 0 < top_k < logits.shape[-1]:
            logits = jnp.where(logits >= jax.lax.top_k(logits, top_k)[0][:, -1:], logits, -jnp.inf)
        # Gumbel-max with the noise scaled, not the logits, so that temperature 0 is greedy.
        noise = jax.random.gumbel(key, logits.shape)
        return (logits + temperature * noise).argmax(-1).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class Task:
    """What a model is trained on.

    Attributes:
        source: the sequences.
        embedding: (width, rngs) → a module from inputs [...] to [..., D].
        head: (width, dtype, rngs) → a `Head`.
        encode: a prompt → inputs [T, ...].
        decode: inputs or targets [T, ...] → text.
        prompts: what the report's samples continue. With none, targets are not next inputs,
            so the model answers a prompt and does not continue it.
        answer_length: the tokens in such an answer.
    """

    source: Source
    embedding: Callable[[int, nnx.Rngs], Any]
    head: Callable[[int, DTypeLike, nnx.Rngs], Head]
    encode: Callable[[str], np.ndarray]
    decode: Callable[[np.ndarray], str]
    prompts: tuple[str, ...] = ()
    answer_length: int = 1


def _token_task(source: Source, vocabulary: int, **text_form: Any) -> Task:
    def embedding(width: int, rngs: nnx.Rngs) -> nnx.Embed:
        return nnx.Embed(vocabulary, width, embedding_init=nnx.initializers.normal(1.0), rngs=rngs)

    return Task(source, embedding, functools.partial(TokenHead, vocabulary), **text_form)


def _parse_symbols(prompt: str, symbols: int) -> np.ndarray:
    words = prompt.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) <= symbols for word in words):
        raise InputError(
            f"A prompt for this task is numbers from 0 to {symbols} with spaces between, "
            f"got {prompt!r}."
        )
    return np.array([int(word) for word in words], np.int32)


def _generated(
    generate: Callable[..., Sequences],
    vocabulary: Callable[[int], int],
    answer_length: Callable[[dict[str, Any]], int] = lambda settings: 1,
) -> Callable[..., Task]:
    """The factory of a generated task, whose `vocabulary` depends on its number of symbols."""

    def task(*, name: str, data_dir: Path, **settings: Any) -> Task:
        try:
            inspect.signature(generate).bind(None, 1, **settings)
        except TypeError as error:
            raise InputError(f"The fields of the task {name!r} do not fit it: {error}.") from None
        size = vocabulary(settings.get("symbols", 0))
        return _token_task(
            synthetic.Generated(functools.partial(generate, **settings)),
            max(size, 1),
            encode=functools.partial(_parse_symbols, symbols=size - 1),
            decode=lambda tokens: " ".join(map(str, tokens)),
            answer_length=answer_length(settings),
        )

    return task


def text(
    *, data_dir: Path, path: str, test_path: str, encoding: str, length: int, prompt: str
) -> Task:
    """Next-byte prediction on the file at `path`, or on TinyStories if there is none."""
    test_file = Path(test_path) if test_path else None
    if path:
        source = Text(Path(path), test_file, length, encoding)
    else:
        folder = data_dir / "tinystories"
        test_file = test_file or folder / "TinyStories-valid.txt"
        source = Text(folder / "TinyStories-train.txt", test_file, length, encoding, _GET_STORIES)
    return _token_task(
        source,
        256,
        encode=text_files.encode,
        decode=text_files.decode,
        prompts=(prompt, prompt, ""),
    )


TASKS = Registry[Task](
    "task",
    {
        "needle": _generated(synthetic.needle, lambda n: n + 1),
        "copy": _generated(synthetic.copy, lambda n: n + 1, lambda x: x["length"] // 2),
        "stack": _generated(synthetic.stack, lambda n: n + 1),
        "keys_values": _generated(
            synthetic.keys_values, lambda n: 2 * n + 1, lambda x: x["string_length"]
        ),
        "modular": _generated(synthetic.modular, lambda n: n),
        "parity": _generated(synthetic.parity, lambda n: 2),
        "text": text,
    },
)
