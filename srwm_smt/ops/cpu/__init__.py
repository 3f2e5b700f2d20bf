"""The `cpu` implementation, and the vision nets' kernels: C++ behind XLA custom calls."""

from srwm_smt.ops.cpu.images import convolve, overlapping_pool
from srwm_smt.ops.cpu.library import instruction_set, missing
from srwm_smt.ops.cpu.operators import delta_rule, srwm

__all__ = ["convolve", "delta_rule", "instruction_set", "missing", "overlapping_pool", "srwm"]
