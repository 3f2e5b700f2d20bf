"""The `cpu` implementation, and the vision nets' kernels: C++ behind XLA custom calls."""

from srwm_smt.ops.cpu.library import instruction_set, missing, serves
from srwm_smt.ops.cpu.operators import delta_rule, implementation, srwm

__all__ = ["delta_rule", "implementation", "instruction_set", "missing", "serves", "srwm"]
