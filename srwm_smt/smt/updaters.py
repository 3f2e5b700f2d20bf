"""Updaters: f(m_t [..., K, D], embedded x_{t+1} [..., D]) → [..., K, D], then scaled to m̂_{t+1}.

The paper does not describe its MLP and GRU, so these two are our designs, as is the gated cell.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.nn.basic import linear, uniform_init, unit_rms
from srwm_smt.nn.chrono import gate_biases
from srwm_smt.nn.transformer import RMSNorm, Transformer, dense
from srwm_smt.ops import gated
from srwm_smt.registry import Registry


class GatedUpdater(nnx.Module):
    """The cell of `ops.gated` on the flattened memory. Its gates start as `gate_biases` says."""

    def __init__(
        self,
        memory_shape: tuple[int, int],
        *,
        hidden: int,
        context: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        count, width = memory_shape
        size, self.dtype = count * width, dtype
        unit_variance = uniform_init((size + width) / 3)
        self.first = nnx.Linear(size + width, hidden, kernel_init=unit_variance, rngs=rngs)
        self.second = linear(hidden, 2 * size, dtype=dtype, rngs=rngs)
        assert self.second.bias is not None
        self.second.bias[...] = jnp.asarray(np.pad(gate_biases(size, context), (0, size)))

    def unroll(self, memory: jax.Array, x: jax.Array, truncate: int | None = None) -> jax.Array:
        """A flat memory [B, K·D] and inputs [B, T, D] → those after each, [B, T, K·D]."""
        maps: tuple[Any, Any] = self.first, self.second
        kernels = (part.kernel[...].astype(self.dtype) for part in maps)
        weights = gated.Weights(*kernels, *(part.bias[...] for part in maps))
        return gated.unroll(memory, x, weights, truncate=truncate)

    def __call__(self, memory: jax.Array, x: jax.Array) -> jax.Array:
        flat = memory.reshape(-1, self.second.out_features // 2)
        return self.unroll(flat, x.reshape(-1, 1, x.shape[-1])).reshape(memory.shape)


class TransformerUpdater(nnx.Module):
    """A bidirectional Transformer over the memory and the input."""

    def __init__(self, transformer: Callable[..., Transformer], layers: int) -> None:
        self.transformer = transformer(layers=layers, causal=False)

    def __call__(self, memory: jax.Array, x: jax.Array) -> jax.Array:
        h = jnp.concatenate([memory, x[..., None, :]], axis=-2)
        return self.transformer(h, keep=slice(0, -1))


class _MLP(nnx.Module):
    """[flat m, x] → Linear → pre-norm residual feedforwards → `outputs` arrays shaped as m."""

    def __init__(
        self,
        memory_shape: tuple[int, int],
        outputs: int,
        hidden: int,
        layers: int,
        **options: Any,
    ) -> None:
        count, width = memory_shape
        self.first = dense((count + 1) * width, hidden, **options)
        self.norms = nnx.List(RMSNorm(hidden) for _ in range(layers))
        self.ups = nnx.List(dense(hidden, 4 * hidden, **options) for _ in range(layers))
        self.downs = nnx.List(dense(4 * hidden, hidden, **options) for _ in range(layers))
        self.last = dense(hidden, outputs * count * width, **options)

    @staticmethod
    def size(memory_shape: tuple[int, int], outputs: int, hidden: int, layers: int) -> int:
        """Its number of parameters."""
        count, width = memory_shape
        ends = ((count + 1) * width + 1) * hidden + (hidden + 1) * outputs * count * width
        return ends + layers * hidden * (8 * hidden + 6)

    def __call__(self, memory: jax.Array, x: jax.Array) -> jax.Array:
        """Returns [outputs, ..., K, D]."""
        leading = memory.shape[:-2]
        h = self.first(jnp.concatenate([memory.reshape(*leading, -1), x], axis=-1))
        h = h.astype(jnp.float32)
        for norm, up, down in zip(self.norms, self.ups, self.downs, strict=True):
            h += down(jax.nn.gelu(up(norm(h)), approximate=False))
        y = self.last(h).astype(jnp.float32)
        return jnp.moveaxis(y.reshape(*leading, -1, *memory.shape[-2:]), -3, 0)


def _nearest_hidden(size: Callable[[int], int], parameters: int) -> int:
    """The hidden width whose `size` is nearest to `parameters`."""
    return min(range(1, int(parameters**0.5) + 2), key=lambda h: abs(size(h) - parameters))


class MLPUpdater(nnx.Module):
    """m + MLP(m, x), with about so many `parameters`."""

    def __init__(
        self,
        memory_shape: tuple[int, int],
        *,
        parameters: int,
        layers: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        hidden = _nearest_hidden(lambda h: _MLP.size(memory_shape, 1, h, layers), parameters)
        self.change = _MLP(memory_shape, 1, hidden, layers, dtype=dtype, rngs=rngs)

    def __call__(self, memory: jax.Array, x: jax.Array) -> jax.Array:
        return memory + self.change(memory, x)[0]


class GRUUpdater(nnx.Module):
    """A GRU with about so many `parameters`, whose two affine maps are MLPs.

    Plain maps would fix the size at 3(KD)² or so, which is six times the paper's updater.
    """

    def __init__(
        self,
        memory_shape: tuple[int, int],
        *,
        parameters: int,
        layers: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        parts = [(2, layers // 2), (1, layers - layers // 2)]  # Outputs and layers.
        hidden = _nearest_hidden(
            lambda h: sum(_MLP.size(memory_shape, outputs, h, depth) for outputs, depth in parts),
            parameters,
        )
        self.gates, self.candidate = (
            _MLP(memory_shape, outputs, hidden, depth, dtype=dtype, rngs=rngs)
            for outputs, depth in parts
        )

    def __call__(self, memory: jax.Array, x: jax.Array) -> jax.Array:
        reset, update = jax.nn.sigmoid(self.gates(memory, x))
        candidate = unit_rms(jnp.tanh(self.candidate(reset * memory, x)[0]))
        return (1 - update) * memory + update * candidate


UPDATERS = Registry[nnx.Module](
    "updater",
    {
        "gated": GatedUpdater,
        "transformer": TransformerUpdater,
        "mlp": MLPUpdater,
        "gru": GRUUpdater,
    },
)


def register_updater(name: str, factory: Callable[..., nnx.Module]) -> None:
    """Lets configs choose `factory` as `model.updater`.

    Args:
        name: the updater's.
        factory: returns a module from a memory [..., K, D] and an embedded input [..., D] to
            [..., K, D], whose tokens the trainer scales to unit RMS. It gets those that it names
            of `memory_shape` (K, D), `layers`, `hidden` (a feedforward width), `context`,
            `parameters` (how many the Transformer updater has), `dtype` and `rngs`.
    """
    UPDATERS.register(name, factory)
