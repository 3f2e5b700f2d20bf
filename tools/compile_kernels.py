"""Compiles the Pallas kernels with the real TPU or GPU compiler, on a machine that has neither.

    python tools/compile_kernels.py --platform=tpu
    python tools/compile_kernels.py --platform=cuda

`make check-kernels` installs the compilers and runs both. Nothing is run on a device. The exit
status is 1 if a case does not compile, or if a GPU kernel spills registers at d ≤ 16.
"""

import os

# Otherwise libtpu asks a cloud metadata server where it is.
os.environ.update(TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu")

import contextlib
import functools
import importlib.util
import itertools
import math
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from absl import app, flags
from jax._src import cloud_tpu_init
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from srwm_smt import ops
from srwm_smt.ops.sharding import BATCH_AXIS

PLATFORM = flags.DEFINE_enum("platform", "tpu", ["tpu", "cuda"], "Whose compiler to run.")
_TARGETS = flags.DEFINE_list("targets", None, "Some of the platform's devices; by default all.")
_IMPLEMENTATIONS = flags.DEFINE_list("implementations", None, "By default all of the platform's.")

_TPUS = {"v4": "v4:{0}x{0}x1", "v5e": "v5e:{0}x{0}", "v6e": "v6e:{0}x{0}"}
# Compute capability, bytes of shared memory, and GB of memory.
_GPUS = {"A100": (8, 0, 166912, 40), "L4": (8, 9, 101376, 24), "H100": (9, 0, 232448, 80)}
_GPU_CONFIG = """
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 1024
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {2} shared_memory_per_core: {2}
  core_count: 64 fpus_per_core: 64 clock_rate_ghz: 1.5
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 1000000000000 l2_cache_size: 4194304 device_memory_size: {3}000000000
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability {{ major: {0} minor: {1} }}
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}
device_description_str: "NVIDIA {name}"
"""
# Large enough that XLA cannot hold whole arrays in VMEM, which would hide a kernel's own needs.
_BATCH, _HEADS = 64, 15


class Case(NamedTuple):
    operator: str
    d: int
    d_out: int
    length: int = 250
    resets: bool = True
    options: tuple[tuple[str, Any], ...] = ()
    decays: int = 0
    """How many log decays a head has: none, 1 or d."""

    @property
    def kernels(self) -> list[str]:
        """Those of the forward pass, and then the backward pass's."""
        if self.operator == "srwm":
            return ["forward", "backward"]
        return ["outputs", "cotangents", "through_state", "through_cotangent"]


# The papers' sizes, ragged ones, and the largest that each layout takes.
_CASES = (
    Case("srwm", 16, 16, resets=False),
    Case("srwm", 16, 16),
    Case("srwm", 16, 16, length=1),
    Case("srwm", 24, 1, length=6),
    Case("srwm", 48, 48),
    Case("srwm", 16, 49),
    Case("srwm", 8, 8, options=(("gates", 1),)),
    Case("srwm", 5, 1, options=(("writes", "yb"),)),
    Case("srwm", 16, 16, options=(("radius", 32.0),)),
    Case("srwm", 64, 256, resets=False, options=(("radius", 32.0),)),
    Case("srwm", 16, 16, options=(("radius", 16.0), ("unit_heads", 7))),
    Case("srwm", 33, 64, resets=False, options=(("unit_heads", 15),)),
    Case("srwm", 33, 19, resets=False),
    Case("srwm", 64, 64),
    Case("srwm", 64, 256),
    Case("delta_rule", 16, 16, resets=False),
    Case("delta_rule", 16, 16),
    Case("delta_rule", 1, 3),
    Case("delta_rule", 1, 200),
    Case("delta_rule", 100, 1),
    Case("delta_rule", 32, 32),
    Case("delta_rule", 56, 16),
    Case("delta_rule", 96, 96),
    Case("delta_rule", 40, 33),
    Case("delta_rule", 128, 128, resets=False),
    Case("delta_rule", 128, 256),
    Case("delta_rule", 16, 16, decays=1),
    Case("delta_rule", 128, 128, decays=1, resets=False),
    Case("delta_rule", 256, 256, decays=256),
)


def target_mesh(target: str, count: int = 0) -> Mesh:
    """Devices that can be compiled for: by default four TPU chips, or one GPU."""
    # Only where this is set does JAX write kernels in a version that the installed libtpu reads.
    cloud_tpu_init.running_in_cloud_tpu_vm = target in _TPUS
    if target in _TPUS:
        side = math.isqrt(count or 4)
        topology = topologies.get_topology_desc(_TPUS[target].format(side), "tpu")
    else:
        config = _GPU_CONFIG.format(*_GPUS[target], name=target)
        topology = topologies.get_topology_desc(
            target, "cuda", topology=f"1x1x{count or 1}", target_config=config
        )
    return Mesh(topology.devices, BATCH_AXIS)


def compile_case(case: Case, mesh: Mesh, implementation: str, **compiler_options: Any) -> str:
    """The compiled text under `shard_map`: for inference, then forward and backward."""
    # Cases that pad to one size would share a kernel, which Mosaic GPU compiles and dumps once.
    batch = _BATCH + 4 * _CASES.index(case)
    options, sequence = dict(case.options), (batch, case.length, _HEADS)
    if case.operator == "srwm":
        matrix = (batch, _HEADS, case.d, case.d_out + 2 * case.d + options.get("gates", 4))
        shapes = [(*sequence, case.d), matrix, matrix]
    else:
        shapes = [(*sequence, n) for n in (case.d, case.d, case.d_out)]
        shapes += [sequence, (batch, _HEADS, case.d, case.d_out)]
    if case.decays:
        shapes += [sequence if case.decays == 1 else (*sequence, case.d)]

    def every_pass(reset: jax.Array, *floats: jax.Array) -> Any:
        flags = {"reset": reset, "mask": ~jnp.roll(reset, 1, axis=1)} if case.resets else {}

        def function(*floats: jax.Array) -> Any:
            named = dict(zip(["log_decay"], floats[5:], strict=False)) | flags | options
            return getattr(ops, case.operator)(*floats[:5], implementation=implementation, **named)

        results, backward = jax.vjp(function, *floats)
        return function(*floats), backward(results)

    split = PartitionSpec(BATCH_AXIS)
    struct = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, split))
    arguments = [struct(sequence[:2], bool), *(struct(shape, jnp.float32) for shape in shapes)]
    sharded = jax.jit(jax.shard_map(every_pass, mesh=mesh, in_specs=split, out_specs=split))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return sharded.lower(*arguments).compile(compiler_options or None).as_text()


