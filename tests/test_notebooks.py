"""Each notebook runs in a real kernel, at smoke size, and draws."""

import jax
import nbclient
import nbformat
import pytest

from tests.helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def test_all_notebooks_install_in_the_same_way_and_store_no_output():
    notebooks = [nbformat.read(path, 4) for path in NOTEBOOKS]
    assert len(notebooks) == 5
    assert len({notebook.cells[0].source for notebook in notebooks}) == 1
    assert not any(cell.get("outputs") for notebook in notebooks for cell in notebook.cells)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path, real_data, monkeypatch):
    if "omniglot" in path.name:
        real_data("omniglot")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)
    text = path.read_text("utf-8")
    assert text.count(r"SIZE = \"cpu\"") == 1
    notebook = nbformat.reads(text.replace(r"SIZE = \"cpu\"", r"SIZE = \"smoke\""), 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=1200, startup_timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
