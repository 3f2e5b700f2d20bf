"""The cores of Irie et al. (2022), each with its sublayer, which maps h [B, T, D] and a state."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from srwm_smt import ops
from srwm_smt.nn.basic import LayerNorm, linear
from srwm_smt.nn.cores import register_core
from srwm_smt.nn.headed import HeadedCore, HeadedLayer
from srwm_smt.nn.short_convolution import ShortConvolution
from srwm_smt.nn.unit_heads import held_weights, labelled, unlabelled, whole_weights
from srwm_smt.ops.builtin import check_unit_heads
from srwm_smt.ops.steps import srwm_features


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
    unit_heads: int = 0,
    implementation: str = "auto",
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """An SRWM whose output [q, k, v, b] drives the delta rule.

    x is [B, T, H, d] and w0 [H, d, 5d + 5]. Returns y [B, T, H, d] and both operators' states.
    """
    offset, f = state or (None, None)
    shared: dict[str, Any] = {"reset": reset, "mask": mask, "implementation": implementation}
    qkvb, offset = ops.srwm(x, w0, offset, radius=radius, unit_heads=unit_heads, **shared)
    q, k, v, b = _split_qkvb(qkvb)
    q, k, beta = jax.nn.softmax(q), jax.nn.softmax(k), jax.nn.sigmoid(b)
    y, f = ops.delta_rule(q, k, v, beta, f, **shared)
    return y, (offset, f)


def _split_qkvb(x: jax.Array) -> tuple[jax.Array, ...]:
    """[..., 3d + 1] → q, k, v of [..., d] and b of [...]."""
    return *jnp.split(x[..., :-1], 3, axis=-1), x[..., -1]


class _SelfReferential(HeadedLayer):
    """A layer around `ops.srwm`. unit_heads.py says how it holds W0 and its offsets."""

    def __init__(self, core: "SRWM | SRDeltaNet", rngs: nnx.Rngs, **options: Any) -> None:
        check_unit_heads(core.unit_heads, core.heads)
        options |= {"radius": core.radius, "unit_heads": core.unit_heads}
        super().__init__(core, rngs, implementation=core.implementation, **options)

    def _hold(self, w0: jax.Array) -> None:
        self.columns, count = w0.shape[-1], self.options["unit_heads"]
        if count:
            # With Wk = I, an input reads what a like one wrote, so recall is found early.
            end = self.columns - self.options.get("gates", 4)
            w0 = w0.at[:count, :, end - self.head_size : end].set(jnp.eye(self.head_size))
        self.w0 = nnx.data(held_weights(w0, count))

    def _labelled(self, array: Any) -> Any:
        return labelled(array, self.options["unit_heads"])

    def _unlabelled(self, held: Any) -> Any:
        return unlabelled(held, self.options["unit_heads"])

    def _w0(self) -> jax.Array:
        shape = self.heads, self.head_size, self.columns
        return whole_weights(self.w0, self.options["unit_heads"], shape)

    def _no_offset(self, batch_size: int) -> Any:
        return self._labelled(self._zeros(batch_size, self.columns))

    def _w(self, offset: Any) -> jax.Array:
        return self._w0() + self._unlabelled(offset)

    def _writes(self, x: jax.Array, offset: Any) -> tuple[jax.Array, ...]:
        gates = self.options.get("gates", 4)
        q, k, b = jnp.split(
            _read(x, self._w(offset)[..., -2 * self.head_size - gates :]),
            [self.head_size, 2 * self.head_size],
            axis=-1,
        )
        return *(srwm_features(z, self.options["unit_heads"]) for z in (k, q)), jax.nn.sigmoid(b)


def _read(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.einsum("bthi,bhio->btho", x, w, precision="highest")


class _MayConvolve(HeadedLayer):
    """A layer whose state is a matrix, or with a convolution, that and the last three inputs."""

    convolution: ShortConvolution | None

    def _joined(self, matrix: Any, recent: Any) -> Any:
        return (matrix, recent) if self.convolution else matrix

    def _parted(self, state: Any) -> tuple[Any, Any]:
        return state if self.convolution and state is not None else (state, None)

    def _initial(self, batch_size: int, matrix: Any) -> Any:
        return self._joined(matrix, self.convolution and self.convolution.initial_state(batch_size))


@dataclass(eq=False, repr=False, kw_only=True)
class SRWM(HeadedCore):
    """Self-referential weight matrices, [B, T, D] → [B, T, D].

    Each layer is LN(h) + SRWM(h) Wo and then a feedforward sublayer. Its state is the offset
    W − W0, [B, H, d, 3d + gates]. `ops.srwm_step` has the equations, from
    Irie et al. (2022), https://arxiv.org/abs/2202.05780.

    Args:
        width: D, the size of inputs and outputs.
        layers: the number of layers.
        heads: H, which must divide D. Each head has size d = D / H.
        ff_width: the hidden size of the feedforward sublayers. None or 0 means 4D.
        dropout: the dropout rate, applied only in a call that is given a key.
        gates: 4 for one learning rate per block of W, or 1 for a shared one.
        writes: the letters of "yqkb" whose blocks may change.
        radius: bounds each head's ‖W − W0‖, as in `ops.srwm`. 0 gives the published layer, which
            overflows on a long stream.
        unit_heads: how many heads scale their keys and queries to unit length, as in `ops.srwm`.
            With n > 0, W0 is held in parts, and the offset in a dictionary under "unit_heads_n",
            so that neither loads into another kind of layer.
        softmax_input: use the paper's reinforcement-learning sublayer, h + SRWM(softmax(h)) Wo,
            with the softmax over each head. `gates=1` always uses it.
        short_convolution: feed the SRWM a causal depthwise convolution of h, of width 4. A layer's
            state is then the offset and the last three inputs, [B, 3, D].
        query_scale: scales the initial Wq. Irie et al. (2023), arXiv:2310.16076, take 0.01.
        gate_mean: the mean of the initial Wb, for which they take −1.
        implementation: passed to the operator; see `ops.srwm`.
        dtype: the dtype of the linear maps. Parameters and states stay float32.
        rngs: for the initial parameters.
    """

    gates: int = 4
    writes: str = "yqkb"
    radius: float = 16.0
    unit_heads: int = 0
    softmax_input: bool = False
    short_convolution: bool = False
    query_scale: float = 1.0
    gate_mean: float = 0.0
    implementation: str = "auto"

    def _mixer(self, rngs: nnx.Rngs) -> HeadedLayer:
        return SRWMLayer(self, rngs)


class SRWMLayer(_SelfReferential, _MayConvolve):
    """LN(h) + drop(SRWM(h) Wo), or with `softmax_input`, h + drop(SRWM(softmax(h)) Wo)."""

    def __init__(self, core: SRWM, rngs: nnx.Rngs) -> None:
        super().__init__(core, rngs, gates=core.gates, writes=core.writes)
        d, softmax_input = self.head_size, core.softmax_input or core.gates == 1
        w0 = self._starting_matrix(3 * d + core.gates, rngs)
        w0 = w0.at[..., d : 2 * d].multiply(core.query_scale).at[..., 3 * d :].add(core.gate_mean)
        self._hold(w0)
        self.norm = None if softmax_input else LayerNorm(core.width, fused=core._fused, rngs=rngs)
        self.convolution = ShortConvolution(core.width, rngs) if core.short_convolution else None

    def initial_state(self, batch_size: int) -> Any:
        """The matrix is the offset W − W0, [B, H, d, 3d + gates]."""
        return self._initial(batch_size, self._no_offset(batch_size))

    def matrices(self, state: Any) -> list[jax.Array]:
        return [self._w(self._parted(state)[0])]

    def writes(self, h: jax.Array, state: Any) -> tuple[jax.Array, ...]:
        offset, recent = self._parted(state)
        return self._writes(self._inputs(h, recent)[0], offset)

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
        y, offset = ops.srwm(x, self._w0(), self._unlabelled(offset), **flags, **self.options)
        return self._merge(residual, y, key), self._joined(self._labelled(offset), recent)

    def read(self, h: jax.Array, offset: Any, key: jax.Array | None) -> jax.Array:
        """The outputs if nothing were written, y = x Wy, of a layer with no convolution."""
        y = _read(self._inputs(h, None)[0], self._w(offset)[..., : self.head_size])
        return self._merge(h if self.norm is None else self.norm(h), y, key)


@dataclass(eq=False, repr=False, kw_only=True)
class DeltaNet(HeadedCore):
    """Fast weights written by the delta rule (Schlag et al., 2021), [B, T, D] → [B, T, D].

    Each layer is h + y Wo and then a feedforward sublayer. With [q, k, v, b] a projection of
    LN(h), y is `ops.delta_rule` of φ(q), φ(k), v and σ(b), where
    φ(z) = (elu(z) + 1) / (Σ(elu(z) + 1) + ε). A layer's state is F, [B, H, d, d].

    Args:
        width: D, the size of inputs and outputs.
        layers: the number of layers.
        heads: H, which must divide D. Each head has size d = D / H.
        ff_width: the hidden size of the feedforward sublayers. None or 0 means 4D.
        dropout: the dropout rate, applied only in a call that is given a key.
        eps: ε in the feature map.
        short_convolution: pass q, k, v and b through a causal depthwise convolution of width 4. A
            layer's state is then F and their last three values, [B, 3, 3D + H].
        implementation: passed to the operator; see `ops.delta_rule`.
        dtype: the dtype of the linear maps. Parameters and states stay float32.
        rngs: for the initial parameters.
    """

    eps: float = 0.0
    short_convolution: bool = False
    implementation: str = "auto"

    def _mixer(self, rngs: nnx.Rngs) -> HeadedLayer:
        return DeltaNetLayer(self, rngs)


class DeltaNetLayer(_MayConvolve):
    """h + drop(y Wo), where y is the delta rule on a projection of LN(h)."""

    def __init__(self, core: DeltaNet, rngs: nnx.Rngs) -> None:
        super().__init__(core, rngs, implementation=core.implementation)
        self.eps, channels = core.eps, 3 * core.width + core.heads
        self.norm = LayerNorm(core.width, fused=core._fused, rngs=rngs)
        self.project = linear(
            core.width, channels, bias=False, dtype=core.dtype, fused=core._fused, rngs=rngs
        )
        self.convolution = ShortConvolution(channels, rngs) if core.short_convolution else None

    def initial_state(self, batch_size: int) -> Any:
        """The matrix is F, [B, H, d, d]."""
        return self._initial(batch_size, self._zeros(batch_size, self.head_size))

    def matrices(self, state: Any) -> list[jax.Array]:
        return [self._parted(state)[0]]

    def writes(self, h: jax.Array, state: Any) -> tuple[jax.Array, ...]:
        q, k, _, beta, _ = self._inputs(h, self._parted(state)[1])
        return k, q, beta[..., None]

    def _inputs(self, h: jax.Array, recent: Any, **flags: Any) -> tuple[Any, ...]:
        """q, k, v, β and the convolution's state."""
        x = self.project(self.norm(h))
        if self.convolution:
            x, recent = self.convolution(x, recent, **flags)
        q, k, v, b = _split_qkvb(self._split_heads(x))
        return elu_features(q, self.eps), elu_features(k, self.eps), v, jax.nn.sigmoid(b), recent

    def __call__(
        self, h: jax.Array, state: Any, key: jax.Array | None, **flags: Any
    ) -> tuple[jax.Array, Any]:
        f, recent = self._parted(state)
        q, k, v, beta, recent = self._inputs(h, recent, **flags)
        y, f = ops.delta_rule(q, k, v, beta, f, **flags, **self.options)
        return self._merge(h, y, key), self._joined(f, recent)


