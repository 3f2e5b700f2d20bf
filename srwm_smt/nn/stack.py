"""What the bundled cores share: their settings, the checks of a call, and a feedforward layer."""

import abc
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from srwm_smt.errors import InputError
from srwm_smt.nn.basic import LayerNorm, dropout, linear, split_key
from srwm_smt.nn.core import Core
from srwm_smt.nn.padding import zeroed
from srwm_smt.ops import checks


def checked(inputs: jax.Array, width: int, reset: Any, mask: Any) -> jax.Array:
    """Checks a core's arguments, and returns the inputs with zeros under the mask."""
    sizes = checks.float_sizes("inputs", inputs, "B T D", {"D": width})
    checks.flags(sizes["B"], sizes["T"], reset=reset, mask=mask)
    return zeroed(inputs, mask)


def layer_states(state: Any, layers: int) -> list[Any]:
    """A state or None for each layer."""
    if state is None:
        return [None] * layers
    if not isinstance(state, tuple | list) or len(state) != layers:
        raise InputError(
            f"state must hold one entry for each of the {layers} layers, as initial_state gives; "
            f"got {jax.tree.structure(state)}."
        )
    return list(state)


@dataclass(eq=False, repr=False)
class Stack(Core):
    """Residual layers of one width. A subclass builds them in `__post_init__(rngs)`."""

    width: int
    _: KW_ONLY
    layers: int = 2
    ff_width: int | None = None
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32
    rngs: InitVar[nnx.Rngs]

    def __call__(
        self,
        inputs: jax.Array,
        state: Any = None,
        reset: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
        mask: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        h, state = self._run(checked(inputs, self.width, reset, mask), state, reset, key, mask)
        return zeroed(h, mask), state

    @property
    def _fused(self) -> bool:
        """Whether norms and linear maps may be kernels. Plain JAX has every kind of derivative."""
        return getattr(self, "implementation", "scan") not in ("scan", "chunked")

    @abc.abstractmethod
    def _run(self, h: jax.Array, state: Any, reset: Any, key: Any, mask: Any) -> tuple[Any, Any]:
        """A call whose h is checked, and zero under the mask. It may output anything there."""


class FeedforwardLayer(nnx.Module):
    """h + drop(Linear(drop(ReLU(Linear(LN(h)))))), on [..., D]."""

    def __init__(self, core: Stack, rngs: nnx.Rngs) -> None:
        self.dropout, hidden = core.dropout, core.ff_width or 4 * core.width
        shared: dict[str, Any] = {"fused": core._fused, "rngs": rngs}
        self.norm = LayerNorm(core.width, **shared)
        self.up = linear(core.width, hidden, dtype=core.dtype, **shared)
        self.down = linear(hidden, core.width, dtype=core.dtype, **shared)

    def __call__(self, h: jax.Array, key: jax.Array | None) -> jax.Array:
        inner_key, outer_key = split_key(key, 2)
        hidden = dropout(self.up(self.norm(h)), self.dropout, inner_key)
        return self.down.added(h, hidden, self.dropout, outer_key, relu_first=True)
