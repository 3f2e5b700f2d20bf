import numpy as np
import pytest

from srwm_smt.data.sequences import Window
from srwm_smt.tasks.pixels import MNIST, Raster, Sketchy
from tests.helpers import encoded
from tests.tasks.helpers import built


def test_a_patch_has_a_bit_for_each_pixel_in_raster_order():
    ink = np.array([[[1, 0, 0, 1], [0, 0, 0, 1], [0, 0, 1, 1], [1, 0, 1, 1]]])
    raster, pixels = Raster(4, 2, dark_ink=True), (255 - 255 * ink).astype(np.uint8)
    assert raster.tokens(pixels).tolist() == [[1, 10, 4, 15]]
    np.testing.assert_array_equal(raster.pixels(raster.tokens(pixels)), pixels)


@pytest.mark.parametrize("raster", [MNIST.raster, Sketchy.raster])
def test_a_users_image_reads_alike_on_either_ground(raster, tmp_path):
    ink = 255 * np.eye(raster.side, dtype=np.uint8)
    (tmp_path / "dark.png").write_bytes(encoded(255 - ink))
    tokens = raster.read(tmp_path / "dark.png")
    np.testing.assert_array_equal(tokens, raster.read(ink))
    np.testing.assert_array_equal(
        raster.pixels(tokens[None])[0], 255 - ink if raster.dark_ink else ink
    )


def test_an_image_is_scored_whole_and_starts_begin_with_one():
    pixels = np.arange(1, 81, dtype=np.uint8).reshape(5, 4, 4)
    stream = Raster(4, 1, dark_ink=False).stream(pixels)
    whole = stream.pieces(16, 0)
    np.testing.assert_array_equal(whole.targets, pixels.reshape(5, 16))
    np.testing.assert_array_equal(whole.inputs, (whole.targets - 1) * (np.arange(16) > 0))
    starts = stream.windows(np.random.default_rng(0), np.ones(50, bool), Window(2, 3, 1))
    assert set(starts.targets[:, 2]) == {1, 17, 33, 49, 65}


def test_mnists_bigram_has_the_known_loss(real_data):
    parts = built({"name": "mnist", "length": 784}, real_data("mnist")).source.parts
    assert [len(part) // 784 for part in parts.values()] == [55_000, 5_000, 10_000]
    train, test = parts["valid"], parts["test"]
    counts = np.bincount(train.inputs.astype(int) * 256 + train.targets, minlength=1 << 16) + 0.1
    table = counts.reshape(256, 256) / counts.reshape(256, 256).sum(1, keepdims=True)
    assert -np.log(table[test.inputs, test.targets]).mean() == pytest.approx(0.98, abs=0.02)
