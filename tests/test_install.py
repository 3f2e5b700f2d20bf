"""Installs the package as users do, into new environments, and runs it outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow

OLDEST_JAX = "0.8.1"
USE_THE_OPERATORS = """
import json, warnings
import numpy as np
from srwm_smt import ops  # Before any backend exists.

x, w0 = np.ones((1, 2, 1, 1), np.float32), np.ones((1, 1, 7), np.float32)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    y, _ = ops.srwm(x, w0)
    ops.delta_rule(x, x, x, x[..., 0])
fallbacks = [str(w.message) for w in caught if "CPU kernel" in str(w.message)]
if not fallbacks:
    y, _ = ops.srwm(x, w0, implementation="cpu")
print(json.dumps([y.ravel().tolist(), fallbacks]))
"""


def run(*arguments, cwd, **variables):
    ours = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "XLA_FLAGS")
    environment = {k: v for k, v in os.environ.items() if k not in ours} | variables
    environment["PIP_COMPILE"] = "0"  # Most of what pip installs is never imported.
    result = subprocess.run(
        list(map(str, arguments)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "venv/bin/python"
        run(sys.executable, "-m", "venv", "venv", cwd=folder)

    def install(self, *arguments, **variables):
        run(self.python, "-m", "pip", "install", *arguments, cwd=self.folder, **variables)

    def fallback_warnings(self):
        y, fallbacks = json.loads(run(self.python, "-c", USE_THE_OPERATORS, cwd=self.folder))
        assert y == [1, 1]
        return fallbacks

    def train(self):
        flags = ("--config=smt/needle:smoke", "--workdir=run")
        printed = run(self.folder / "venv/bin/srwm-smt", "train", *flags, cwd=self.folder)
        assert printed.endswith(f"Report: {self.folder / 'run/report.html'}\n")
        assert json.loads((self.folder / "run/results.json").read_text())["finished"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, with nothing built."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "srwm_smt", folder / "srwm_smt", ignore=shutil.ignore_patterns("*.so"))
    for name in ("configs", "experiments", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    for name in (
        "setup.py",
        "pyproject.toml",
        "requirements.txt",
        "README.md",
        "LICENSE",
        ".gitignore",
    ):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "t", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built in isolation from a source distribution, and so against the newest jaxlib."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    return next(folder.glob("*.whl"))


def test_a_wheel_holds_one_package_and_runs_and_no_compiler_is_needed(wheel, repository, tmp_path):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"srwm_smt"}
    assert "srwm_smt/py.typed" in names
    environment = Environment(tmp_path)
    environment.install(wheel)
    assert environment.fallback_warnings() == []
    environment.train()

    missing, url = str(tmp_path / "no-compiler"), f"git+file://{repository}"
    environment.install("--no-deps", "--force-reinstall", url, CC=missing, CXX=missing)
    (warning,) = environment.fallback_warnings()
    assert "was not built" in warning


def test_a_notebook_installs_beside_an_older_jax_for_which_a_wheel_needs_a_rebuild(
    wheel, repository, tmp_path
):
    environment, url = Environment(tmp_path), f"git+file://{repository}"
    environment.install(f"jax=={OLDEST_JAX}", f"jaxlib=={OLDEST_JAX}")
    notebook = json.loads(next((ROOT / "notebooks").glob("*.ipynb")).read_text("utf-8"))
    cell = "".join(notebook["cells"][0]["source"]).replace("/content/srwm_smt", url)
    run(environment.python, "-c", cell, cwd=tmp_path)
    assert environment.fallback_warnings() == []
    environment.train()

    environment.install("--no-deps", "--force-reinstall", wheel)
    (warning,) = environment.fallback_warnings()
    assert f"does not load with jaxlib {OLDEST_JAX}" in warning
    environment.install(*warning.split("`pip install ")[1].split("`")[0].split(), url)
    assert environment.fallback_warnings() == []
