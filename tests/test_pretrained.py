"""The models that come with the library do what they were trained for."""

import jax
import numpy as np
import pytest
from PIL import Image, ImageDraw

import srwm_smt
from srwm_smt import cli, config
from srwm_smt.runs import saved


def test_they_are_small():
    files = list(saved.located("pretrained:parity").parent.iterdir())
    assert len(files) == 3
    assert sum(file.stat().st_size for file in files) < 5e6


def test_parity_holds_beyond_its_training():
    bits = np.random.default_rng(0).integers(2, size=(16, 100))
    logits, _ = srwm_smt.load("pretrained:parity").model(bits)
    np.testing.assert_array_equal(logits.argmax(-1), 1 - bits.cumsum(1) % 2)


def test_they_and_the_bundled_configs_are_bounded_but_for_the_papers():
    for name in ("parity", "omniglot"):
        assert srwm_smt.load(f"pretrained:{name}").config.core.radius == 16
    for name in config.bundled():
        radii = [srwm_smt.load_config(f"{name}:{x}").core.radius for x in config.VARIANTS]
        assert radii == [16, 16, 0], name
        assert srwm_smt.load_config(f"{name}:paper").core.unit_heads == 0


@pytest.mark.usefixtures("optimized")
@pytest.mark.slow
def test_parity_makes_no_error_in_a_million_steps():
    bits = np.random.default_rng(0).random((4, 10**6)) < np.array([[0.5], [0.5], [0], [1]])
    logits, _ = jax.jit(srwm_smt.load("pretrained:parity").model.__call__)(bits.astype(np.int32))
    np.testing.assert_array_equal(logits.argmax(-1), 1 - bits.cumsum(1) % 2)


@pytest.mark.usefixtures("optimized")
@pytest.mark.slow
def test_omniglot_still_knows_its_classes_after_ten_thousand_examples(real_data):
    run, rng = (
        srwm_smt.load("pretrained:omniglot", data_dir=real_data("omniglot")),
        np.random.default_rng(0),
    )
    images = run._experiment.sets["test"][0]
    pixels = images[(rng.choice(images.starts, 20, replace=False)[:, None] + np.arange(20)).ravel()]
    features = np.reshape(run.model.features(pixels / np.float32(255)), (20, 20, -1))
    labels = np.concatenate([rng.permutation(20) for _ in range(500)])[None]
    _, state = run.model(features[labels, rng.integers(10, size=labels.shape)], labels)
    state = jax.tree.map(lambda x: x.repeat(200, 0), state)
    logits, _ = run.step(features[:, 10:].reshape(200, -1), np.zeros(200, int), state=state)
    assert (logits.argmax(-1) == np.arange(200) // 10).mean() > 0.9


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
    run = srwm_smt.load("pretrained:omniglot")
    expected = run.classify(examples, questions)
    assert expected.labels == shapes
    for as_bits in (lambda x: np.array(x) // 255, lambda x: (np.array(x) == 0).astype(int)):
        bits = {name: [as_bits(x)] for name, (x,) in examples.items()}
        found = run.classify(bits, list(map(as_bits, questions)))
        np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=0.02)
    with pytest.raises(srwm_smt.InputError, match="floats from 0 to 1; got uint8"):
        run.model.features(np.zeros((1, 32, 32, 1), np.uint8))


def test_an_unknown_name_lists_the_nearest():
    with pytest.raises(srwm_smt.InputError, match="pretrained:parity"):
        srwm_smt.load("pretrained:parrity")
