"""What a task is: its sequences, and the parts that join them to a model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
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
        form: what inputs and targets are, as the fields of the task "data" say it.
        whole_sequences: whether "accuracy" counts only sequences whose every target is right.
        tokens_per_byte: of a split, if the task is text.
        kept: the text of each file that a run must keep, by name.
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
    form: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    whole_sequences: bool = False
    tokens_per_byte: Callable[[str], float] | None = None
    kept: Mapping[str, str] = dataclasses.field(default_factory=dict)


def of_tokens(source: Source, vocabulary: int, **more: Any) -> Task:
    """A task on tokens, which unless `more` says otherwise are written as their numbers."""
    targets_per = "step" if more.get("answer_length") else "next"
    form = {"vocabulary": vocabulary, "classes": vocabulary, "targets_per": targets_per}
    return dataclasses.replace(of_form(source, form), **more)


def of_vectors(source: Source, **units: Sequence[float]) -> Task:
    """A task of predicting the next vector, given its `mean`, `deviation` and `origin`."""
    of_targets = {f"target_{name}": x for name, x in units.items()}
    return of_form(
        source, {"vocabulary": 0, "classes": 0, "targets_per": "next"} | units | of_targets
    )


def of_form(source: Source, form: Mapping[str, Any]) -> Task:
    """A task on ids or real vectors, with either as targets. Semicolons separate real steps."""

    def moments(prefix: str) -> heads.Moments:
        return tuple(form[f"{prefix}mean"]), tuple(form[f"{prefix}deviation"])

    def refuse(prompt: str) -> np.ndarray:
        raise InputError("This run's predictions are not further inputs. Call Run.predict.")

    ids, classes, continues = form["vocabulary"], form["classes"], form["targets_per"] == "next"
    parse = functools.partial(_parse_tokens if ids else _parse_vectors, form=form)
    return Task(
        source,
        functools.partial(heads.token_embedding, ids)
        if ids
        else functools.partial(heads.VectorEmbedding, moments("")),
        functools.partial(heads.TokenHead, classes)
        if classes
        else functools.partial(heads.GaussianHead, moments("target_")),
        encode=parse if continues or (ids and classes) else refuse,
        decode=functools.partial(written, origin=form.get("origin")),
        answer_length=0 if continues else form.get("answer_length", 1),
        joint=" " if ids else "; ",
        yardsticks=_last_value if continues and not ids else lambda sequences: {},
        form=form,
    )


def written(steps: np.ndarray, origin: Sequence[float] | None) -> str:
    """Ids [T], or vectors [T, F] that have lost their `origin`, as text."""
    if np.ndim(steps) == 1:
        return " ".join(map(str, steps))
    steps, digits = steps + np.array(origin or 0), 15 if origin else 6
    return "; ".join(" ".join(f"{x:.{digits}g}" for x in step) for step in steps)


def _parse_tokens(prompt: str, form: Mapping[str, Any]) -> np.ndarray:
    words, vocabulary = prompt.replace(",", " ").split(), form["vocabulary"]
    if not words or not all(word.isdecimal() and int(word) < vocabulary for word in words):
        raise InputError(
            f"A prompt for this task is numbers from 0 to {vocabulary - 1} with spaces between, "
            f"got {prompt!r}."
        )
    return np.array([int(word) for word in words], np.int32)


def _parse_vectors(prompt: str, form: Mapping[str, Any]) -> np.ndarray:
    features = len(form["mean"])
    steps = [step.split() for step in prompt.replace(",", " ").replace("\n", ";").split(";")]
    try:
        vectors = np.array(list(filter(None, steps)), float)
    except ValueError:
        vectors = np.zeros(0, np.float32)
    if vectors.shape[1:] != (features,) or not (abs(vectors) < 3e38).all():
        raise InputError(
            f"A prompt for this task is steps of {features} numbers, with semicolons between the "
            f"steps, got {prompt!r}."
        )
    return (vectors - np.array(form["origin"] or 0)).astype(np.float32)


def unscored(sequences: Sequences) -> dict[str, float]:
    """How many steps' targets are negative or NaN, and so left out."""
    return {"unscored": int((sequences.input_mask & ~sequences.target_mask).sum())}


def _last_value(sequences: Sequences) -> dict[str, float]:
    errors = (sequences.targets - sequences.inputs)[sequences.target_mask]
    return {"last_value_squared_error": float(np.square(errors, dtype=np.float64).mean())}
