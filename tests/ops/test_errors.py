import warnings

import jax
import numpy as np
import pytest

from srwm_smt import InputError, ops
from srwm_smt.ops.cpu import library
from tests.helpers import assert_close, normal

X, W0 = normal(0, 2, 5, 3, 4), normal(1, 3, 4, 16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[0]}, InputError, r"x must have shape \[B, T, H, d\], got \[5, 3, 4\]"),
        ({"x": X.astype(int)}, TypeError, "x must have a floating-point dtype, got int"),
        ({"x": X.tolist()}, TypeError, "x must be an array, got list"),
        ({"w0": W0[:2]}, InputError, r"w0 must have shape \[H=3, d=4, m\], got \[2, 4, 16\]"),
        ({"w0": W0[None]}, InputError, r"w0 must have shape \[B=2, H=3"),
        ({"w0": W0[..., :12]}, InputError, "more than 12 for d=4 and gates=4, got 12"),
        ({"state": W0}, InputError, r"state must have shape \[B=2, H=3, d=4, m=16\]"),
        ({"reset": np.zeros((5, 2), bool)}, InputError, r"reset must have shape \[B=2, T=5\]"),
        ({"reset": np.zeros((2, 5))}, TypeError, "reset must have dtype bool"),
        ({"gates": 2}, InputError, "gates must be 4 or 1"),
        ({"writes": "yv"}, InputError, "letters from 'yqkb'"),
        ({"radius": -1}, InputError, "radius must be a positive Python number"),
        ({"radius": float("nan")}, InputError, "radius must be a positive Python number"),
        ({"implementation": "scna"}, InputError, "Did you mean 'scan'"),
    ],
)
def test_srwm_names_the_cause(changes, error, message):
    with pytest.raises(error, match=message):
        ops.srwm(**{"x": X, "w0": W0} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": X[..., :3]}, r"k must have shape \[B=2, T=5, H=3, d_k=4\]"),
        ({"v": X[:, :4]}, r"v must have shape \[B=2, T=5, H=3, d_v\]"),
        ({"beta": X[..., :1]}, r"beta must have shape \[B=2, T=5, H=3\]"),
        ({"state": X}, r"state must have shape \[B=2, H=3, d_k=4, d_v=4\]"),
    ],
)
def test_delta_rule_names_the_cause(changes, message):
    with pytest.raises(InputError, match=message):
        ops.delta_rule(**{"q": X, "k": X, "v": X, "beta": X[..., 0]} | changes)


def test_the_kernel_refuses_float64():
    with jax.enable_x64(), pytest.raises(InputError, match="for float64 use `scan`"):
        ops.srwm(X.astype(np.float64), W0, implementation="cpu")


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "was not built"), (b"not a library", "does not load")]
)
def test_without_a_kernel_auto_warns_once_and_cpu_raises(monkeypatch, tmp_path, content, reason):
    path = tmp_path / "libkernels.so"
    if content:
        path.write_bytes(content)
    monkeypatch.setattr(library, "_PATH", path)
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    library._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = ops.srwm(X, W0)
        ops.delta_rule(X, X, X, X[..., 0])
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert caught[0].filename == __file__
    assert_close(results, ops.srwm(X, W0, implementation="scan"), 0)
    with pytest.raises(InputError, match=reason):
        ops.srwm(X, W0, implementation="cpu")