@dataclass(eq=False, repr=False, kw_only=True)
class SRDeltaNet(HeadedCore):
    """A DeltaNet whose projection is an SRWM, [B, T, D] → [B, T, D].

    An SRWM on each head's softmax(h) emits the delta rule's q, k, v and β. A layer's state is the
    offset W − W0, [B, H, d, 5d + 5], and F, [B, H, d, d]. From
    Irie et al. (2022), https://arxiv.org/abs/2202.05780.

    Args:
        width: D, the size of inputs and outputs.
        layers: the number of layers.
        heads: H, which must divide D. Each head has size d = D / H.
        ff_width: the hidden size of the feedforward sublayers. None or 0 means 4D.
        dropout: the dropout rate, applied only in a call that is given a key.
        radius: bounds each head's ‖W − W0‖, as in `ops.srwm`. 0 gives the published layer, which
            overflows on a long stream.
        unit_heads: as for `SRWM`.
        implementation: passed to both operators; see `ops.srwm`.
        dtype: the dtype of the linear maps. Parameters and states stay float32.
        rngs: for the initial parameters.
    """

    radius: float = 16.0
    unit_heads: int = 0
    implementation: str = "auto"

    def _mixer(self, rngs: nnx.Rngs) -> HeadedLayer:
        return SRDeltaNetLayer(self, rngs)


