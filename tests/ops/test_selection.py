"""What `auto` chooses, what is lowered for each platform, and the check before training."""

import contextlib
import functools
import re
import sys
import types
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, PartitionSpec

from srwm_smt import InputError, bench, ops
from srwm_smt.ops import convolution, cpu, devices, products, selection
from srwm_smt.ops.verification import verify_kernels
from srwm_smt.training import mesh
from tests import cards, marks
from tests.helpers import assert_close
from tests.ops.test_operators import public

H100 = "NVIDIA H100 80GB HBM3"
GPU = cards.GPU_KERNEL
GPU_REASON = "preferred on cuda" if GPU == "pallas_mosaic" else "needs JAX 0.11 or later"
KERNELS = {"cuda": GPU, "tpu": "pallas_tpu"}
DELTA_RULE_PASSES = ["outputs", "cotangents", "through_state", "through_cotangent"]
CALLS = {
    "cpu": "@srwm_smt_recurrence",
    "cuda": r"custom_call @\S*(?:triton|mosaic_gpu)",
    "tpu": "@tpu_custom_call",
}
every_operator = marks.cases("operator", selection.OPERATORS, quick=lambda name: name == "srwm")


def on(kind, count=None):
    """A mesh of devices that this machine need not have."""
    if kind is None:
        return contextlib.nullcontext()
    platform = "tpu" if kind.startswith("TPU") else "cuda"
    device = AbstractDevice(device_kind=kind, num_cores=1, platform=platform)
    axes = ((count,), ("data",), (AxisType.Auto,)) if count else ((), ())
    return jax.sharding.use_abstract_mesh(AbstractMesh(*axes, abstract_device=device))


def kernel_names(operator):
    if operator == "srwm":
        return ["srwm_forward", "srwm_backward"]
    return [f"delta_rule_{name}" for name in DELTA_RULE_PASSES]


def kernel_calls(function, arguments, platform, kind):
    """The text of both passes, lowered for `platform`, and its count of each platform's calls."""
    gradient = jax.jit(jax.grad(lambda xs: sum(x.sum() for x in function(*xs))))
    with on(kind):
        text = gradient.trace(arguments).lower(lowering_platforms=(platform,)).as_text()
    return text, {name: n for name, call in CALLS.items() if (n := len(re.findall(call, text)))}


@marks.cases("operator", selection.OPERATORS, lambda name: name in ("srwm", "gated_delta_rule"))
@pytest.mark.parametrize(("platform", "kind"), [("tpu", "TPU v4"), ("cuda", H100)])
@marks.cases(
    "d d_out resets", [(16, 16, False), (5, 19, True), (64, 64, True)], quick=lambda d, *_: d == 5
)
def test_each_direction_lowers_to_a_kernel(operator, platform, kind, d, d_out, resets):
    function = functools.partial(
        public(operator),
        reset=np.eye(2, 70, dtype=bool) if resets else None,
        implementation=KERNELS[platform],
    )
    arguments = bench.random_inputs(operator, 2, 70, 3, d, d_out=d_out)
    text, calls = kernel_calls(function, arguments, platform, kind)
    assert calls == {platform: len(kernel_names(operator))}
    assert all(name in text for name in kernel_names(operator))


@pytest.mark.parametrize(("platform", "kind"), [("tpu", None), ("cuda", H100)])
@marks.cases("d", [16, 64], quick=lambda d: d == 16)
def test_the_bounded_srwm_lowers_to_kernels(platform, kind, d):
    function = functools.partial(ops.srwm, radius=16.0, implementation=KERNELS[platform])
    arguments = bench.random_inputs("srwm", 2, 70, 3, d)
    assert kernel_calls(function, arguments, platform, kind)[1] == {platform: 2}


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "kind"), [("tpu", None), ("cuda", H100)])
def test_kernels_lower_under_vmap_and_with_64_bit_types_on(platform, kind):
    arguments = [x[None].repeat(2, 0) for x in bench.random_inputs("srwm", 2, 70, 3, 16)]
    with jax.enable_x64():
        assert kernel_calls(jax.vmap(ops.srwm), arguments, platform, kind)[1] == {platform: 2}


@every_operator
@pytest.mark.parametrize(
    ("platform", "kind", "calls"),
    [
        ("cpu", None, {"cpu": 2}),
        ("tpu", None, {"tpu": 2}),
        ("cuda", H100, {"cuda": 2}),
        ("cuda", "Tesla T4", {}),
        ("cuda", None, {}),
        ("rocm", None, {}),
    ],
)
def test_auto_follows_the_platform_that_is_lowered_for(use, operator, platform, kind, calls):
    use("cpu")
    arguments = bench.random_inputs(operator, 2, 9, 3, 4)
    if platform in KERNELS:
        calls = dict.fromkeys(calls, len(kernel_names(operator)))
    assert kernel_calls(public(operator), arguments, platform, kind)[1] == calls


