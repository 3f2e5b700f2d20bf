"""What a task is: its sequences, and the parts that join them to a model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.data.rasters import Raster
from srwm_smt.data.sequences import Sequences, Source
from srwm_smt.errors import InputError
from srwm_smt.smt import heads


@dataclasses.dataclass(frozen=True)
class Task:
    """What a model is trained on.

    Attributes:
        source: the sequences.
        embedding: (width, rngs) → a module from inputs [...] to [..., D].
        head: (width, dtype, rngs) → a `Head`.
        encode: a prompt → inputs [T, ...].
        decode: inputs or targets [T, ...] → text.
        answer_length: the tokens with which the model answers a prompt. With 0, targets are
            next inputs, and it continues the prompt instead.
        joint: what stands between a prompt and its continuation.
        prompts: what the report's samples continue. With none, it takes test sequences.
        raster: how a sequence is an image, if it is one.
        yardsticks: held-out sequences → metrics that need no model.
    """

    source: Source
    embedding: Callable[[int, nnx.Rngs], Any]
    head: Callable[[int, DTypeLike, nnx.Rngs], heads.Head]
    encode: Callable[[str], np.ndarray]
    decode: Callable[[np.ndarray], str]
    answer_length: int = 0
    joint: str = " "
    prompts: tuple[str, ...] = ()
    raster: Raster | None = None
    yardsticks: Callable[[Sequences], dict[str, float]] = lambda sequences: {}


def of_tokens(source: Source, vocabulary: int, **more: Any) -> Task:
    """A task on tokens, which unless `more` says otherwise are written as their numbers."""
    written: dict[str, Any] = {"encode": functools.partial(_parse_tokens, vocabulary=vocabulary)}
    written["decode"] = lambda tokens: " ".join(map(str, tokens))
    embedding = functools.partial(heads.token_embedding, vocabulary)
    return Task(source, embedding, functools.partial(heads.TokenHead, vocabulary), **written | more)


def of_vectors(source: Source, moments: heads.Moments) -> Task:
    """A task of predicting the next vector. Semicolons separate the steps of a prompt."""
    return Task(
        source,
        functools.partial(heads.VectorEmbedding, moments),
        functools.partial(heads.GaussianHead, moments),
        encode=functools.partial(_parse_vectors, features=len(moments[0])),
        decode=lambda steps: "; ".join(" ".join(f"{x:.6g}" for x in step) for step in steps),
        joint="; ",
        yardsticks=_last_value,
    )


def _parse_tokens(prompt: str, vocabulary: int) -> np.ndarray:
    words = prompt.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) < vocabulary for word in words):
        raise InputError(
            f"A prompt for this task is numbers from 0 to {vocabulary - 1} with spaces between, "
            f"got {prompt!r}."
        )
    return np.array([int(word) for word in words], np.int32)


def _parse_vectors(prompt: str, features: int) -> np.ndarray:
    steps = [step.split() for step in prompt.replace(",", " ").replace("\n", ";").split(";")]
    try:
        vectors = np.array(list(filter(None, steps)), np.float32)
    except ValueError:
        vectors = np.zeros(0, np.float32)
    if vectors.shape[1:] != (features,) or not np.isfinite(vectors).all():
        raise InputError(
            f"A prompt for this task is steps of {features} numbers, with semicolons between the "
            f"steps, got {prompt!r}."
        )
    return vectors


def _last_value(sequences: Sequences) -> dict[str, float]:
    errors = (sequences.targets - sequences.inputs)[sequences.target_mask]
    return {"last_value_squared_error": float(np.square(errors, dtype=np.float64).mean())}
