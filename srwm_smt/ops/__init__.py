"""The recurrences as pure functions.

Axis letters: B batch, T time, H heads, d head size, m columns of a self-referential matrix.
"""

from srwm_smt.ops.api import delta_rule, explain, srwm
from srwm_smt.ops.sequence import unroll
from srwm_smt.ops.steps import delta_rule_step, srwm_step

__all__ = ["delta_rule", "delta_rule_step", "explain", "srwm", "srwm_step", "unroll"]
