"""New virtual environments, and a clean copy of the checkout to install into them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from packaging.utils import canonicalize_name

from tests.helpers import ROOT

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


def find_python(version):
    """Skips the test unless this machine has that Python. PYENV_VERSION is for pyenv's shim."""
    command = [f"python{version}", "-c", "import sys; print(sys.executable)"]
    try:
        found = subprocess.check_output(command, env=os.environ | {"PYENV_VERSION": version})
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"needs python{version}")
    return found.decode().strip()


class Environment:
    def __init__(self, folder, python=sys.executable):
        self.folder, self.python = folder, folder / "venv/bin/python"
        run(python, "-m", "venv", "venv", cwd=folder)

    def versions(self):
        listed = run(self.python, "-m", "pip", "list", "--format=json", cwd=self.folder)
        return {canonicalize_name(x["name"]): x["version"] for x in json.loads(listed)}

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


def clean_repository(folder):
    """Fills `folder` with the working tree as one commit, with nothing built."""
    for name in ("srwm_smt", "configs", "experiments", "locks", "tests", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    names = "setup.py pyproject.toml requirements.txt Makefile README.md LICENSE .gitignore"
    for name in names.split():
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "t", cwd=folder)
    return folder