class SRDeltaNetLayer(_SelfReferential):
    """h + drop(y Wo), where y is `sr_delta_rule` on each head's softmax(h)."""

    def __init__(self, core: SRDeltaNet, rngs: nnx.Rngs) -> None:
        super().__init__(core, rngs)
        self._hold(self._starting_matrix(5 * self.head_size + 5, rngs))

    def initial_state(self, batch_size: int) -> tuple[Any, jax.Array]:
        """The offset W − W0, [B, H, d, 5d + 5], and F, [B, H, d, d]."""
        return self._no_offset(batch_size), self._zeros(batch_size, self.head_size)

    def matrices(self, state: Any) -> list[jax.Array]:
        return [self._w(state[0]), state[1]]

    def writes(self, h: jax.Array, state: Any) -> tuple[jax.Array, ...]:
        return self._writes(jax.nn.softmax(self._split_heads(h)), state[0])

    def __call__(
        self, h: jax.Array, state: Any, key: jax.Array | None, **flags: Any
    ) -> tuple[jax.Array, tuple[Any, jax.Array]]:
        x, (offset, f) = jax.nn.softmax(self._split_heads(h)), state or (None, None)
        state = self._unlabelled(offset), f
        y, (offset, f) = sr_delta_rule(x, self._w0(), state, **flags, **self.options)
        return self._merge(h, y, key), (self._labelled(offset), f)


