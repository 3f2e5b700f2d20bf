"""Compiles each method's `:paper` training steps for a pod, on a machine that has none.

    python tools/compile_steps.py --platform=tpu    # 256 v5e chips
    python tools/compile_steps.py --platform=cuda   # Eight H100s

`make check-steps` installs the compilers and runs both. Nothing is run on a device. The exit status
is 1 if a step does not compile, lacks its kernels or does not fit in a chip's memory. `--lower`
needs no compiler, and stops at the program that one would be given.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import compile_kernels  # First: it keeps JAX on the CPU.
import jax
from absl import app, flags
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from srwm_smt import load_config
from srwm_smt.data import folders
from srwm_smt.runs import methods
from srwm_smt.training import mesh
from srwm_smt.training.step import Phase, traced_step

_CONFIGS = flags.DEFINE_list(
    "configs", "smt/text,fewshot/miniimagenet,rl/procgen_easy", "Their data must be there."
)
_SHARD_STATE = flags.DEFINE_bool("shard_state", False, "As the config field.")
_LOWER = flags.DEFINE_bool("lower", False, "Do not compile.")

# The target, its kind of device, the number of chips, and the GiB of each.
_PODS = {"tpu": ("v5e", "TPU v5 lite", 256, 16), "cuda": ("H100", "NVIDIA H100", 8, 80)}
_KERNEL_CALL = re.compile(
    r'(?:custom_call_target="|custom_call @)[\w$.]*(?:tpu_custom|triton|mosaic_gpu)'
)


def lowered_steps(name: str, platform: str, devices: Any) -> Iterator[tuple[Phase, Any]]:
    """Each phase, with its batch rounded up to what the chips can share, and its step."""
    config = load_config(name, {"shard_state": _SHARD_STATE.value})
    if config.experiment == "smt":  # Even tracing cuDNN's kernel needs a GPU.
        config.model.fused_attention = False
    experiment = methods.experiment(methods.resolve(config), folders.data_dir())
    for phase in (phase for phase in experiment.phases() if phase.steps):
        size = phase.batch_size + -phase.batch_size % (devices.size * phase.accumulate)
        phase = dataclasses.replace(phase, batch_size=size)
        with jax.sharding.use_abstract_mesh(devices.abstract_mesh):
            step = traced_step(phase, experiment.initial_params, devices)
            lowered = step.traced.lower(lowering_platforms=(platform,))
        yield phase, lowered


def main(_: list[str]) -> int:
    platform, failures = compile_kernels.PLATFORM.value, 0
    target, kind, count, room = _PODS[platform]
    if _LOWER.value:
        device = AbstractDevice(kind, 1, platform)
        devices = AbstractMesh((count,), (mesh.AXIS,), (AxisType.Auto,), abstract_device=device)
    else:
        devices = compile_kernels.target_mesh(target, count)
    print(f"JAX {jax.__version__}, {count} × {kind}")
    for name in _CONFIGS.value:
        for phase, program in lowered_steps(f"{name}:paper", platform, devices):
            outcome = "lowered"
            if not _LOWER.value:
                program = program.compile()
                use = program.memory_analysis()
                held = use.argument_size_in_bytes / 2**30
                more = use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
                outcome = f"{held + more / 2**30:.2f} GiB a chip, {held:.2f} of them arguments"
                failures += held + more / 2**30 > room
            calls = len(_KERNEL_CALL.findall(program.as_text()))
            failures += not (calls or name.startswith("smt/"))  # Whose RNN calls no operator.
            print(f"{name} {phase.name}, batch {phase.batch_size}: {outcome}; {calls} kernel calls")
    return int(failures > 0)


if __name__ == "__main__":
    app.run(main)