@pytest.mark.parametrize(
    ("operator", "length", "d", "platform", "kind", "implementation", "reason"),
    [
        ("srwm", 9, 16, "cuda", "NVIDIA A100-SXM4-40GB", GPU, GPU_REASON),
        ("srwm", 9, 16, "cuda", "NVIDIA L4", GPU, GPU_REASON),
        ("srwm", 9, 16, "cuda", "Tesla T4", "scan", "capability 8.0, and this GPU has 7.5"),
        ("srwm", 9, 16, "cuda", "NVIDIA Z9", "scan", "GPU of a known kind"),
        ("srwm", 9, 16, "rocm", None, "scan", "no kernel for this platform"),
        ("srwm", 9, 65, "tpu", None, "scan", "d up to 64"),
        ("srwm", 9, 16, "tpu", H100, "scan", "needs a TPU"),
        ("delta_rule", 9, 128, "tpu", "TPU v5 lite", "pallas_tpu", "preferred on tpu"),
        ("delta_rule", 9, 257, "tpu", None, "chunked", "d_k up to 256"),
        ("delta_rule", 9, 16, "cuda", "Tesla V100-SXM2-16GB", "chunked", "has 7.0"),
        ("delta_rule", 1, 16, "cuda", "Tesla T4", "scan", "7.5. `chunked` gains nothing"),
    ],
)
def test_explain_says_what_and_why(operator, length, d, platform, kind, implementation, reason):
    arguments = bench.random_inputs(operator, 1, length, 1, d)
    with on(kind):
        choice = ops.explain(public(operator), *arguments, platform=platform)
    assert choice.implementation == implementation
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("capability", "kind", "implementation"),
    [
        ("8.6", None, GPU),
        ("7.5", None, "scan"),
        ("13.0", "NVIDIA Z9", GPU),
        ("7.5", H100, GPU),
        ("9.0", "Tesla T4", "scan"),
    ],
)
def test_the_local_gpu_counts_unless_a_mesh_names_another(
    monkeypatch, capability, kind, implementation
):
    local = types.SimpleNamespace(device_kind="NVIDIA Z9", compute_capability=capability)
    monkeypatch.setattr(devices, "_local_cuda_device", lambda: local)
    with on(kind):
        choice = ops.explain(ops.srwm, *bench.random_inputs("srwm", 1, 2, 1, 4), platform="cuda")
    assert choice.implementation == implementation


def test_explain_takes_shapes_and_options(use):
    use("cpu")
    x, w0, _ = jax.eval_shape(lambda: bench.random_inputs("srwm", 2, 3, 1, 4, gates=1))
    reset = jax.ShapeDtypeStruct((2, 3), bool)
    assert ops.explain(ops.srwm, x, w0=w0, reset=reset, gates=1).implementation == "cpu"
    assert ops.explain(ops.srwm, x, w0, gates=1, implementation="scan") == ("scan", "It was named.")
    with pytest.raises(InputError, match="Unknown platform 'gpu'"):
        ops.explain(ops.srwm, x, w0, platform="gpu")
    with pytest.raises(InputError, match=r"must be a registered operator's function"):
        ops.explain("srwm", x, w0)


@pytest.mark.parametrize(("platform", "kind"), [("tpu", "TPU v4"), ("cuda", H100)])
def test_on_many_devices_a_kernel_is_taken_only_inside_shard_map(platform, kind):
    x, w0, _ = bench.random_inputs("srwm", 4, 3, 1, 4)
    chosen = []

    def ask(x):
        chosen.append(ops.explain(ops.srwm, x, w0, platform=platform))
        return x

    with on(kind, count=4):
        ask(x)
        split = PartitionSpec("data")
        jax.eval_shape(jax.shard_map(ask, in_specs=split, out_specs=split), x)
    assert [choice.implementation for choice in chosen] == ["scan", KERNELS[platform]]
    assert "inside `shard_map`" in chosen[0].reason


@every_operator
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_auto_serves_a_batch_that_jit_shards(operator, axis_type):
    function, arguments = public(operator), bench.random_inputs(operator, 2, 9, 3, 4)
    gradient = jax.jit(jax.grad(lambda xs: function(*xs)[0].sum()))
    expected = gradient(arguments)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), axis_types=(axis_type,))):
        sharded = [
            jax.device_put(x, PartitionSpec("data" if len(x) == 2 else None)) for x in arguments
        ]
        assert_close(gradient(tuple(sharded)), expected)


def test_a_sharded_argument_shows_its_mesh():
    x, w0, _ = bench.random_inputs("srwm", 4, 3, 1, 4)
    assert "mesh has cpu" in ops.explain(ops.srwm, mesh.shard_batch(x), w0, platform="tpu").reason


@pytest.mark.parametrize(
    ("implementation", "d", "kind", "message"),
    [
        ("chunked", 4, None, "Unknown srwm implementation 'chunked'"),
        ("pallas_tpu", 65, None, "supports d up to 64; got 65"),
        ("pallas_gpu", 4, "Tesla T4", "needs compute capability 8.0"),
    ],
)
def test_a_named_implementation_that_cannot_serve_raises(implementation, d, kind, message):
    with on(kind), pytest.raises(InputError, match=message):
        ops.srwm(*bench.random_inputs("srwm", 1, 2, 1, d), implementation=implementation)


