"""What a traced computation costs, read from its shapes alone.

XLA's own cost analysis needs a compiler, and counts the body of a loop once.
"""

import math
from collections.abc import Iterator
from typing import Any

from jax.extend import core

from srwm_smt.ops.cpu import gated, images, rows

# The primitives of cuDNN's attention, and how many matrix products each stands for. The backward
# one has four, less the two of the forward call that ops/fused_attention.py repeats before it.
_ATTENTION = {"dot_product_attention_fwd_wrapper": 2, "dot_product_attention_bwd_wrapper": 2}
_STORED = ("dot_general", "conv_general_dilated", "ffi_call", "scan")


def model_flops(jaxpr: Any) -> int:
    """The FLOPs of all matrix products and convolutions, on all devices.

    What a backward pass computes again does not count, nor do the fast-weight kernels.
    """
    total = 0
    for equation in jaxpr.eqns:
        if "rematted_computation" not in str(equation.source_info.name_stack):
            inner = max(map(model_flops, _inner(equation)), default=0)  # One branch of a `cond`.
            total += 2 * _multiplications(equation) + _repeats(equation) * inner
    return total


def largest_result(jaxpr: Any) -> int:
    """The most bytes that a product or a loop returns on one device. Fusion cannot avoid those."""
    sizes = [0]
    for equation in jaxpr.eqns:
        if equation.primitive.name in _STORED:
            sizes += [x.aval.size * x.aval.dtype.itemsize for x in equation.outvars]
        sizes.append(min(map(largest_result, _inner(equation)), default=0))
    return max(sizes)


def _inner(equation: Any) -> Iterator[Any]:
    if equation.primitive.name != "pallas_call":
        yield from core.jaxprs_in_params(equation.params)


def _repeats(equation: Any) -> int:
    if equation.primitive.name == "shard_map":
        return equation.params["mesh"].size
    return equation.params["length"] if equation.primitive.name == "scan" else 1


def _multiplications(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    inputs, outputs = ([x.aval for x in side] for side in (equation.invars, equation.outvars))
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        return outputs[0].size * math.prod(inputs[0].shape[axis] for axis in summed)
    if name == "conv_general_dilated":
        features = inputs[1].shape[params["dimension_numbers"].rhs_spec[0]]
        return outputs[0].size * inputs[1].size // features // math.prod(params["lhs_dilation"])
    if name in _ATTENTION:
        return _ATTENTION[name] * inputs[0].size * inputs[1].shape[-3]
    kernels = (images, gated, rows) if name == "ffi_call" else ()
    return sum(kernel.multiplications(params, inputs) for kernel in kernels)
