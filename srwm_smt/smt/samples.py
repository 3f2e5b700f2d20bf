"""What the deployed RNN generates, as people read it: text, sheets of images and curves."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from PIL import Image

from srwm_smt.data.images import png_text
from srwm_smt.data.labels import decoded
from srwm_smt.data.rasters import Raster
from srwm_smt.data.sequences import Sequences
from srwm_smt.errors import InputError
from srwm_smt.smt.forecasts import Forecaster
from srwm_smt.smt.task import Task, written

_REPORT_LENGTH, _REPORT_TEMPERATURE, _REPORT_EXAMPLES, _REPORT_FEATURES = 400, 0.8, 6, 4
_KEPT_FRACTIONS = (0.25, 0.5, 0.75)
_TINT = np.array([0, 114, 178])
_CELL_PIXELS, _GAP = 112, 4


@dataclasses.dataclass(frozen=True)
class Sampler:
    """One model's samples. `generate` and `predict` are `generation.generate` and the RNN.

    `widths` are half of each real target's 90% interval, in deviations.
    """

    task: Task
    generate: Callable[..., jax.Array]
    predict: Callable[[np.ndarray], jax.Array]
    temperature: float = 1.0
    top_k: int = 0
    seed: int = 0
    widths: Any = 1.0

    def text(self, prompt: str, length: int) -> str:
        """`prompt` and its continuation; for a task that has none, an arrow and the answer."""
        if self.task.raster:
            raise InputError("This run draws images: pass --output=FILE.png, or call Run.draw.")
        joint = " → " if self.task.answer_length else self.task.joint
        read, decode = self.task.encode(prompt), self.task.decode
        drawn = self._after(read[None], self.task.answer_length or length)[0]
        if joint:
            return (
                prompt + joint + (self._written if self.task.form.get("labels") else decode)(drawn)
            )
        # Decoded together, since a tokenizer may drop the space that starts a text.
        return prompt + decode(np.concatenate([read, drawn]))[len(decode(read)) :]

    def sheet(self, image: Any, count: int) -> Image.Image:
        """As `Run.draw`."""
        if not (raster := self.task.raster):
            raise InputError("Only a run on images can draw.")
        return self._sheet(raster, None if image is None else raster.read(image), count)

    def for_report(self) -> list[dict[str, Any]]:
        """The entries of samples.json."""
        task = self.task
        if isinstance(task.source, Forecaster):
            return task.source.for_report(
                lambda x: self.predict(x)[:, -1], self.widths, _REPORT_FEATURES
            )
        if task.prompts:
            cooler = dataclasses.replace(self, temperature=_REPORT_TEMPERATURE)
            texts = (
                dataclasses.replace(cooler, seed=i).text(prompt, _REPORT_LENGTH)
                for i, prompt in enumerate(task.prompts)
            )
            pairs = zip(task.prompts, texts, strict=True)
            return [{"prompt": prompt, "output": text[len(prompt) :]} for prompt, text in pairs]
        examples = task.source.held_out("test", _REPORT_EXAMPLES)
        if task.raster:
            return [{"png": png_text(self._sheet(task.raster, examples.targets[0], 8))}]
        return self._answers(examples) if task.answer_length else self._continuations(examples)

    def _after(self, prompts: np.ndarray, length: int, **more: Any) -> np.ndarray:
        key, temperature = jax.random.key(self.seed), float(self.temperature)
        drawn = self.generate(prompts, key, temperature, length=length, top_k=self.top_k, **more)
        return np.asarray(drawn)

    def _answers(self, examples: Sequences) -> list[dict[str, Any]]:
        answers = np.asarray(self.predict(examples.inputs))
        answers = answers.argmax(-1) if examples.targets.ndim == 2 else answers[..., 0, :]
        return [
            {"prompt": self.task.decode(x[real])}
            | {"output": self._written(answer[asked]), "target": self._written(y[asked])}
            for x, y, real, asked, answer in zip(*examples, answers, strict=True)
        ]

    def _written(self, targets: np.ndarray) -> str:
        form = self.task.form
        targets = decoded(targets, form["labels"]) if form.get("labels") else targets
        return written(targets, form.get("target_origin"))

    def _continuations(self, examples: Sequences) -> list[dict[str, Any]]:
        """Of the first half of the longest example."""
        row = examples.input_mask.sum(1).argmax()
        truth = examples.inputs[row, examples.input_mask[row]][: 2 * _REPORT_LENGTH]
        half = -(-len(truth) // 2)
        drawn = self._after(truth[None, :half], len(truth) - half)[0]
        if truth.ndim == 1:
            return [
                {"prompt": self.task.decode(truth[:half]) + " ", "output": self.task.decode(drawn)}
            ]
        truth, drawn = (x + np.array(self.task.form["origin"] or 0) for x in (truth, drawn))
        pairs = list(zip(truth.T.tolist(), drawn.T.tolist(), strict=True))[:_REPORT_FEATURES]
        return [{"truth": whole, "continuation": rest} for whole, rest in pairs]

    def _sheet(self, raster: Raster, tokens: np.ndarray | None, count: int) -> Image.Image:
        fractions = [0.0] if tokens is None else [0.0, *_KEPT_FRACTIONS]
        kept = np.repeat(fractions, count)[:, None] * raster.length > np.arange(raster.length)
        given = np.broadcast_to(0 if tokens is None else tokens, kept.shape).astype(np.int32)
        blanks = np.zeros((len(kept), 1), np.int32)
        drawn = self._after(blanks, raster.length, forced=(given, kept))

        cells = raster.pixels(drawn)[..., None].repeat(3, axis=-1)
        tinted = raster.pixels(kept * (raster.vocabulary - 1)) != raster.pixels(0 * drawn)
        cells[tinted] = 0.7 * cells[tinted] + 0.3 * _TINT
        cells = cells.reshape(len(fractions), count, *cells.shape[1:])
        if tokens is not None:
            originals = raster.pixels(np.outer(np.array(fractions) > 0, tokens))[:, None, ..., None]
            cells = np.concatenate([originals.repeat(3, axis=-1), cells], axis=1)
        return _tiled(cells)


def _tiled(cells: np.ndarray) -> Image.Image:
    """uint8 [rows, columns, S, S, 3], enlarged and laid out with grey between."""
    scale = -(-_CELL_PIXELS // cells.shape[2])
    cells = cells.repeat(scale, axis=2).repeat(scale, axis=3)
    cells = np.pad(cells, [(0, 0), (0, 0), (_GAP, 0), (_GAP, 0), (0, 0)], constant_values=128)
    rows, _, side, _, _ = cells.shape
    return Image.fromarray(cells.swapaxes(1, 2).reshape(rows * side, -1, 3)[_GAP:, _GAP:])
