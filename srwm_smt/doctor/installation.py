"""The installed versions against the package's own bounds, and the devices that JAX sees."""

import collections
import os
import platform
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from srwm_smt import __version__
from srwm_smt.doctor import Check, Row, warn
from srwm_smt.run_folder import LIBRARIES, installed

_PACKAGE = "srwm_smt"
_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu")
_NVIDIA_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so")


def checks() -> dict[str, Check]:
    return {"system": _system, "versions": _versions, "devices": _devices}


def _system() -> Row:
    return {
        "detail": f"srwm_smt {__version__}, Python {platform.python_version()}, "
        f"{platform.platform()}, {os.cpu_count()} CPU cores."
    }


def _versions() -> Row:
    versions = {name: found for name in LIBRARIES + _PLUGINS if (found := installed(name))}
    detail = ", ".join(f"{name} {found}" for name, found in versions.items()) + "."
    if not installed(_PACKAGE):
        warn("srwm_smt is not installed, so its bounds are unknown.")
        return {"detail": detail, "versions": versions}

    package, faults = metadata.metadata(_PACKAGE), []
    python = SpecifierSet(package["Requires-Python"] or "")
    if not python.contains(platform.python_version().rstrip("+"), prereleases=True):
        faults.append(f"Python {platform.python_version()} is outside {python}")
    extras = [x for x in package.get_all("Provides-Extra") or () if x != "dev"]
    for wanted in map(Requirement, package.get_all("Requires-Dist") or ()):
        found, marker = installed(wanted.name), wanted.marker
        is_needed = not marker or marker.evaluate({"extra": ""})
        if not found:
            faults += [f"{wanted.name} is missing"] * is_needed
        elif is_needed or any(marker and marker.evaluate({"extra": x}) for x in extras):
            versions[wanted.name] = found
            if not wanted.specifier.contains(found, prereleases=True):
                fault = f"{wanted.name} {found} is outside {wanted.specifier}"
                if is_needed:
                    faults.append(fault)
                else:
                    warn(f"The optional {fault}.")
    if faults:
        raise AssertionError(f"{'; '.join(faults)}. Installed: {detail}")
    return {"detail": detail, "versions": versions}


def _attached() -> dict[str, str]:
    """The accelerators that the operating system shows, by JAX's name for their platform."""
    from jax._src import hardware_utils

    found = {"cuda": "an NVIDIA GPU"} if any(map(os.path.exists, _NVIDIA_FILES)) else {}
    has_tpu = hardware_utils.num_available_tpu_chips_and_device_id()[0]
    return found | ({"tpu": "a TPU"} if has_tpu else {})


def _devices() -> Row:
    import jax  # Here, so that the versions are reported even if this fails.

    from srwm_smt.ops import devices

    kinds = collections.Counter(device.device_kind for device in jax.devices())
    detail = ", ".join(f"{count} × {kind}" for kind, count in kinds.items())
    if capability := devices.seen_from(()).capability:
        detail += f", compute capability {capability}"
    for name, hardware in _attached().items():
        if name != devices.default_platform():
            chosen = jax.config.values["jax_platforms"]
            remedy = f"Install srwm_smt's `{name}` extra, and check the driver."
            remedy = f"JAX_PLATFORMS is {chosen!r}." if chosen else remedy
            warn(f"This machine has {hardware} that JAX does not use. {remedy}")
    return {"detail": f"{detail}.", "devices": dict(kinds)}
