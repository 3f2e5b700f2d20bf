"""Images as sequences of tokens, in raster order: MNIST's pixels, and Sketchy's patches."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from srwm_smt.data import image_sets, images, published, splits
from srwm_smt.data.streams import Stream

# A line that is thinner than a pixel comes out light grey.
_LEAST_INK = 48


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


MNIST, SKETCHY = Raster(28, 1, dark_ink=False), Raster(64, 2, dark_ink=True)


def mnist(data_dir: Path) -> dict[str, Stream]:
    """The last twelfth of the training images is the validation set."""
    train, test = (published.read_idx(x, 3) for x in published.locate("mnist", data_dir)[::2])
    cut = len(train) - len(train) // 12
    parts = {"train": train[:cut], "valid": train[cut:], "test": test}
    return {split: MNIST.stream(pixels) for split, pixels in parts.items()}


def sketchy(data_dir: Path) -> dict[str, Stream]:
    """Validation and test each get 10% of the categories, since sketches share source photos."""
    pixels, rows = image_sets.decode(published.reader("sketchy", data_dir), SKETCHY.side, 1)
    held_out = max(len(rows) // 10, 1)
    return {
        split: SKETCHY.stream(pixels[np.concatenate([rows[name] for name in names]), ..., 0])
        for split, names in splits.by_hash(list(rows), held_out, held_out).items()
    }
