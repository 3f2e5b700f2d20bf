"""The `cpu` implementation: C++ kernels behind an XLA custom call."""

from srwm_smt.ops.cpu.library import instruction_set, missing
from srwm_smt.ops.cpu.operators import delta_rule, srwm

__all__ = ["delta_rule", "instruction_set", "missing", "srwm"]