@dataclass(eq=False, repr=False, kw_only=True)
class FakeSR(HeadedCore):
    """The SRWM's architecture with no writes, and so no memory: [B, T, D] → [B, T, D].

    Each layer is h + (h Wy) Wo and then a feedforward sublayer. It is the control of
    Irie et al. (2022), https://arxiv.org/abs/2202.05780.

    Args:
        width: D, the size of inputs and outputs.
        layers: the number of layers.
        heads: H, which must divide D. Each head has size d = D / H.
        ff_width: the hidden size of the feedforward sublayers. None or 0 means 4D.
        dropout: the dropout rate, applied only in a call that is given a key.
        dtype: the dtype of the linear maps. Parameters and states stay float32.
        rngs: for the initial parameters.
    """

    def _mixer(self, rngs: nnx.Rngs) -> HeadedLayer:
        return FakeSRLayer(self, rngs)


class FakeSRLayer(HeadedLayer):
    """h + drop((h Wy) Wo): an SRWM's y block alone, never written."""

    def __init__(self, core: FakeSR, rngs: nnx.Rngs) -> None:
        super().__init__(core, rngs)
        self.w0 = nnx.Param(self._starting_matrix(self.head_size, rngs))

    def __call__(
        self, h: jax.Array, state: Any, key: jax.Array | None, **flags: Any
    ) -> tuple[jax.Array, tuple[()]]:
        y = jnp.einsum("bthi,hio->btho", self._split_heads(h), self.w0[...])
        return self._merge(h, y, key), ()


register_core("srwm", SRWM)
register_core("deltanet", DeltaNet)
register_core("sr_deltanet", SRDeltaNet)
register_core("fake_sr", FakeSR)
