"""The built-in operators: each one's public function, and its record."""

import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.errors import InputError
from srwm_smt.ops import checks, chunked, cpu
from srwm_smt.ops.dispatch import register_operator
from srwm_smt.ops.pallas import operators as pallas
from srwm_smt.ops.pallas.delta_rule import delta_rule as pallas_delta_rule
from srwm_smt.ops.pallas.srwm import srwm as pallas_srwm
from srwm_smt.ops.parity import normal
from srwm_smt.ops.records import Operator
from srwm_smt.ops.selection import REMAT_STEPS
from srwm_smt.ops.sequence import unroll
from srwm_smt.ops.steps import BLOCKS, delta_rule_step, shrink, srwm_step

# Few-shot episodes, an RL unroll and a delayed-label stream, then long sequences.
_SHAPES = [(128, 6, 16, 16), (16, 50, 16, 16), (32, 150, 16, 16)]
_SHAPES += [(8, 1024, 16, 16), (8, 10240, 16, 16)]


def srwm(
    x: jax.Array,
    w0: jax.Array,
    state: jax.Array | None = None,
    *,
    reset: jax.Array | None = None,
    mask: jax.Array | None = None,
    gates: int = 4,
    writes: str = BLOCKS,
    radius: float = 0.0,
    unit_heads: int = 0,
    implementation: str = "auto",
    interpret: Any = False,
) -> tuple[jax.Array, jax.Array]:
    """Runs a self-referential weight matrix over sequences; `srwm_step` has the equations.

    From Irie et al. (2022), https://arxiv.org/abs/2202.05780.

    Args:
        x: [B, T, H, d]. No activation is applied to it.
        w0: [H, d, m] or [B, H, d, m], with columns y, q, k, b; m = d_out + 2d + gates.
        state: [B, H, d, m], the offset W − w0. None means zeros.
        reset: [B, T] bool; zero the state before that step.
        mask: [B, T] bool; where false, the state passes through, y is zero, and the input has no
            effect and no gradient. A reset acts whatever the mask says.
        gates: 4 for one learning rate per block, or 1 for a shared one.
        writes: the letters of "yqkb" whose blocks may change.
        radius: r > 0 keeps each head's ‖W − w0‖ below r, by dividing that offset by
            √(1 + ‖W − w0‖² / r²) after each write. 0 is the published, unbounded form.
        unit_heads: the first n heads scale their keys and queries to unit length, which suits
            recall. The others take the published softmax, which suits a discrete state.
        implementation: "scan", "cpu", "pallas_mosaic", "pallas_gpu", "pallas_tpu", or "auto",
            which `explain` describes. The kernels support neither float64, which "auto" detects,
            nor forward-mode and higher-order derivatives, which it cannot.
        interpret: True runs a Pallas kernel in an interpreter, on any device. It may also be a
            `pltpu.InterpretParams` for "pallas_tpu", or a `plgpu.InterpretGPUParams` for
            "pallas_mosaic". It has no effect on other implementations.

    Returns:
        y [B, T, H, d_out] in the dtype of x, and the last state [B, H, d, m], in float32 or
        wider.
    """
    if gates not in (1, 4):
        raise InputError(f"gates must be 4 or 1, got {gates!r}.")
    if not isinstance(writes, str) or not set(writes) <= set(BLOCKS):
        raise InputError(f"writes must be a string of letters from {BLOCKS!r}, got {writes!r}.")
    if not isinstance(radius, numbers.Real) or not 0 <= radius < math.inf:
        raise InputError(f"radius must be a positive Python number, or 0 for none, got {radius!r}.")
    rule = {"gates": gates, "writes": writes, "radius": float(radius), "unit_heads": unit_heads}
    how = {"implementation": implementation, "interpret": interpret}
    y, state = _srwm(x, w0, state, reset=reset, mask=mask, **how, **rule)
    return y.astype(jnp.result_type(x)), state


