"""Installs the package as users do, into new environments, and runs it outside the checkout."""

import sys
import zipfile

import pytest

from tests.installs import Environment, clean_repository, find_python, run
from tools import environments

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return clean_repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built in isolation from a source distribution, and so against the oldest jaxlib."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    return next(folder.glob("*.whl"))


def test_a_wheel_holds_one_package_and_runs_and_no_compiler_is_needed(wheel, repository, tmp_path):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"srwm_smt"}
    expected = ("py.typed", "configs/formal/parity.py", "runs/pretrained/parity.safetensors")
    assert {f"srwm_smt/{x}" for x in expected} <= set(names)
    environment = Environment(tmp_path)
    environment.install(wheel)
    assert environment.fallback_warnings() == []
    environment.train()

    missing, url = str(tmp_path / "no-compiler"), f"git+file://{repository}"
    environment.install("--no-deps", "--force-reinstall", url, CC=missing, CXX=missing)
    (warning,) = environment.fallback_warnings()
    assert "was not built" in warning

    (library,) = tmp_path.glob("venv/lib/*/site-packages/srwm_smt/ops/cpu")
    (library / "libkernels.so").write_text("For another machine.")
    (warning,) = environment.fallback_warnings()
    assert f"does not load with jaxlib {environment.versions()['jaxlib']}" in warning
    environment.install("setuptools>=77")
    environment.install(*warning.split("`pip install ")[1].split("`")[0].split(), url)
    assert environment.fallback_warnings() == []


def test_pip_installs_a_set_that_trains_where_a_later_jax_exists(repository, tmp_path):
    environment = Environment(tmp_path, find_python("3.13"))
    environment.install(f"git+file://{repository}")
    assert environment.fallback_warnings() == []
    environment.train()


def test_the_quickstart_installs_the_lock_and_nothing_for_developers(repository, tmp_path):
    environment = Environment(tmp_path, find_python("3.12"))
    run("make", f"VENV={tmp_path}/venv", f"{tmp_path}/venv/.plain", cwd=repository)
    installed = environment.versions()
    assert not installed.keys() & {"envpool", "pytest", "tensorflow-datasets"}
    pins = environments.LOCKS["3.12"].read_text().split()
    assert {x for x, v in installed.items() if f"{x}=={v}" not in pins} == {"pip", "srwm-smt"}
    assert environment.fallback_warnings() == []
    environment.train()
