"""The sublayers of Irie et al. (2022): each maps h [B, T, D] and a state to the same."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import FrozenDict
from jax.typing import DTypeLike

from srwm_smt import ops
from srwm_smt.errors import InputError
from srwm_smt.nn.basic import dropout, layer_norm, linear, split_key
from srwm_smt.nn.short_convolution import ShortConvolution


def elu_features(z: jax.Array, eps: float = 0.0) -> jax.Array:
    """φ(z) = (elu(z) + 1) / (Σ(elu(z) + 1) + ε) along the last axis."""
    # elu(z) + 1 itself rounds to zero below z ≈ −17, which would leave 0 / 0.
    positive = jnp.where(z > 0, z + 1, jnp.exp(jnp.minimum(z, 0)))
    return positive / (positive.sum(-1, keepdims=True) + eps)


def sr_delta_rule(
    x: jax.Array,
    w0: jax.Array,
    state: tuple[jax.Array, jax.Array] | None = None,
    *,
    reset: jax.Array | None = None,
    mask: jax.Array | None = None,
    radius: float = 0.0,
    implementation: str = "auto",
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """An SRWM whose output [q, k, v, b] drives the delta rule.

    x is [B, T, H, d] and w0 [H, d, 5d + 5]. Returns y [B, T, H, d] and both operators' states.
    """
    offset, f = state or (None, None)
    shared: dict[str, Any] = {"reset": reset, "mask": mask, "implementation": implementation}
    qkvb, offset = ops.srwm(x, w0, offset, radius=radius, **shared)
    q, k, v, b = _split_qkvb(qkvb)
    q, k, beta = jax.nn.softmax(q), jax.nn.softmax(k), jax.nn.sigmoid(b)
    y, f = ops.delta_rule(q, k, v, beta, f, **shared)
    return y, (offset, f)


def _split_qkvb(x: jax.Array) -> tuple[jax.Array, ...]:
    """[..., 3d + 1] → q, k, v of [..., d] and b of [...]."""
    return *jnp.split(x[..., :-1], 3, axis=-1), x[..., -1]


def _srwm_gates(x: jax.Array, w0: jax.Array, gates: int = 4, **options: Any) -> jax.Array:
    """g = σ(x Wb) at each step of `ops.srwm` with these `options`: [B, T, H, gates]."""
    options["implementation"] = "scan"

    def step(offset: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        b = jnp.einsum("bhi,bhio->bho", x, (w0 + offset)[..., -gates:])
        _, offset = ops.srwm(x[:, None], w0, offset, gates=gates, **options)
        return offset, jax.nn.sigmoid(b)

    return ops.unroll(step, jnp.zeros((len(x), *w0.shape), jnp.float32), x)[0]


def largest_norm(matrices: jax.Array) -> jax.Array:
    """The largest Frobenius norm in [..., d, m]."""
    # Scaled first, since the squares of a diverging matrix overflow long before it does.
    scale = jnp.maximum(jnp.abs(matrices).max(), 1.0)
    return scale * jnp.linalg.norm(matrices / scale, axis=(-2, -1)).max()


class CoreSettings(NamedTuple):
    """The arguments that all fast-weight cores take."""

    width: int
    layers: int
    heads: int
    ff_width: int | None
    dropout: float
    dtype: DTypeLike
    rngs: nnx.Rngs


class HeadedLayer(nnx.Module):
    """The base of the sublayers: H heads, and the output residual + drop(y Wo).

    `options` are the keyword arguments of the layer's operator. A call's `flags` are `reset` and
    `mask`.
    """

    def __init__(self, settings: CoreSettings, **options: Any) -> None:
        width, heads = settings.width, settings.heads
        if heads < 1 or width % heads:
            raise InputError(f"`heads` must divide the width, {width}; got {heads}.")
        self.heads, self.head_size, self.dropout = heads, width // heads, settings.dropout
        self.options: FrozenDict[str, Any] = FrozenDict(options)
        self.out = linear(width, width, bias=False, dtype=settings.dtype, rngs=settings.rngs)

    def initial_state(self, batch_size: int) -> Any:
        """A pytree of float32 [B, H, ...]."""
        return ()

    def fast_weight_norm(self, state: Any) -> jax.Array | None:
        """As `Core.fast_weight_norm`."""
        return None

    def write_gates(self, h: jax.Array) -> jax.Array | None:
        """As `Core.write_gates`, for this layer: [B, T, H, gates]."""
        return None

    def _starting_matrix(self, columns: int, rngs: nnx.Rngs) -> nnx.Param:
        shape = (self.heads, self.head_size, columns)
        return nnx.Param(jax.random.normal(rngs.params(), shape, jnp.float32) / shape[1] ** 0.5)

    def _zeros(self, batch_size: int, columns: int) -> jax.Array:
        return jnp.zeros((batch_size, self.heads, self.head_size, columns), jnp.float32)

    def _split_heads(self, h: jax.Array) -> jax.Array:
        return h.reshape(*h.shape[:-1], self.heads, h.shape[-1] // self.heads)

    def _merge(self, residual: jax.Array, y: jax.Array, key: jax.Array | None) -> jax.Array:
        return residual + dropout(self.out(y.reshape(residual.shape)), self.dropout, key)


class _MayConvolve(HeadedLayer):
    """A layer whose state is a matrix, or with a convolution, that and the last three inputs."""

    convolution: ShortConvolution | None

    def _joined(self, matrix: jax.Array, recent: Any) -> Any:
        return (matrix, recent) if self.convolution else matrix

    def _parted(self, state: Any) -> tuple[Any, Any]:
        return state if self.convolution and state is not None else (state, None)

    def _initial(self, batch_size: int, columns: int) -> Any:
        recent = self.convolution and self.convolution.initial_state(batch_size)
        return self._joined(self._zeros(batch_size, columns), recent)


class SRWMLayer(_MayConvolve):
    """LN(h) + drop(SRWM(h) Wo), or with `softmax_input`, h + drop(SRWM(softmax(h)) Wo)."""

    def __init__(
        self,
        settings: CoreSettings,
        *,
        softmax_input: bool,
        convolves: bool,
        query_scale: float,
        gate_mean: float,
        **options: Any,
    ) -> None:
        super().__init__(settings, **options)
        d = self.head_size
        w0 = self._starting_matrix(3 * d + options["gates"], settings.rngs)[...]
        w0 = w0.at[..., d : 2 * d].multiply(query_scale).at[..., 3 * d :].add(gate_mean)
        self.w0 = nnx.Param(w0)
        self.norm = None if softmax_input else layer_norm(settings.width, rngs=settings.rngs)
        self.convolution = ShortConvolution(settings.width, settings.rngs) if convolves else None

    def initial_state(self, batch_size: int) -> Any:
        """The matrix is the offset W − W0, [B, H, d, 3d + gates]."""
        return self._initial(batch_size, self.w0.shape[-1])

    def fast_weight_norm(self, state: Any) -> jax.Array:
        """The largest ‖W‖."""
        return largest_norm(self.w0[...] + self._parted(state)[0])

    def write_gates(self, h: jax.Array) -> jax.Array:
        """The gates of Wy, Wq, Wk and Wb, or their shared gate."""
        return _srwm_gates(self._inputs(h, None)[0], self.w0[...], **self.options)

    def _inputs(self, h: jax.Array, recent: Any, **flags: Any) -> tuple[jax.Array, Any]:
        if self.convolution:
            h, recent = self.convolution(h, recent, **flags)
        x = self._split_heads(h)
        return jax.nn.softmax(x) if self.norm is None else x, recent

    def __call__(
        self, h: jax.Array, state: Any, key: jax.Array | None, **flags: Any
    ) -> tuple[jax.Array, Any]:
        offset, recent = self._parted(state)
        x, recent = self._inputs(h, recent, **flags)
        residual = h if self.norm is None else self.norm(h)
        y, offset = ops.srwm(x, self.w0[...], offset, **flags, **self.options)
        return self._merge(residual, y, key), self._joined(offset, recent)


class DeltaNetLayer(_MayConvolve):
    """h + drop(y Wo), where y is the delta rule on a projection of LN(h)."""

    def __init__(
        self, settings: CoreSettings, *, eps: float, convolves: bool, **options: Any
    ) -> None:
        super().__init__(settings, **options)
        self.eps = eps
        width, heads, dtype, rngs = settings.width, settings.heads, settings.dtype, settings.rngs
        self.norm = layer_norm(width, rngs=rngs)
        self.project = linear(width, 3 * width + heads, bias=False, dtype=dtype, rngs=rngs)
        self.convolution = ShortConvolution(3 * width + heads, rngs) if convolves else None

    def initial_state(self, batch_size: int) -> Any:
        """The matrix is F, [B, H, d, d]."""
        return self._initial(batch_size, self.head_size)

    def fast_weight_norm(self, state: Any) -> jax.Array:
        """The largest ‖F‖."""
        return largest_norm(self._parted(state)[0])

    def write_gates(self, h: jax.Array) -> jax.Array:
        """β."""
        return jax.nn.sigmoid(self._qkvb(h, None)[0][..., -1:])

    def _qkvb(self, h: jax.Array, recent: Any, **flags: Any) -> tuple[jax.Array, Any]:
        x = self.project(self.norm(h))
        if self.convolution:
            x, recent = self.convolution(x, recent, **flags)
        return self._split_heads(x), recent

    def __call__(
        self, h: jax.Array, state: Any, key: jax.Array | None, **flags: Any
    ) -> tuple[jax.Array, Any]:
        f, recent = self._parted(state)
        qkvb, recent = self._qkvb(h, recent, **flags)
        q, k, v, b = _split_qkvb(qkvb)
        q, k, beta = elu_features(q, self.eps), elu_features(k, self.eps), jax.nn.sigmoid(b)
        y, f = ops.delta_rule(q, k, v, beta, f, **flags, **self.options)
        return self._merge(h, y, key), self._joined(f, recent)


class SRDeltaNetLayer(HeadedLayer):
    """h + drop(y Wo), where y is `sr_delta_rule` on each head's softmax(h)."""

    def __init__(self, settings: CoreSettings, **options: Any) -> None:
        super().__init__(settings, **options)
        self.w0 = self._starting_matrix(5 * self.head_size + 5, settings.rngs)

    def initial_state(self, batch_size: int) -> tuple[jax.Array, jax.Array]:
        """The offset W − W0, [B, H, d, 5d + 5], and F, [B, H, d, d]."""
        return self._zeros(batch_size, self.w0.shape[-1]), self._zeros(batch_size, self.head_size)

    def fast_weight_norm(self, state: tuple[jax.Array, jax.Array]) -> jax.Array:
        """The largest ‖W‖ or ‖F‖."""
        offset, f = state
        return jnp.maximum(largest_norm(self.w0[...] + offset), largest_norm(f))

    def write_gates(self, h: jax.Array) -> jax.Array:
        """The inner SRWM's four gates."""
        return _srwm_gates(jax.nn.softmax(self._split_heads(h)), self.w0[...], **self.options)

    def __call__(
        self, h: jax.Array, state: Any, key: jax.Array | None, **flags: Any
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        x = jax.nn.softmax(self._split_heads(h))
        y, state = sr_delta_rule(x, self.w0[...], state, **flags, **self.options)
        return self._merge(h, y, key), state


class FakeSRLayer(HeadedLayer):
    """h + drop((h Wy) Wo): an SRWM's y block alone, never written."""

    def __init__(self, settings: CoreSettings) -> None:
        super().__init__(settings)
        self.w0 = self._starting_matrix(self.head_size, settings.rngs)

    def __call__(
        self, h: jax.Array, state: Any, key: jax.Array | None, **flags: Any
    ) -> tuple[jax.Array, tuple[()]]:
        y = jnp.einsum("bthi,hio->btho", self._split_heads(h), self.w0[...])
        return self._merge(h, y, key), ()


class FeedforwardLayer(nnx.Module):
    """h + drop(Linear(drop(ReLU(Linear(LN(h)))))), on [..., D]."""

    def __init__(
        self, width: int, hidden: int, dropout: float, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.dropout = dropout
        self.norm = layer_norm(width, rngs=rngs)
        self.up = linear(width, hidden, dtype=dtype, rngs=rngs)
        self.down = linear(hidden, width, dtype=dtype, rngs=rngs)

    def __call__(self, h: jax.Array, key: jax.Array | None) -> jax.Array:
        inner_key, outer_key = split_key(key, 2)
        hidden = dropout(jax.nn.relu(self.up(self.norm(h))), self.dropout, inner_key)
        return h + dropout(self.down(hidden), self.dropout, outer_key)
