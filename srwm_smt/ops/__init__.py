"""The recurrences as pure functions, and the records from which an operator is made.

Axis letters: B batch, T time, H heads, d head size, m columns of a self-referential matrix.
"""

from srwm_smt.ops.builtin import delta_rule, srwm
from srwm_smt.ops.dispatch import explain, register_operator
from srwm_smt.ops.records import Implementation, Operator
from srwm_smt.ops.sequence import unroll
from srwm_smt.ops.steps import delta_rule_step, srwm_step

__all__ = [
    "Implementation",
    "Operator",
    "delta_rule",
    "delta_rule_step",
    "explain",
    "register_operator",
    "srwm",
    "srwm_step",
    "unroll",
]
