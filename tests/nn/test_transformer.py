import jax
import numpy as np
import pytest
from flax import nnx

from srwm_smt.nn.transformer import Block
from srwm_smt.ops import products
from tests.helpers import assert_close, normal


@pytest.mark.parametrize("causal", [pytest.param(False, marks=pytest.mark.slow), True])
def test_heads_wider_than_the_model_give_the_plain_result_and_gradients(causal):
    block = Block(6, heads=3, head_size=8, causal=causal, rngs=nnx.Rngs(0))
    h, visible, keep = normal(0, 2, 5, 6), np.arange(5)[None, None] != 1, slice(2, None)

    def plain(block, h):
        normed, positions = block.attention_norm(h), np.arange(5)
        q = block.queries(normed, positions)[:, keep]
        k, v = block.keys_and_values(normed, positions)
        y = products.attention(q, k, v, visible, causal=causal, fuse=False)
        return block.finish(h[:, keep], y)

    def with_gradients(function):
        y, backward = jax.vjp(function, block, h)
        return y, backward(normal(1, *y.shape))

    found = jax.jit(lambda: with_gradients(lambda block, h: block(h, visible, keep)))()
    assert_close(found, jax.jit(lambda: with_gradients(plain))(), 1e-5)
