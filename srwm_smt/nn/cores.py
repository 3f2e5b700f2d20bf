"""The sequence cores, and their names in configs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt import ops
from srwm_smt.errors import InputError
from srwm_smt.nn import fast_weights
from srwm_smt.nn.basic import dropout, linear, split_key
from srwm_smt.nn.causal_transformer import CausalTransformer
from srwm_smt.nn.core import Core
from srwm_smt.nn.fast_weights import CoreSettings, DeltaNetLayer, FakeSRLayer, SRDeltaNetLayer
from srwm_smt.nn.gated_delta import GatedDeltaNetLayer
from srwm_smt.nn.padding import zeroed
from srwm_smt.ops import checks
from srwm_smt.registry import Registry


def _checked(inputs: jax.Array, width: int, reset: Any, mask: Any) -> jax.Array:
    """Checks a core's arguments, and returns the inputs with zeros under the mask."""
    batch, length, _ = checks.floats("inputs", inputs, B=None, T=None, D=width)
    checks.flags(batch, length, reset=reset, mask=mask)
    return zeroed(inputs, mask)


def _layer_states(state: Any, layers: int) -> tuple[Any, ...]:
    """A state or None for each layer."""
    if state is None:
        return (None,) * layers
    if not isinstance(state, tuple | list) or len(state) != layers:
        raise InputError(
            f"state must hold one entry for each of the {layers} layers, as initial_state gives; "
            f"got {jax.tree.structure(state)}."
        )
    return tuple(state)


class _HeadedCore(Core):
    """Layers of one headed sublayer and one feedforward sublayer each."""

    def __init__(self, mixer: Callable[..., Any], settings: CoreSettings, **options: Any) -> None:
        self.width, layers, _, ff_width, dropout, dtype, rngs = settings
        self.mixers = nnx.List(mixer(settings, **options) for _ in range(layers))
        self.feedforwards = _feedforwards(self.width, layers, ff_width, dropout, dtype, rngs)

    def initial_state(self, batch_size: int) -> tuple[Any, ...]:
        return tuple(mixer.initial_state(batch_size) for mixer in self.mixers)

    def fast_weight_norm(self, state: Any) -> jax.Array | None:
        norms = [m.fast_weight_norm(s) for m, s in zip(self.mixers, state, strict=True)]
        return None if norms[0] is None else jnp.stack(norms).max()

    def write_gates(self, inputs: jax.Array) -> jax.Array | None:
        h, gates = inputs, []
        for mixer, feedforward in zip(self.mixers, self.feedforwards, strict=True):
            gates.append(mixer.write_gates(h))
            h = feedforward(mixer(h, None, None)[0], None)
        return None if gates[0] is None else jnp.stack(gates)

    def __call__(
        self,
        inputs: jax.Array,
        state: Any = None,
        reset: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, tuple[Any, ...]]:
        h = _checked(inputs, self.width, reset, mask)
        states = list(_layer_states(state, len(self.mixers)))
        for i, layer_key in enumerate(split_key(key, len(states))):
            mixer_key, feedforward_key = split_key(layer_key, 2)
            h, states[i] = self.mixers[i](h, states[i], mixer_key, reset=reset, mask=mask)
            h = self.feedforwards[i](h, feedforward_key)
        return zeroed(h, mask), tuple(states)


def _feedforwards(
    width: int, layers: int, hidden: int | None, dropout: float, dtype: DTypeLike, rngs: nnx.Rngs
) -> nnx.List:
    return nnx.List(
        fast_weights.FeedforwardLayer(width, hidden or 4 * width, dropout, dtype, rngs)
        for _ in range(layers)
    )


class SRWM(_HeadedCore):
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

    def __init__(
        self,
        width: int,
        *,
        layers: int = 2,
        heads: int = 8,
        ff_width: int | None = None,
        dropout: float = 0.0,
        gates: int = 4,
        writes: str = "yqkb",
        radius: float = 16.0,
        softmax_input: bool = False,
        short_convolution: bool = False,
        query_scale: float = 1.0,
        gate_mean: float = 0.0,
        implementation: str = "auto",
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            fast_weights.SRWMLayer,
            CoreSettings(width, layers, heads, ff_width, dropout, dtype, rngs),
            gates=gates,
            writes=writes,
            radius=radius,
            softmax_input=softmax_input or gates == 1,
            convolves=short_convolution,
            query_scale=query_scale,
            gate_mean=gate_mean,
            implementation=implementation,
        )