def check_tpu(case: Case, mesh: Mesh, implementation: str) -> str:
    """Raises unless the kernel for inference and those of both passes compile."""
    calls = compile_case(case, mesh, implementation).count('custom_call_target="tpu_custom_call"')
    if calls != 1 + len(case.kernels):
        raise ValueError(f"expected {1 + len(case.kernels)} kernel calls, found {calls}")
    return "compiled"


def check_gpu(case: Case, mesh: Mesh, implementation: str) -> str:
    """Each kernel's registers and spilled bytes, as ptxas reports them."""
    ptxas = next(Path(sysconfig.get_path("purelib"), "nvidia").rglob("ptxas"))
    *capability, _, _ = _GPUS[mesh.devices[0].device_kind.removeprefix("NVIDIA ")]
    usage: dict[str, tuple[int, int]] = {}
    # It sets a variable when it is first imported, which the patch below would then undo.
    importlib.import_module("jax.experimental.mosaic.gpu")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        root = str(ptxas.parent.parent)
        variables = {"MOSAIC_GPU_DUMP_TO": folder, "MOSAIC_GPU_CUDA_ROOT": root, "CUDA_ROOT": root}
        stack.enter_context(mock.patch.dict(os.environ, variables))
        # With no device to ask, Mosaic GPU takes every card for an H100.
        architecture = "jax.experimental.mosaic.gpu.utils._infer_arch"
        stack.enter_context(mock.patch(architecture, return_value=tuple(capability)))
        jax.clear_caches()
        dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "^(ptx|llvm)$"}
        compile_case(case, mesh, implementation, **dump)
        for ptx in Path(folder).glob("*.ptx"):
            architecture = re.findall(r"\.target (\w+)", ptx.read_text())[0]
            if not architecture.startswith("sm_{}{}".format(*capability)):
                raise ValueError(f"{ptx.name} is for {architecture}")
            command = [ptxas, "-v", f"-arch={architecture}", ptx, "-o", ptx.with_suffix(".cubin")]
            report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
            entry = rf"entry function '{case.operator}_({'|'.join(case.kernels)})"
            pattern = entry + r".*?(\d+) bytes spill s.*?Used (\d+)"
            for name, spilled, registers in re.findall(pattern, report, re.DOTALL):
                usage[name] = max(usage.get(name, (0, 0)), (int(spilled), int(registers)))
    if len(usage) != len(case.kernels):
        raise ValueError(f"expected the kernels {case.kernels}, found {list(usage)}")
    text = "; ".join(f"{name} {n} registers, {x} B spilled" for name, (x, n) in usage.items())
    if case.d <= 16 and any(spilled for spilled, _ in usage.values()):
        raise ValueError(text)
    return text


def main(_: list[str]) -> int:
    targets, check, implementations = _TPUS, check_tpu, ["pallas_tpu"]
    if PLATFORM.value == "cuda":
        has_triton = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
        targets, check, implementations = _GPUS, check_gpu, ["pallas_mosaic"]
        implementations += ["pallas_gpu"] * has_triton
    chosen = _TARGETS.value or [*targets]
    if PLATFORM.value == "cuda" and len(chosen) > 1:
        # Mosaic GPU assembles for the first card that a process compiles for.
        runs = [subprocess.run([sys.executable, *sys.argv, f"--targets={x}"]) for x in chosen]
        return int(any(run.returncode for run in runs))
    print(f"JAX {jax.__version__}")
    failures = 0
    for target in chosen:
        mesh = target_mesh(target)
        for name, case in itertools.product(_IMPLEMENTATIONS.value or implementations, _CASES):
            start = time.perf_counter()
            try:
                outcome = check(case, mesh, name)
            except Exception as error:  # Any compiler's; the other cases still tell something.
                outcome, failures = f"FAILED: {str(error)[:1000]}", failures + 1
            seconds = time.perf_counter() - start
            print(f"{target} {name} {case}: {outcome} ({seconds:.0f} s)", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    app.run(main)
