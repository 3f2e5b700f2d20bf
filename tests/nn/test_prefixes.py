import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from srwm_smt.nn import prefixes
from srwm_smt.nn.transformer import Transformer
from tests.helpers import assert_close, normal

LENGTH, COUNT = 11, 2


def one_prefix(transformer, tokens, mask, registers, reach):
    """The plain blocks on [tokens, registers], told by a mask who sees whom."""
    length = tokens.shape[1]
    h = jnp.concatenate([tokens, jnp.stack([registers] * len(tokens))], 1)
    visible = np.zeros((len(tokens), length + COUNT, length + COUNT), bool)
    for query in range(length + COUNT):
        last = min(query, length - 1)
        seen = slice(max(last + 1 - reach, 0), last + 1)
        visible[:, query, seen] = mask[:, seen]
        visible[:, query, length:] = query >= length
    for block in transformer.blocks:
        h = block(h, jnp.asarray(visible), slice(None))
    return transformer.norm(h[:, length:])


@pytest.mark.parametrize(
    ("ends", "reach", "in_a_group"),
    [((0, 1, 2, 5, 10), 3, 4), pytest.param((3, 9), 20, 64, marks=pytest.mark.slow)],
)
def test_one_pass_is_a_pass_for_each_prefix(monkeypatch, ends, reach, in_a_group):
    monkeypatch.setattr(prefixes, "_QUERIES_IN_A_GROUP", in_a_group)
    transformer = Transformer(8, layers=2, heads=2, head_size=4, causal=False, rngs=nnx.Rngs(0))
    mask = np.arange(LENGTH) >= np.array([[0], [2]])

    def together(tokens, registers):
        registers = jnp.tile(registers, (2, len(ends), 1, 1))
        return prefixes.encode_prefixes(transformer, tokens, mask, registers, np.array(ends), reach)

    def apart(tokens, registers):
        parts = [one_prefix(transformer, tokens[:, : t + 1], mask, registers, reach) for t in ends]
        return jnp.stack(parts, 1)

    def both_passes(function):
        outputs, backward = jax.vjp(function, normal(0, 2, LENGTH, 8), normal(1, COUNT, 8))
        return outputs, backward(normal(2, *outputs.shape))

    assert_close(*(jax.jit(both_passes, static_argnums=0)(f) for f in (together, apart)))