class DeltaNet(_HeadedCore):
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

    def __init__(
        self,
        width: int,
        *,
        layers: int = 2,
        heads: int = 8,
        ff_width: int | None = None,
        dropout: float = 0.0,
        eps: float = 0.0,
        short_convolution: bool = False,
        implementation: str = "auto",
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        settings = CoreSettings(width, layers, heads, ff_width, dropout, dtype, rngs)
        options = {"eps": eps, "convolves": short_convolution, "implementation": implementation}
        super().__init__(DeltaNetLayer, settings, **options)


class GatedDeltaNet(_HeadedCore):
    """The delta rule with a learned decay, [B, T, D] → [B, T, D].

    Each layer is h + (RMSNorm(y) ⊙ SiLU(x Wg)) Wo and then a feedforward sublayer, with x = LN(h).
    q, k and v are linear maps of x, each through a causal depthwise convolution of width 4 and
    SiLU; k has length 1 and q length 1/√d. y is `ops.delta_rule` of them, with β = σ(x Wb) and the
    log decay −A · softplus(x Wa + b). A layer's state is F, [B, H, d, d], and the convolution's
    last three inputs, [B, 3, 3D]. From Yang et al. (2024), https://arxiv.org/abs/2412.06464.

    Args:
        width: D, the size of inputs and outputs.
        layers: the number of layers.
        heads: H, which must divide D. Each head has size d = D / H.
        ff_width: the hidden size of the feedforward sublayers. None or 0 means 4D.
        dropout: the dropout rate, applied only in a call that is given a key.
        negative_eigenvalues: double β, so that a write can reflect the state (Grazzi et al., 2024).
        implementation: passed to the operator; see `ops.delta_rule`.
        dtype: the dtype of the linear maps. Parameters and states stay float32.
        rngs: for the initial parameters.
    """

    def __init__(
        self,
        width: int,
        *,
        layers: int = 2,
        heads: int = 8,
        ff_width: int | None = None,
        dropout: float = 0.0,
        negative_eigenvalues: bool = False,
        implementation: str = "auto",
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            GatedDeltaNetLayer,
            CoreSettings(width, layers, heads, ff_width, dropout, dtype, rngs),
            negative_eigenvalues=negative_eigenvalues,
            implementation=implementation,
        )


class SRDeltaNet(_HeadedCore):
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
        implementation: passed to both operators; see `ops.srwm`.
        dtype: the dtype of the linear maps. Parameters and states stay float32.
        rngs: for the initial parameters.
    """

    def __init__(
        self,
        width: int,
        *,
        layers: int = 2,
        heads: int = 8,
        ff_width: int | None = None,
        dropout: float = 0.0,
        radius: float = 16.0,
        implementation: str = "auto",
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        settings = CoreSettings(width, layers, heads, ff_width, dropout, dtype, rngs)
        super().__init__(SRDeltaNetLayer, settings, radius=radius, implementation=implementation)


class FakeSR(_HeadedCore):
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

    def __init__(
        self,
        width: int,
        *,
        layers: int = 2,
        heads: int = 8,
        ff_width: int | None = None,
        dropout: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        settings = CoreSettings(width, layers, heads, ff_width, dropout, dtype, rngs)
        super().__init__(FakeSRLayer, settings)


class Feedforward(Core):
    """Residual feedforward sublayers with no memory, [B, T, D] → [B, T, D]. The state is ().

    Args:
        width: D, the size of inputs and outputs.
        layers: the number of sublayers. With 0 it is the identity.
        ff_width: the hidden size of the feedforward sublayers. None or 0 means 4D.
        dropout: the dropout rate, applied only in a call that is given a key.
        dtype: the dtype of the linear maps. Parameters and states stay float32.
        rngs: for the initial parameters.
    """

    def __init__(
        self,
        width: int,
        *,
        layers: int = 2,
        ff_width: int | None = None,
        dropout: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.width = width
        self.feedforwards = _feedforwards(width, layers, ff_width, dropout, dtype, rngs)

    def initial_state(self, batch_size: int) -> tuple[()]:
        return ()

    def __call__(
        self,
        inputs: jax.Array,
        state: Any = None,
        reset: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, tuple[()]]:
        h, keys = _checked(inputs, self.width, reset, mask), split_key(key, len(self.feedforwards))
        for feedforward, layer_key in zip(self.feedforwards, keys, strict=True):
            h = feedforward(h, layer_key)
        return zeroed(h, mask), ()


class _LSTMLayer(nnx.Module):
    """PyTorch's LSTM, as the paper ran it: gates in the order i, f, g, o, and two biases."""

    def __init__(self, inputs: int, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.from_input = linear(inputs, 4 * width, dtype=dtype, rngs=rngs)
        self.from_hidden = linear(width, 4 * width, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array, state: Any, **flags: Any) -> tuple[jax.Array, Any]:
        def step(state: Any, from_input: jax.Array) -> tuple[Any, jax.Array]:
            c, h = state
            i, f, g, o = jnp.split((from_input + self.from_hidden(h)).astype(c.dtype), 4, axis=-1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (c, h), h

        return ops.unroll(step, tuple(state), self.from_input(x), **flags)


class LSTM(Core):
    """Stacked LSTM layers, [B, T, input_width] → [B, T, D].

    A layer's state is (c, h), [B, D] each.

    Args:
        width: D, the size of the outputs and the states.
        layers: the number of layers.
        input_width: the size of the inputs. None means D.
        dropout: the dropout rate between layers, applied only in a call that is given a key.
        dtype: the dtype of the linear maps. Parameters and states stay float32.
        rngs: for the initial parameters.
    """

    def __init__(
        self,
        width: int,
        *,
        layers: int = 1,
        input_width: int | None = None,
        dropout: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.width, self.input_width, self.dropout = width, input_width or width, dropout
        self.layers = nnx.List(
            _LSTMLayer(width if i else self.input_width, width, dtype, rngs) for i in range(layers)
        )

    def initial_state(self, batch_size: int) -> tuple[Any, ...]:
        shape = (batch_size, self.width)
        return tuple(
            (jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)) for _ in self.layers
        )

    def __call__(
        self,
        inputs: jax.Array,
        state: Any = None,
        reset: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, tuple[Any, ...]]:
        h = _checked(inputs, self.input_width, reset, mask)
        states = list(_layer_states(state, len(self.layers)))
        if state is None:
            states = list(self.initial_state(len(inputs)))
        for i, layer_key in enumerate(split_key(key, len(states))):
            h = dropout(h, self.dropout, layer_key) if i else h
            h, states[i] = self.layers[i](h, states[i], reset=reset, mask=mask)
        return h, tuple(states)


CORES = Registry[Core](
    "core",
    {
        "srwm": SRWM,
        "deltanet": DeltaNet,
        "gated_deltanet": GatedDeltaNet,
        "sr_deltanet": SRDeltaNet,
        "fake_sr": FakeSR,
        "lstm": LSTM,
        "feedforward": Feedforward,
        "transformer": CausalTransformer,
    },
)


def register_core(name: str, factory: Callable[..., Core]) -> None:
    """Makes a core available to configs, or replaces the one of this name.

    Args:
        name: the value of `core.name` that selects it.
        factory: called with `width` and `rngs`, and with whichever of `dtype` and the `core`
            config fields its signature names. It returns a `Core`.
    """
    CORES.register(name, factory)


def make_core(name: str, width: int, *, rngs: nnx.Rngs, **settings: Any) -> Core:
    """Builds a core by name, passing it those `settings` that its constructor names."""
    return CORES.build(name, settings, width=width, rngs=rngs)
