"""What can be known, while a computation is traced, of the devices that will run it."""

import re
from typing import Any, NamedTuple

import jax

# An abstract mesh names its kind of device and nothing more.
_CAPABILITIES = {
    r"P100": 6.0,
    r"V100": 7.0,
    r"T4": 7.5,
    r"A100|A800|A30": 8.0,
    r"A10G?|A40|RTX A\d000|RTX 30\d0": 8.6,
    r"L4|L40S?|RTX 40\d0": 8.9,
    r"H100|H800|H20|G?H200": 9.0,
    r"G?B[23]00": 10.0,
    r"RTX 50\d0|RTX PRO": 12.0,
}


class Devices(NamedTuple):
    """The properties of the devices that affect the choice of an implementation.

    Attributes:
        kind: the mesh's kind of device, such as "TPU v4"; None where no mesh names one.
        capability: the GPU's CUDA compute capability; None where there is no GPU to be seen.
        split: whether XLA, and not a `shard_map`, divides the arrays among devices. None where
            there is no mesh, so that only the arguments of an outer `jit` would tell.
        explicit: whether the mesh has explicit axes, which make sharding part of a type.
    """

    kind: str | None
    capability: float | None
    split: bool | None
    explicit: bool


def seen_from(arrays: Any) -> Devices:
    """From the abstract mesh in force, else that of `arrays`, else the local device."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)]
    kinds = [mesh.abstract_device.device_kind for mesh in meshes if mesh.abstract_device]
    kind = kinds[0] if kinds else None
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:
        return Devices(kind, _capability(kind), split=None, explicit=False)
    split = mesh.size > 1 and not mesh.are_all_axes_manual
    return Devices(kind, _capability(kind), split, explicit=bool(mesh.explicit_axes))


def _local_cuda_device() -> Any:
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def _capability(kind: str | None) -> float | None:
    local = _local_cuda_device()
    if local is not None and kind in (None, local.device_kind):
        return float(local.compute_capability)
    known = (x for name, x in _CAPABILITIES.items() if re.search(rf"\b({name})\b", kind or ""))
    return next(known, None)


def target_platform() -> str:
    """That of the abstract mesh's accelerators, which this machine may lack, else the default."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    maker = device.device_kind.partition(" ")[0] if device else ""
    return {"TPU": "tpu", "NVIDIA": "cuda", "Tesla": "cuda"}.get(maker) or default_platform()


def default_platform() -> str:
    """The platform of the default device, as `lax.platform_dependent` names it."""
    if jax.default_backend() != "gpu":
        return jax.default_backend()
    return "rocm" if _local_cuda_device() is None else "cuda"
