"""A trained RNN as pure functions, and as files that run without the library."""

import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

import srwm_smt
from srwm_smt import InputError
from tests.helpers import TINY, assert_close, normal
from tests.marks import cases

_WITH_JAX_ALONE = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["srwm_smt", "flax", "optax"]))  # So that none can be imported.
import jax, numpy as np

inputs = np.load("inputs.npy")
jax.config.update("jax_enable_x64", inputs.dtype == np.float64)
start, step = (
    jax.export.deserialize(bytearray(pathlib.Path(f"jax/{x}.jax").read_bytes())).call
    for x in ("initial_state", "step")
)
state, outputs = start(inputs[0]), []
for x in inputs:
    y, state = step(x, state)
    outputs.append(y)
np.save("outputs.npy", outputs)
"""
_IDS, _REALS = np.random.default_rng(0).integers(5, size=(60, 8)), normal(0, 60, 8, 2)
_KINDS = {
    "scaled reals": ((300 * _REALS + 50, 7 * _REALS[:, 0] - 3), {"model.memory_tokens": 1}),
    "far from zero": ((np.float64(_REALS) + 1e9, np.float64(_REALS[:, 0]) + 1e9), {}),
    "an SRWM on ids": ((np.int32(_IDS), _IDS[:, 0]), {"core.name": "srwm", "core.layers": 1}),
    "a Transformer": ((np.int32(_IDS), _IDS[:, 0]), {"model.updater": "transformer"}),
}


@cases("kind", list(_KINDS), quick="scaled reals".__eq__)
def test_the_functions_and_the_files_give_the_runs_steps(tmp_path, kind):
    data, changes = _KINDS[kind]
    overrides = TINY | changes | {"method": "bptt"}
    run = srwm_smt.train("smt/sequences", tmp_path / "run", overrides, data=data)
    inputs, state, expected = data[0][:3].swapaxes(0, 1), None, []
    for x in inputs:
        y, state = run.step(x, state=state)
        expected.append(y)

    params, initial_state, step = run.functions()
    state = initial_state(params, 3)
    for x in inputs:
        y, state = step(params, x, state)
    assert_close(y, expected[-1], 1e-5)
    gradient = jax.jit(jax.grad(lambda p: step(p, inputs[0], initial_state(p, 3))[0].sum()))(params)
    chex.assert_trees_all_equal_shapes(gradient, params)

    for _ in range(2):  # An export replaces an export.
        run.export_jax(tmp_path / "jax")
    np.save(tmp_path / "inputs.npy", inputs)
    subprocess.run([sys.executable, "-c", _WITH_JAX_ALONE], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "outputs.npy"), expected, rtol=0, atol=1e-5)

    (tmp_path / "jax/step.jax").write_text("notes")
    with pytest.raises(InputError, match="is not an exported function"):
        run.export_jax(tmp_path / "jax")
