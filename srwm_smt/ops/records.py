"""What an operator is. Dispatch, parity checks, benchmarks and the doctor read these records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from srwm_smt.ops.devices import Devices


@dataclass(frozen=True, eq=False)
class Implementation:
    """A faster way to compute an operator, and the calls that it supports.

    `unsupported` and `avoid` are given a description of the call, with the attributes `sizes`
    (a dictionary by axis name), `options`, `dtype`, `platform`, `devices.kind` and
    `devices.capability`. Each returns None, or a reason that completes a sentence about the
    implementation, such as "supports d up to 64; got 65".

    Args:
        name: what callers pass as `implementation`.
        function: (*inputs, state, **options) → (y, state) over whole sequences. The arrays are
            already checked, and share one dtype, float32 or wider.
        platform: "cpu", "cuda", "rocm" or "tpu" for a kernel. None means any device.
        unsupported: why it cannot run a call. `auto` then skips it, and naming it is an error.
        avoid: why `auto` should skip it for a call that it can run.
        resets: whether `function` takes the keyword `reset`, [B, T] bool or None. If it does
            not, calls with resets are unsupported.
        masks: the same for `mask`. The inputs are already zero under it, and y is zeroed after.
        interpret: whether `function` takes the keyword `interpret`, as a Pallas kernel does.
        optional_state: whether `function` accepts None in place of a state of zeros.
    """

    name: str
    function: Callable[..., tuple[Any, Any]]
    _: KW_ONLY
    platform: str | None = None
    unsupported: Callable[["Call"], str | None] | None = None
    avoid: Callable[["Call"], str | None] | None = None
    resets: bool = False
    masks: bool = False
    interpret: bool = False
    optional_state: bool = False


@dataclass(frozen=True, eq=False)
class Operator:
    """A recurrence: its step, its shapes and its implementations. See `register_operator`.

    A shape is a string of axis names, such as "B T H d". An axis has one size throughout a call.
    "B?" is a batch axis that the caller may leave out.

    Args:
        name: its name in messages, benchmarks and `bench.random_inputs`.
        step: (state, *inputs, **options) → (state, y [B, ...]) for one time step.
        inputs: the shape of each float input, in order. Those that start with "B T" reach `step`
            without their T axis, and the others whole.
        state: the shape of the state, which starts with B. It is zero at first and after a reset.
        implementations: in the order that `auto` tries them. Its last resort is "scan", which
            runs `step` under `unroll` and is the reference for all the others.
        options: the default of each keyword option. Their values must be hashable.
        scan: (*inputs, state, *, reset, **options) → (y, state), to replace the default "scan"
            where `step` carries something other than the state. Masked calls also give it `mask`.
        derived_sizes: (sizes, **options) → the sizes of further axes, by name. It may raise.
        random_inputs: (a NumPy generator, sizes, **options) → float32 inputs and a state on which
            the recurrence is stable. By default each is normal, with variance 1 / its last size.
        benchmark_shapes: the (B, T, H, d) that `bench.run` times by default.
        doctor_shapes: the (B, T, H, d) that the doctor times.
        doctor_cases: by label, the (T, d, options) at which the doctor checks parity, besides
            T = 70 and d = 16.
    """

    name: str
    step: Callable[..., tuple[Any, Any]]
    _: KW_ONLY
    inputs: Mapping[str, str]
    state: str
    implementations: Sequence[Implementation] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    scan: Callable[..., tuple[Any, Any]] | None = None
    derived_sizes: Callable[..., Mapping[str, int]] | None = None
    random_inputs: Callable[..., Sequence[Any]] | None = None
    benchmark_shapes: Sequence[tuple[int, ...]] = ((16, 50, 16, 16), (8, 1024, 16, 16))
    doctor_shapes: Sequence[tuple[int, ...]] = ((16, 50, 16, 16),)
    doctor_cases: Mapping[str, tuple[int, int, Mapping[str, Any]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    """All that decides which implementation runs one call of an operator, and which of its code."""

    operator: Operator
    sizes: Mapping[str, int]
    options: Mapping[str, Any]
    implementation: str
    resets: bool
    interpret: Any
    dtype: Any
    devices: Devices
    platform: str
    masks: bool = False
