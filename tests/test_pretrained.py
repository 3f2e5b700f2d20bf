"""The models that come with the library do what they were trained for."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import srwm_smt
from srwm_smt import cli
from srwm_smt.runs import saved


def test_they_are_small():
    files = list(saved.located("pretrained:parity").parent.iterdir())
    assert len(files) == 3
    assert sum(file.stat().st_size for file in files) < 5e6


def test_parity_holds_beyond_its_training():
    bits = np.random.default_rng(0).integers(2, size=(16, 100))
    logits, _ = srwm_smt.load("pretrained:parity").model(bits)
    np.testing.assert_array_equal(logits.argmax(-1), 1 - bits.cumsum(1) % 2)


def test_shakespeare_finishes_a_name(capsys):
    flags = ["--prompt=DUKE VINCEN", "--length=4", "--temperature=0"]
    cli.main(["sample", "--workdir=pretrained:shakespeare", *flags])
    assert capsys.readouterr().out.strip() == "DUKE VINCENTIO:"


def test_omniglot_tells_new_shapes_apart():
    def drawn(shape, shift):
        image, ink = Image.new("L", (105, 105), 255), {"fill" if shape == "line" else "outline": 0}
        getattr(ImageDraw.Draw(image), shape)([20 + shift, 25, 80, 85 - shift], width=3, **ink)
        return image

    shapes = ["line", "ellipse", "rectangle"]
    examples, questions = {x: [drawn(x, 0)] for x in shapes}, [drawn(x, 6) for x in shapes]
    assert srwm_smt.load("pretrained:omniglot").classify(examples, questions).labels == shapes


def test_an_unknown_name_lists_the_nearest():
    with pytest.raises(srwm_smt.InputError, match="pretrained:parity"):
        srwm_smt.load("pretrained:parrity")
