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
from srwm_smt.ops import checks
from srwm_smt.registry import Registry


def _layer_states(inputs: jax.Array, width: int, state: Any, layers: int) -> tuple[Any, ...]:
    """Checks a core's arguments, and returns a state or None for each layer."""
    checks.floats("inputs", inputs, B=None, T=None, D=width)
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
            h = feedforward(mixer(h, None, None, None)[0], None)
        return None if gates[0] is None else jnp.stack(gates)

    def __call__(
        self,
        inputs: jax.Array,
        state: Any = None,
        reset: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, tuple[Any, ...]]:
        h, states = inputs, list(_layer_states(inputs, self.width, state, len(self.mixers)))
        for i, layer_key in enumerate(split_key(key, len(states))):
            mixer_key, feedforward_key = split_key(layer_key, 2)
            h, states[i] = self.mixers[i](h, states[i], reset, mixer_key)
            h = self.feedforwards[i](h, feedforward_key)
        return h, tuple(states)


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
        radius: r > 0 bounds each head's ‖W − W0‖ by r, as in `ops.srwm`. 0 means no bound.
        softmax_input: use the paper's reinforcement-learning sublayer, h + SRWM(softmax(h)) Wo,
            with the softmax over each head. `gates=1` always uses it.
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
        radius: float = 0.0,
        softmax_input: bool = False,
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
        implementation: str = "auto",
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        settings = CoreSettings(width, layers, heads, ff_width, dropout, dtype, rngs)
        super().__init__(DeltaNetLayer, settings, eps=eps, implementation=implementation)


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
        radius: r > 0 bounds each head's ‖W − W0‖ by r, as in `ops.srwm`. 0 means no bound.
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
        radius: float = 0.0,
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
    ) -> tuple[jax.Array, tuple[()]]:
        checks.floats("inputs", inputs, B=None, T=None, D=self.width)
        h, keys = inputs, split_key(key, len(self.feedforwards))
        for feedforward, layer_key in zip(self.feedforwards, keys, strict=True):
            h = feedforward(h, layer_key)
        return h, ()


class _LSTMLayer(nnx.Module):
    """PyTorch's LSTM, as the paper ran it: gates in the order i, f, g, o, and two biases."""

    def __init__(self, inputs: int, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.from_input = linear(inputs, 4 * width, dtype=dtype, rngs=rngs)
        self.from_hidden = linear(width, 4 * width, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array, state: Any, reset: jax.Array | None) -> tuple[jax.Array, Any]:
        def step(state: Any, from_input: jax.Array) -> tuple[Any, jax.Array]:
            c, h = state
            i, f, g, o = jnp.split((from_input + self.from_hidden(h)).astype(c.dtype), 4, axis=-1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (c, h), h

        return ops.unroll(step, tuple(state), self.from_input(x), reset=reset)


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
    ) -> tuple[jax.Array, tuple[Any, ...]]:
        h, states = inputs, list(_layer_states(inputs, self.input_width, state, len(self.layers)))
        if state is None:
            states = list(self.initial_state(len(inputs)))
        for i, layer_key in enumerate(split_key(key, len(states))):
            h = dropout(h, self.dropout, layer_key) if i else h
            h, states[i] = self.layers[i](h, states[i], reset)
        return h, tuple(states)


CORES = Registry[Core](
    "core",
    {
        "srwm": SRWM,
        "deltanet": DeltaNet,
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
