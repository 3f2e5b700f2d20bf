"""Runs on images, on a user's arrays, and with a user's task and updater."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import srwm_smt
from srwm_smt import InputError, cli, load_config, smt
from srwm_smt.runs.methods import resolve
from srwm_smt.smt import recipes
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.tasks.pixels import MNIST, Sketchy
from tests.helpers import ROOT, TINY, examples, normal

OWN_PARTS = "".join(examples(ROOT / "docs/extending.md", "python")[:2])


@pytest.mark.slow
def test_a_config_file_adds_a_task_and_an_updater(tmp_path):
    (tmp_path / "own.py").write_text(OWN_PARTS)
    changes = {"task.delay": 2, "model.updater": "mixer"}
    run = srwm_smt.train(load_config(tmp_path / "own.py", TINY | changes), tmp_path / "r")
    assert run.results["test/targets"] == 8 * (8 - 2)
    assert type(run.model.core.updater).__name__ == "Mixer"
    _, memory = run.model(jnp.array([[1, 2, 3]]))
    np.testing.assert_allclose(np.square(memory).mean(-1), 1, 1e-5)


def test_bptt_trains_on_all_of_a_row_longer_than_its_rollout(tmp_path):
    np.save(tmp_path / "rows.npy", [[first, *range(1, 100)] for first in range(20)])
    changes = {"task.path": tmp_path / "rows.npy", "method": "bptt", "core.name": "feedforward"}
    (phase,) = SMTExperiment(resolve(load_config("smt/tokens", changes)), tmp_path).phases()
    batch = phase.draw(np.random.default_rng(0), 256)
    assert batch.target_mask.all()
    assert set(batch.targets.ravel()) == set(range(1, 100))


class Flat(nnx.Module):
    def __call__(self, memory, x):
        return x


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.updater": "flat"}, r"must return the memory's shape, \[3, 2, 8\], not \[3, 8\]"),
        ({"model.updater": "gur"}, "Unknown updater 'gur'. Did you mean 'gru'"),
        ({"task.name": "needy"}, "The task 'needy' needs 'path', which is not set"),
        ({"task.name": "nothing"}, "must be built by smt.token_task"),
    ],
)
def test_mistakes_in_own_parts_are_named(tmp_path, changes, message):
    smt.register_updater("flat", lambda: Flat())
    smt.register_task("needy", lambda path: None)
    smt.register_task("nothing", lambda: None)
    with pytest.raises(InputError, match=message):
        srwm_smt.train(recipes.own_task("parity", length=8), tmp_path, TINY | changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "raster", "changes"),
    [
        ("mnist", MNIST.raster, {}),
        ("sketchy", Sketchy.raster, {"method": "bptt", "core.name": "transformer"}),
    ],
)
def test_images_train_and_a_users_is_completed(real_data, tmp_path, name, raster, changes):
    config, run = load_config(f"smt/{name}:smoke", changes), tmp_path / "run"
    results = srwm_smt.train(config, run, data_dir=real_data(name)).results
    assert results["test/targets"] == 4 * raster.length
    assert results["test/loss"] < 0.6 * np.log(raster.vocabulary)
    assert '<img alt="Samples" src="data:image/png' in (run / "report.html").read_text()

    Image.fromarray(255 * np.eye(raster.side, dtype=np.uint8)).save(tmp_path / "line.png")
    files = [f"--prompt={tmp_path / 'line.png'}", f"--output={tmp_path / 'sheet.png'}"]
    cli.main(["sample", f"--workdir={run}", *files])
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))[..., 0] > 127
    side = (len(sheet) - 3 * 4) // 4
    original, completed = sheet[-side:, :side], sheet[-side:, -side:]
    np.testing.assert_array_equal(original[: side * 3 // 4], completed[: side * 3 // 4])
    assert (original != completed).any()
    with pytest.raises(InputError, match="pass --output"):
        srwm_smt.load(run).sample()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "array", "prompt", "shown"),
    [
        ("tokens", np.arange(4000) % 300, "7 8", "<pre><b>"),
        ("vectors", 1000 + normal(0, 80, 24, 2), "1000 1001; 999 1000", "Feature 1"),
    ],
    ids=["tokens", "vectors"],
)
def test_arrays_train_and_sample_once_the_file_is_gone(tmp_path, name, array, prompt, shown):
    np.save(tmp_path / "own.npy", array)
    config = load_config(f"smt/{name}:smoke", {"task.path": tmp_path / "own.npy"})
    results = srwm_smt.train(config, tmp_path / "run").results
    assert shown in (tmp_path / "run" / "report.html").read_text()
    if name == "vectors":  # Noise, whose mean is the best guess.
        assert results["test/squared_error"] < 0.7 * results["test/last_value_squared_error"]

    (tmp_path / "own.npy").unlink()
    run = srwm_smt.load(tmp_path / "run")
    numbers = re.split(";? ", run.sample(prompt, length=5))
    assert len(numbers) == 7 * (2 if name == "vectors" else 1)
    with pytest.raises(InputError, match="A prompt for this task"):
        run.sample("300")
    with pytest.raises(InputError, match="Only a run on images"):
        run.draw()
