"""Every platform's products against the plain equations, in values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from srwm_smt.nn import products
from srwm_smt.ops import devices
from tests.helpers import assert_close, normal


def with_gradients(function, *arguments):
    def both(*arguments):
        y, back = jax.vjp(function, *arguments)
        return y, back(jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype))

    return jax.jit(both)(*arguments)


def plain_attention(q, k, v, visible):
    scores = jnp.einsum("bqhd,blhd->bhql", q, k) / q.shape[-1] ** 0.5
    return jnp.einsum("bhql,blhd->bqhd", jax.nn.softmax(scores, where=visible[:, None]), v)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(30, 3, 5), (30, 5, 3), (2, 256, 256)])
def test_dense(rows, inputs, outputs):
    arguments = normal(0, 2, rows, inputs), normal(1, inputs, outputs)
    assert_close(with_gradients(products.dense, *arguments), with_gradients(jnp.dot, *arguments))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize(
    ("queries", "masked", "causal"),
    [(7, False, True), (3, False, True), (7, True, True), (3, True, False)],
)
def test_attention(monkeypatch, platform, queries, masked, causal):
    monkeypatch.setattr(devices, "default_platform", lambda: platform)
    arguments = normal(0, 2, queries, 3, 4), normal(1, 2, 7, 3, 4), normal(2, 2, 7, 3, 4)
    keys = np.arange(7) != np.array([2, 5])[:, None, None] if masked else None
    visible = np.tri(7, dtype=bool)[None, -queries:] | (not causal)
    visible = visible if keys is None else visible & keys
    assert_close(
        with_gradients(
            lambda *x: products.attention(*x, keys, causal=causal, fuse=True), *arguments
        ),
        with_gradients(lambda *x: plain_attention(*x, visible), *arguments),
    )


@pytest.mark.parametrize(
    ("change", "fused"),
    [
        ({}, True),
        ({"length": 79, "masked": False}, True),
        ({"length": 79}, False),
        ({"length": 16}, False),
        ({"dtype": jnp.float32}, False),
        ({"capability": 7.5}, False),
        ({"fuse": False}, False),
    ],
)
def test_cudnn_is_asked_only_within_its_limits(monkeypatch, change, fused):
    case = {"length": 272, "masked": True, "dtype": jnp.bfloat16, "capability": 9.0} | change
    calls = []
    monkeypatch.setattr(devices, "default_platform", lambda: "cuda")
    monkeypatch.setattr(devices, "_capability", lambda kind: case["capability"])
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *_, **named: calls.append(named))
    x = jnp.zeros((2, case["length"], 1, 64), case["dtype"])
    visible = np.ones((2, 1, case["length"]), bool) if case["masked"] else None
    products.attention(x, x, x, visible, causal=not case["masked"], fuse=case.get("fuse", True))
    assert (calls[0].get("implementation") == "cudnn") == fused
    if fused and case["masked"]:
        assert calls[0]["mask"].shape == (2, 1, 272, 272)
