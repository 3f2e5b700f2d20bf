"""The notebooks' install cell, and each notebook in a real kernel, at smoke size."""

import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import types
import zipfile

import jax
import nbclient
import nbformat
import pytest

from tests.helpers import ROOT
from tests.installs import Environment, clean_repository, find_python
from tools import environments

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
SOURCE = "/content/srwm_smt"


def test_all_notebooks_install_in_the_same_way_and_store_no_output():
    notebooks = [nbformat.read(path, 4) for path in NOTEBOOKS]
    assert len(notebooks) == 5
    assert len({notebook.cells[0].source for notebook in notebooks}) == 1
    assert not any(cell.get("outputs") for notebook in notebooks for cell in notebook.cells)


@pytest.fixture
def install_cell(tmp_path, monkeypatch):
    """Runs the cell among some packages, with a stand-in for pip. Gives what it asks for."""

    def metadata(name, version, *requires):
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {x}" for x in requires)]
        return f"{name.replace('-', '_')}-{version}.dist-info/METADATA", "\n".join(lines)

    def run(packages, has_gpu=False, on_install=lambda: None):
        asked, distributions = [], importlib.metadata.distributions
        for package in packages.split():
            name, text = metadata(*package.split("=="))
            (tmp_path / name).parent.mkdir()
            (tmp_path / name).write_text(text)

        def pip(command, **_):
            if command[3] == "wheel":
                requires = ("jax>=0.10.2,<=0.12.1", "numpy>=2.1", 'jax[tpu]; extra == "tpu"')
                wheel = f"{command[command.index('--wheel-dir') + 1]}/srwm_smt.whl"
                with zipfile.ZipFile(wheel, "w") as archive:
                    archive.writestr(*metadata("srwm_smt", "1", *requires))
            else:
                assert command[4].endswith("srwm_smt.whl")
                assert command[5:7] == ["--upgrade", "flax"]
                asked.extend(command[7:])
                on_install()
            return subprocess.CompletedProcess(command, 0)

        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", pip)
            patch.setattr(shutil, "which", lambda name: has_gpu and name == "nvidia-smi")
            patch.setattr(importlib.util, "find_spec", lambda name: None)
            patch.setattr(
                importlib.metadata,
                "distributions",
                lambda path=(tmp_path,): distributions(path=path),
            )
            patch.setitem(sys.modules, "srwm_smt", None)  # The cell drops it; this puts it back.
            exec(nbformat.read(NOTEBOOKS[0], 4).cells[0].source.replace(SOURCE, str(ROOT)), {})
        return " ".join(asked)

    return run


@pytest.mark.parametrize(
    ("packages", "has_gpu", "asked"),
    [
        ("", False, ""),
        ("jax==0.7.2 numpy==2.1.3", False, "numpy==2.1.3"),
        ("jax==0.7.2 numpy==2.1.3 jax-cuda12-plugin==0.7.2", True, "numpy==2.1.3 jax[cuda12]"),
        ("jax==0.7.2 numpy==2.1.3 libtpu==0.0.21.1", False, "numpy==2.1.3 jax[tpu]"),
        ("jax==0.7.2 numpy==1.26.4 jax_cuda12_plugin==0.7.2", False, "jax[cuda12]"),
        ("jax==0.12.2 jax-cuda13-plugin==0.12.2", True, "jax[cuda13]"),
        ("jax==0.11.0 jax-cuda13-plugin==0.11.0", True, "jax==0.11.0"),
        ("jax==0.12.1 numpy==2.3.0 libtpu==0.0.53", False, "jax==0.12.1 numpy==2.3.0"),
        ("jax==0.11.0", True, "jax==0.11.0 jax[cuda12]"),
    ],
)
def test_the_cell_keeps_a_supported_jax_or_asks_for_the_plugin(
    install_cell, packages, has_gpu, asked
):
    assert install_cell(packages, has_gpu) == asked


def test_the_cell_asks_for_a_restart_if_pip_replaced_an_imported_package(
    install_cell, tmp_path, monkeypatch
):
    module, file = types.ModuleType("used.part"), tmp_path / "part.py"
    module.__file__ = str(file)
    file.touch()
    os.utime(file, (0, 0))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(RuntimeError, match=r"pip replaced \['used'\].*Restart"):
        install_cell("", on_install=file.touch)


@pytest.fixture
def assert_draws(tmp_path, real_data, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # Importing envpool sets it.
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)

    def run(path, source=SOURCE, **options):
        if "omniglot" in path.name:
            real_data("omniglot")
        text = path.read_text("utf-8").replace(SOURCE, str(source))
        assert text.count(r"SIZE = \"cpu\"") == 1
        notebook = nbformat.reads(text.replace(r"SIZE = \"cpu\"", r"SIZE = \"smoke\""), 4)
        nbclient.execute(notebook, cwd=tmp_path, timeout=1200, startup_timeout=300, **options)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        assert any("image/png" in output.get("data", {}) for output in outputs)

    return run


@pytest.mark.slow
@every_notebook
def test_a_notebook_runs_and_draws(path, assert_draws):
    assert_draws(path)


@pytest.mark.slow
def test_with_colabs_versions_each_notebook_runs_from_its_install_cell(
    assert_draws, tmp_path, tmp_path_factory, monkeypatch
):
    colab = Environment(tmp_path_factory.mktemp("colab"), find_python("3.13"))
    environments.install(colab.python, "--requirement", ROOT / "tests/colab.txt")
    before = colab.versions()
    kernel = colab.folder / "kernels/colab/kernel.json"
    kernel.parent.mkdir(parents=True)
    command = [str(colab.python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel.write_text(json.dumps({"argv": command, "display_name": "Colab", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(colab.folder))
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "XLA_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    # As on Colab, the clone lies in the working folder and has the package's name.
    clone = clean_repository(tmp_path / "srwm_smt")
    for path in NOTEBOOKS:
        assert_draws(path, clone, kernel_name="colab")

    after = colab.versions()
    changed = {name for name in before if after[name] != before[name]}
    assert changed == {"absl-py", "chardet", "flax", "jax", "jaxlib", "requests"}
    assert colab.fallback_warnings() == []