@every_operator
def test_a_pallas_kernel_limits_the_output_width(operator):
    arguments = bench.random_inputs(operator, 1, 2, 1, 4, d_out=257)
    with pytest.raises(InputError, match="up to 256; got 257"):
        public(operator)(*arguments, implementation="pallas_tpu")


def wrong_gradient(kernel, x, *rest, **options):
    return kernel(2 * x - jax.lax.stop_gradient(x), *rest, **options)


def no_compiler(kernel, x, *rest, **options):
    return jax.ffi.ffi_call("absent", x)(x), kernel(x, *rest, **options)[1]


@marks.cases(
    "operator fault message",
    [
        ("srwm", wrong_gradient, r"falls back to `scan`: `cpu` failed .* in gradient 0 by 1\.0e"),
        ("delta_rule", no_compiler, "falls back to `chunked`: `cpu` failed .*absent"),
    ],
    quick=lambda operator, *_: operator == "srwm",
)
def test_a_faulty_kernel_is_a_warning_and_then_unused(
    use, monkeypatch, capfd, operator, fault, message
):
    use("cpu")
    monkeypatch.setattr(selection, "failed", {})
    monkeypatch.setattr(cpu, operator, functools.partial(fault, getattr(cpu, operator)))
    function, arguments = public(operator), bench.random_inputs(operator, 1, 9, 1, 17)
    model = jax.jit(lambda *xs: function(*xs))
    with pytest.warns(RuntimeWarning, match=message):
        verify_kernels(model, *arguments)
    assert re.search(r"falls back to plain JAX .* `cpu` failed its check", capfd.readouterr().err)
    assert "failed its check" in ops.explain(function, *arguments).reason
    scan = functools.partial(function, implementation="scan")
    bench.check_parity(model, scan, arguments)
    assert_close(model(*arguments), scan(*arguments))


def test_a_sound_kernel_is_named_and_passes_with_no_warning(use, capfd):
    use("cpu")
    arguments = bench.random_inputs("srwm", 2, 100, 1, 5, d_out=7, gates=1)
    function = functools.partial(ops.srwm, reset=np.eye(2, 100, dtype=bool), gates=1, writes="y")
    with warnings.catch_warnings(action="error"):
        verify_kernels(function, *arguments)
    assert not selection.failed
    assert capfd.readouterr() == ("", "Kernel: ops.srwm uses `cpu`.\n")


@pytest.mark.filterwarnings("ignore:Using the slower")
@pytest.mark.parametrize(
    ("card", "d", "reason"),
    [
        (None, 4, "`cpu` is not available: it was not built"),
        ("T4", 4, "`pallas_mosaic` needs compute capability 8.0, and this GPU has 7.5"),
        ("A100", 4, "`pallas_gpu` is not available with JAX"),
        ("TPU", 65, "`pallas_tpu` supports d up to 64"),
    ],
)
def test_a_fallback_is_said_once_with_its_reason(monkeypatch, capsys, card, d, reason):
    monkeypatch.setattr(cpu.library, "_load", lambda: "it was not built")
    for backend in ("mosaic", "triton"):
        monkeypatch.setitem(sys.modules, f"srwm_smt.ops.pallas.{backend}", None)  # Imports fail.
    x, w0, _ = bench.random_inputs("srwm", 1, 2, 1, d)
    with cards.as_if(card) if card else contextlib.nullcontext():
        verify_kernels(lambda: (ops.srwm(x, w0), ops.srwm(x[:, :1], w0)))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Kernel: ops.srwm falls back to plain JAX (`scan`). ")
    assert reason in line


@pytest.mark.parametrize(("host", "said"), [(0, "Kernel: ops.srwm uses `scan`.\n"), (1, "")])
def test_the_lead_host_alone_speaks_and_a_named_scan_is_no_fallback(
    monkeypatch, capsys, host, said
):
    monkeypatch.setattr(jax, "process_index", lambda: host)
    function = functools.partial(ops.srwm, implementation="scan")
    verify_kernels(function, *bench.random_inputs("srwm", 1, 2, 1, 4))
    assert capsys.readouterr().err == said


def test_a_named_kernel_that_cannot_run_here_is_an_error():
    function = functools.partial(ops.srwm, implementation="pallas_tpu")
    with pytest.raises(InputError, match=r"`pallas_tpu` implementation failed its check.*CPU"):
        verify_kernels(function, *bench.random_inputs("srwm", 1, 2, 1, 4))


@pytest.mark.parametrize(("platform", "kind"), [("cuda", H100), ("tpu", "TPU v5 lite")])
def test_layers_take_no_cpu_form_when_lowered_for_an_accelerator(platform, kind):
    def layers(x, kernel):
        return products.dense(convolution.convolve(x, kernel), kernel[0, 0]).sum()

    with on(kind):
        traced = jax.jit(jax.grad(layers, 1)).trace(np.ones((1, 4, 4, 2)), np.ones((3, 3, 2, 2)))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.convolution" in text
    assert "optimization_barrier" not in text
