"""Traces and lowers on a CPU as if on an accelerator, with cuDNN's own checks in force.

with cards.as_if("A100") as card:
    text = card.lower(function, *arguments).as_text()
"""

import contextlib
import importlib.util
import re
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import jax
from jax._src import dispatch
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from srwm_smt.ops import devices
from srwm_smt.ops.sharding import BATCH_AXIS

CUDNN_CALL = "__cudnn$fmha"
KERNEL_CALL = re.compile(r"custom_call @[\w$.]*(?:tpu_custom|triton|mosaic_gpu)")
GPU_KERNEL = "pallas_mosaic" if jax.__version_info__ >= (0, 11) else "pallas_gpu"
_CUDNN_VERSION = 91000


class Card(NamedTuple):
    platform: str
    kind: str
    capability: float | None = None

    def mesh(self, count: int = 1) -> AbstractMesh:
        """`count` of these along the batch axis."""
        device = AbstractDevice(self.kind, 1, self.platform)
        return AbstractMesh((count,), (BATCH_AXIS,), (AxisType.Auto,), abstract_device=device)

    def lower(self, function, *arguments) -> jax.stages.Lowered:
        """Lowers `function`, jitted or not. Call it inside `as_if`."""
        jitted = function if hasattr(function, "trace") else jax.jit(function)
        return self.lower_traced(jitted.trace(*arguments))

    def lower_traced(self, traced: jax.stages.Traced) -> jax.stages.Lowered:
        lowered = traced.lower(lowering_platforms=(self.platform,))
        # Only the compiler would say so.
        if (self.capability or 8) < 8 and "lhs_precision_type = bf16" in lowered.as_text():
            raise NotImplementedError(f"A {self.kind} cannot compile a named bfloat16 product.")
        return lowered


CARDS = {
    "T4": Card("cuda", "Tesla T4", 7.5),
    "A100": Card("cuda", "NVIDIA A100-SXM4-40GB", 8.0),
    "H100": Card("cuda", "NVIDIA H100 80GB HBM3", 9.0),
    "TPU": Card("tpu", "TPU v5 lite"),
}


@contextlib.contextmanager
def as_if(name: str) -> Iterator[Card]:
    """Inside it, our code and JAX's cuDNN checks take every device for the card of this name.

    It serves no mesh, one of this machine's CPUs, or a `shard_map` over `Card.mesh` under
    `use_abstract_mesh`. Build models before it: what is computed inside it takes the card's code,
    which a CPU may be unable to run.
    """
    card, seen_from = CARDS[name], devices.seen_from

    def cudnn_version():
        if (card.capability or 0) < 8:
            raise RuntimeError(f"cuDNN has no attention kernel for a {card.kind}.")
        return _CUDNN_VERSION

    def needs_devices(jaxpr, needs=dispatch.jaxpr_has_prim_requiring_devices):
        # JAX says so of every cuDNN call, though one inside `shard_map` lowers without them.
        device = jax.sharding.get_abstract_mesh().abstract_device
        return not (device and device.device_kind == card.kind) and needs(jaxpr)

    def seen(arrays):
        return seen_from(arrays)._replace(kind=card.kind, capability=card.capability)

    patches = [
        mock.patch.multiple(devices, default_platform=lambda: card.platform, seen_from=seen),
        mock.patch.multiple(
            cudnn,
            check_cudnn_version=cudnn_version,
            check_compute_capability=lambda least: card.capability >= float(least),
        ),
        mock.patch.object(dispatch, "jaxpr_has_prim_requiring_devices", needs_devices),
    ]
    if importlib.util.find_spec("jax._src.gpu_info"):  # A newer JAX's Triton lowering asks it.
        patches += [mock.patch("jax._src.gpu_info.get_device_kind", return_value=card.kind)]
    jax.clear_caches()  # A trace holds the choices that were made for another device.
    with contextlib.ExitStack() as stack:
        stack.callback(jax.clear_caches)
        for patch in patches:
            stack.enter_context(patch)
        yield card
