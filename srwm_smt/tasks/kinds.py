"""What one step's input or target is: an id, or a vector of real numbers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from srwm_smt.errors import InputError, check_ids, check_vectors

# Inputs are in other units if this share of them lies this many spans beyond those of training.
_FAR_SHARE, _FAR_SPANS = 0.02, 20


@dataclasses.dataclass(frozen=True)
class Ids:
    """Whole numbers below `count`. Each stands for one of `labels`, if there are any."""

    count: int
    labels: Sequence[Any] = ()
    joint = " "

    def fitted(self, x: np.ndarray, side: str, where: str) -> np.ndarray:
        """A sequence's "input" or "target" as the model takes it, int32 [T]."""
        if x.ndim > 1:
            raise InputError(
                f"{where} has {x.shape[1]} real values as an {side}, and the model takes one id."
            )
        if x.max() >= self.count:
            field = "vocabulary" if side == "input" else "classes"
            raise InputError(f"{where} has the id {x.max()}, and task.{field} is {self.count}.")
        return x.astype(np.int32)

    def check_units(self, inputs: Sequence[np.ndarray], where: str) -> None:
        """Ids have none."""

    def step(self, x: np.ndarray) -> np.ndarray:
        """A user's inputs [B] for one step, checked."""
        check_vectors("An input", x, ())
        check_ids("An input", x, self.count)
        return x

    def parsed(self, prompt: str) -> np.ndarray:
        """Text → [T]."""
        words = prompt.replace(",", " ").split()
        if not words or not all(word.isdecimal() and int(word) < self.count for word in words):
            raise InputError(
                f"A prompt for this task is numbers from 0 to {self.count - 1} with spaces "
                f"between, got {prompt!r}."
            )
        return np.array([int(word) for word in words], np.int32)

    def restored(self, ids: np.ndarray) -> np.ndarray:
        """The user's labels. An id of −1, past a sequence's end, gives a value that is no label."""
        if not self.labels:
            return ids
        if not (ids < 0).any():
            return np.array(self.labels)[ids]
        absent = "" if isinstance(self.labels[0], str) else min(0, *self.labels) - 1
        return np.array([*self.labels, absent])[ids]

    def written(self, steps: np.ndarray) -> str:
        """[T] → text."""
        return self.joint.join(map(str, self.restored(steps)))


@dataclasses.dataclass(frozen=True)
class Reals:
    """Vectors [F], with the config's fields of these names. A model sees them less `origin`."""

    mean: Sequence[float]
    deviation: Sequence[float]
    origin: Sequence[float] = ()
    limits: Sequence[float] = ()
    joint = "; "

    def fitted(self, x: np.ndarray, side: str, where: str) -> np.ndarray:
        """A sequence's "input" or "target" as the model takes it, float32 [T, F]."""
        x = x[:, None] if x.ndim == 1 == len(self.mean) else x
        if x.shape[1:] != (len(self.mean),):
            found = f"{x.shape[1]} real values" if x.ndim > 1 else "one id"
            raise InputError(
                f"{where} has {found} as an {side}, and the model takes {len(self.mean)} real "
                "values."
            )
        x = x - np.array(self.origin or 0)
        if (np.abs(x) > np.float64(np.finfo(np.float32).max)).any():
            raise InputError(f"{where} has a value that is infinite in float32.")
        return x.astype(np.float32)

    def check_units(self, inputs: Sequence[np.ndarray], where: str) -> None:
        """Raises if `fitted` inputs are plainly in other units than training's, as pixels are."""
        if not self.limits:
            return
        (low, high), x = self.limits, np.concatenate([np.ravel(x) for x in inputs])
        x = x[np.isfinite(x)]
        is_far = np.abs(x - np.clip(x, low, high)) > _FAR_SPANS * (high - low or 1)
        were_bytes = low >= 0 and 200 <= high <= 255 and not high % 1
        are_fractions = x.size >= 16 and 0 <= x.min() <= x.max() <= 1 and (x % 1).any()
        if is_far.mean() > _FAR_SHARE or (were_bytes and are_fractions):
            raise InputError(
                f"{where} has values from {x.min():.6g} to {x.max():.6g}, and the training inputs "
                f"lie from {low:.6g} to {high:.6g}. Scale them alike, or widen task.limits."
            )

    def step(self, x: np.ndarray) -> np.ndarray:
        """A user's inputs [B, F] for one step, checked and `fitted`."""
        x = x[:, None] if x.ndim == 1 == len(self.mean) else x
        check_vectors("An input", x, (len(self.mean),))
        self.check_units([x := self.fitted(x, "input", "An input")], "An input")
        return x

    def parsed(self, prompt: str) -> np.ndarray:
        """Text → [T, F]."""
        steps = [step.split() for step in prompt.replace(",", " ").replace("\n", ";").split(";")]
        try:
            vectors = np.array(list(filter(None, steps)), float)
        except ValueError:
            vectors = np.zeros(0, np.float32)
        if vectors.shape[1:] != (len(self.mean),) or not (abs(vectors) < 3e38).all():
            raise InputError(
                f"A prompt for this task is steps of {len(self.mean)} numbers, with semicolons "
                f"between the steps, got {prompt!r}."
            )
        return self.fitted(vectors, "input", "The prompt")

    def restored(self, x: np.ndarray) -> np.ndarray:
        """[..., F] with their origin."""
        return x + np.array(self.origin or 0)

    def written(self, steps: np.ndarray) -> str:
        """[T, F] → text."""
        digits = 15 if self.origin else 6
        return self.joint.join(" ".join(f"{x:.{digits}g}" for x in y) for y in self.restored(steps))


Kind = Ids | Reals
