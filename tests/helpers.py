from pathlib import Path

import jax
import numpy as np

ROOT = Path(__file__).parent.parent


def golden(name):
    with np.load(ROOT / "tests" / "golden" / f"{name}.npz") as arrays:
        return dict(arrays)


def assert_close(actual, expected, tolerance=1e-4):
    """Each leaf's largest error is within `tolerance` of its largest expected value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), e in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        assert a.shape == e.shape, path
        bound = tolerance * np.abs(e).max(initial=0) + 1e-30
        np.testing.assert_allclose(a, e, rtol=0, atol=bound, equal_nan=False, err_msg=str(path))


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


# Overrides under which any bundled config trains in a few seconds.
TINY = {
    "task.length": 8,
    **{f"model.{name}_layers": 1 for name in ("encoder", "decoder", "updater")},
    **{"model.width": 8, "model.heads": 1, "model.head_size": 4, "model.memory_tokens": 2},
    **{f"{phase}.steps": 3 for phase in ("smt", "dmt", "bptt")},
    **{f"{phase}.batch_size": 4 for phase in ("smt", "dmt", "bptt")},
    **{"eval.batch_size": 4, "eval.valid_sequences": 4, "eval.test_sequences": 8},
    "log_every": 1,
}