def _srwm_scan(
    x: jax.Array,
    w0: jax.Array,
    state: jax.Array,
    gates: int,
    writes: str,
    radius: float,
    unit_heads: int,
    **flags: Any,
) -> tuple[jax.Array, jax.Array]:
    """The step carries W, and the state is W − w0."""

    def step(w: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        w, y = srwm_step(w, x, gates=gates, writes=writes, unit_heads=unit_heads)
        return w0 + shrink(w - w0, radius) if radius else w, y

    y, w = unroll(step, w0 + state, x, **flags, reset_state=w0, remat=REMAT_STEPS)
    return y, w - w0


def check_unit_heads(unit_heads: Any, heads: int) -> None:
    """Raises unless it is a whole number of the heads."""
    if not isinstance(unit_heads, numbers.Integral) or not 0 <= int(unit_heads) <= heads:
        raise InputError(f"unit_heads must be from 0 to the {heads} heads, got {unit_heads!r}.")


def _srwm_sizes(sizes: Mapping[str, int], gates: int, unit_heads: int, **_: Any) -> dict[str, int]:
    d, m = sizes["d"], sizes["m"]
    check_unit_heads(unit_heads, sizes["H"])
    if m <= 2 * d + gates:
        raise InputError(
            f"w0 must have m = d_out + 2d + gates columns, so more than {2 * d + gates} "
            f"for d={d} and gates={gates}, got {m}."
        )
    return {"d_out": m - 2 * d - gates}


def _srwm_inputs(rng: np.random.Generator, sizes: Mapping[str, int], gates: int, **_: Any) -> Any:
    sizes, scale = {**sizes, "m": sizes["d_out"] + 2 * sizes["d"] + gates}, sizes["d"] ** -0.5
    x, w0, state = (scale * normal(rng, axes, sizes) for axes in ("B T H d", "H d m", "B H d m"))
    return x, w0, state / 4


_srwm = register_operator(
    Operator(
        "srwm",
        srwm_step,
        inputs={"x": "B T H d", "w0": "B? H d m"},
        state="B H d m",
        implementations=(
            cpu.implementation(lambda *arrays, **options: cpu.srwm(*arrays, **options)),
            *pallas.implementations(pallas_srwm, d=64, d_out=256),
        ),
        options={"gates": 4, "writes": BLOCKS, "radius": 0.0, "unit_heads": 0},
        scan=_srwm_scan,
        derived_sizes=_srwm_sizes,
        random_inputs=_srwm_inputs,
        benchmark_shapes=_SHAPES,
        doctor_shapes=[(16, 50, 16, 16), (2, 512, 16, 16)],
        doctor_cases={
            "one step": (1, 16, {}),
            "bounded": (70, 16, {"radius": 16.0}),
            "unit heads": (70, 16, {"radius": 16.0, "unit_heads": 1}),
            "d = 64": (70, 64, {}),
        },
    )
)


def delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    beta: jax.Array,
    state: jax.Array | None = None,
    *,
    log_decay: jax.Array | None = None,
    reset: jax.Array | None = None,
    mask: jax.Array | None = None,
    implementation: str = "auto",
    interpret: Any = False,
) -> tuple[jax.Array, jax.Array]:
    """Runs the delta rule over sequences; `delta_rule_step` has the equations.

    From Schlag et al. (2021). The chunked form is that of Yang et al. (2024).

    Args:
        q: [B, T, H, d_k]. No scaling or feature map is applied to q or k.
        k: [B, T, H, d_k]. The state can blow up if β‖k‖² exceeds 2.
        v: [B, T, H, d_v].
        beta: [B, T, H], in (0, 2). With unit keys, β > 1 gives a negative eigenvalue.
        state: [B, H, d_k, d_v]. None means zeros.
        log_decay: g ≤ 0; the state is multiplied by exp(g) before each write. [B, T, H] is Gated
            DeltaNet's rule, and [B, T, H, d_k] that of Kimi Delta Attention. None means 0.
        reset: [B, T] bool; zero the state before that step.
        mask: as for `srwm`.
        implementation: as for `srwm`, or "chunked", which supports all that "scan" does.
        interpret: as for `srwm`.

    Returns:
        y [B, T, H, d_v] in the dtype of v, and the last state [B, H, d_k, d_v], in float32 or
        wider.
    """
    operator, gates = _delta_rule, []
    if log_decay is not None:
        checks.float_array("log_decay", log_decay)
        operator, gates = _channel_gated if len(log_decay.shape) > 3 else _gated, [log_decay]
    how = {"implementation": implementation, "interpret": interpret}
    y, state = operator(q, k, v, beta, *gates, state, reset=reset, mask=mask, **how)
    return y.astype(jnp.result_type(v)), state


def _delta_rule_inputs(decay: str, rng: np.random.Generator, sizes: Mapping[str, int]) -> Any:
    q, k = normal(rng, "B T H d_k", sizes), normal(rng, "B T H d_k", sizes)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    beta = rng.random(k.shape[:3], np.float32)
    v, state = normal(rng, "B T H d_v", sizes), normal(rng, "B H d_k d_v", sizes)
    if not decay:
        return q, k, v, beta, state
    # Like a new `GatedDeltaNet`'s: mostly between −0.01 and −1.
    return q, k, v, 2 * beta, -np.exp(1.5 * normal(rng, decay, sizes) - 2.5), state


def _register_delta_rule(name: str, decay: str = "", **fields: Any) -> Any:
    inputs = {"q": "B T H d_k", "k": "B T H d_k", "v": "B T H d_v", "beta": "B T H"}
    return register_operator(
        Operator(
            name,
            delta_rule_step,
            inputs=inputs | ({"log_decay": decay} if decay else {}),
            state="B H d_k d_v",
            implementations=(
                cpu.implementation(lambda *arrays, **options: cpu.delta_rule(*arrays, **options)),
                *pallas.implementations(pallas_delta_rule, d_k=256, d_v=256),
                chunked.IMPLEMENTATION,
            ),
            random_inputs=functools.partial(_delta_rule_inputs, decay),
            **fields,
        )
    )


_WIDE_SHAPES = [(2, 1024, 8, 64), (2, 1024, 8, 128)]
_delta_rule = _register_delta_rule(
    "delta_rule",
    benchmark_shapes=[*_SHAPES, *_WIDE_SHAPES, (2, 10240, 8, 64)],
    doctor_shapes=[(2, 256, 8, 64)],
    doctor_cases={"d = 128": (70, 128, {})},
)
_gated = _register_delta_rule(
    "gated_delta_rule", "B T H", benchmark_shapes=_WIDE_SHAPES, doctor_shapes=()
)
_channel_gated = _register_delta_rule(
    "channel_gated_delta_rule", "B T H d_k", benchmark_shapes=_WIDE_SHAPES, doctor_shapes=()
)
