"""An output replaces a file of its own kind, and no other."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

import srwm_smt
from srwm_smt import InputError, cli, nn
from tests.helpers import ROOT

OWN = b"day,sales\n2024-01-01,3\n"


def command(*words):
    def write(path):
        try:
            cli.main([word.format(path) for word in words])
        except SystemExit as error:
            raise InputError from error

    return write


BENCH = ("bench", "--operators=srwm", "--shapes=1x2x1x4", "--rounds=1")
WRITERS = {
    "a.html": lambda path: srwm_smt.report("formal", path),
    "a.csv": command("predict", "--workdir=series", "--input=data/shops.csv", "--output={}"),
    "model.safetensors": lambda path: srwm_smt.load("formal.safetensors").export(path),
    "state.safetensors": lambda path: nn.save_state(path, [np.ones(2)]),
    "a.json": command(*BENCH, "--json={}"),
    "a.pdf": command(*BENCH, "--plot={}"),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(path := shutil.copytree(ROOT / "tests/formats/873223e", tmp_path / "project"))
    return path


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x in ("a.json", "a.pdf"))) for x in WRITERS],
)
def test_an_output_replaces_only_its_own_kind(name, project):
    (project / name).write_bytes(OWN)
    with pytest.raises(InputError):
        WRITERS[name](name)
    assert (project / name).read_bytes() == OWN
    (project / name).unlink()
    for _ in range(2):
        WRITERS[name](name)
    assert (project / name).stat().st_size


def test_a_state_a_model_and_other_tensors_do_not_replace_each_other():
    safetensors.numpy.save_file({"w": np.ones(2)}, "own.safetensors")
    WRITERS["state.safetensors"]("state.safetensors")
    for writer, others in {"model": ("own", "state"), "state": ("own", "formal")}.items():
        for other in others:
            with pytest.raises(InputError, match="exists, and is not"):
                WRITERS[f"{writer}.safetensors"](f"{other}.safetensors")


def test_a_run_does_not_start_over_a_file_that_it_would_write(project):
    (project / "tokenizer.json").write_bytes(OWN)
    with pytest.raises(InputError, match="not a run folder"):
        srwm_smt.train("formal/parity:smoke", project)
