"""Images as sequences of tokens, in raster order: MNIST's pixels, and Sketchy's patches."""

import abc
import dataclasses
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from srwm_smt.data import image_sets, images, published, splits
from srwm_smt.data.sources import Source, Stream
from srwm_smt.errors import InputError
from srwm_smt.tasks.kinds import Ids
from srwm_smt.tasks.task import Context, Deployed, Fields, Task

# A line that is thinner than a pixel comes out light grey.
_LEAST_INK = 48
_KEPT_FRACTIONS = (0.25, 0.5, 0.75)
_TINT = np.array([0, 114, 178])
_CELL_PIXELS, _GAP = 112, 4


@dataclasses.dataclass(frozen=True)
class Raster:
    """Square images of ink on a blank background, which is token 0.

    With `patch` 1, a token is a pixel's ink, to 255. Else it holds a bit for each pixel of a
    `patch` × `patch` square.
    """

    side: int
    patch: int
    dark_ink: bool

    @property
    def length(self) -> int:
        return (self.side // self.patch) ** 2

    @property
    def vocabulary(self) -> int:
        return 256 if self.patch == 1 else 2 ** (self.patch**2)

    def tokens(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 [N, side, side] → uint8 [N, length]."""
        ink = 255 - pixels if self.dark_ink else pixels
        if self.patch == 1:
            return ink.reshape(len(ink), -1)
        across = self.side // self.patch
        bits = (ink >= _LEAST_INK).reshape(-1, across, self.patch, across, self.patch)
        bits = bits.swapaxes(2, 3).reshape(len(ink), self.length, -1)
        return np.packbits(bits, axis=-1, bitorder="little")[..., 0]

    def pixels(self, tokens: np.ndarray) -> np.ndarray:
        """[N, length] → uint8 [N, side, side]."""
        ink, across = np.asarray(tokens, np.uint8)[..., None], self.side // self.patch
        if self.patch > 1:
            ink = 255 * np.unpackbits(ink, axis=-1, count=self.patch**2, bitorder="little")
        ink = ink.reshape(-1, across, across, self.patch, self.patch).swapaxes(2, 3)
        return (255 - ink if self.dark_ink else ink).reshape(-1, self.side, self.side)

    def read(self, image: Any) -> np.ndarray:
        """A user's image, dark on light or light on dark → [length]."""
        where = str(image) if isinstance(image, str | Path) else "The image"
        pixels = images.pixels(image, self.side, 1, where)[None, ..., 0]
        light_ground = np.median(pixels) > 127
        return self.tokens(pixels if light_ground == self.dark_ink else 255 - pixels)[0]

    def stream(self, pixels: np.ndarray) -> Stream:
        """The images [N, side, side] end to end. Each one's first input is a blank."""
        targets = self.tokens(pixels)
        inputs = np.pad(targets[:, :-1], [(0, 0), (1, 0)])
        return Stream(inputs.ravel(), targets.ravel(), period=self.length)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Drawing(Task):
    raster: Raster

    def sample(self, model: Deployed, prompt: str, length: int) -> str:
        raise InputError("This run draws images: pass --output=FILE.png, or call Run.draw.")

    def draw(self, model: Deployed, image: Any, count: int) -> Image.Image:
        return self._sheet(model, None if image is None else self.raster.read(image), count)

    def for_report(self, model: Deployed) -> list[dict[str, Any]]:
        tokens = self.held_out("test", 1).targets[0]
        return [{"png": images.png_text(self._sheet(model, tokens, 8))}]

    def _sheet(self, model: Deployed, tokens: np.ndarray | None, count: int) -> Image.Image:
        raster = self.raster
        fractions = [0.0] if tokens is None else [0.0, *_KEPT_FRACTIONS]
        kept = np.repeat(fractions, count)[:, None] * raster.length > np.arange(raster.length)
        given = np.broadcast_to(0 if tokens is None else tokens, kept.shape).astype(np.int32)
        blanks = np.zeros((len(kept), 1), np.int32)
        drawn = model.generate(blanks, raster.length, forced=(given, kept))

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


class _Pixels(Fields):
    raster: ClassVar[Raster]

    @abc.abstractmethod
    def read(self, data_dir: Path) -> dict[str, np.ndarray]:
        """uint8 [N, side, side] by split."""

    def build(self, context: Context) -> Task:
        raster, ids = self.raster, Ids(self.raster.vocabulary)
        if self.length != raster.length:
            raise InputError(f"These images have {raster.length} tokens, so task.length must too.")

        def streams() -> dict[str, Stream]:
            return {split: raster.stream(x) for split, x in self.read(context.data_dir).items()}

        return _Drawing(Source(streams, self.length), ids, ids, raster=raster)


class MNIST(_Pixels):
    """The last twelfth of the training images is the validation set."""

    raster = Raster(28, 1, dark_ink=False)

    def read(self, data_dir: Path) -> dict[str, np.ndarray]:
        train, test = (published.read_idx(x, 3) for x in published.locate("mnist", data_dir)[::2])
        cut = len(train) - len(train) // 12
        return {"train": train[:cut], "valid": train[cut:], "test": test}


class Sketchy(_Pixels):
    """Validation and test each get 10% of the categories, since sketches share source photos."""

    raster = Raster(64, 2, dark_ink=True)

    def read(self, data_dir: Path) -> dict[str, np.ndarray]:
        pixels, rows = image_sets.decode(published.reader("sketchy", data_dir), self.raster.side, 1)
        held_out = max(len(rows) // 10, 1)
        return {
            split: pixels[np.concatenate([rows[name] for name in names]), ..., 0]
            for split, names in splits.by_hash(list(rows), held_out, held_out).items()
        }
