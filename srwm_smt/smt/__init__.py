"""Supervised Memory Training (SMT) and DAgger Memory Training (DMT), by Kumar and Isola (2026).

The teacher and the losses work in any training loop. The `register_` functions extend ours.

Axis letters: B batch, T time, K memory tokens, D width, V vocabulary.
"""

from srwm_smt.data.sequences import Sequences
from srwm_smt.smt.losses import dynamics_loss, on_memories, roll_out, rollout_loss, uniformity_loss
from srwm_smt.smt.parallel import parallel_roll_out
from srwm_smt.smt.phases import Phase, register_phase
from srwm_smt.smt.teacher import Teacher
from srwm_smt.smt.updaters import register_updater
from srwm_smt.tasks import register_task, task_sequences
from srwm_smt.tasks.generated import token_task

__all__ = [
    "Phase",
    "Sequences",
    "Teacher",
    "dynamics_loss",
    "on_memories",
    "parallel_roll_out",
    "register_phase",
    "register_task",
    "register_updater",
    "roll_out",
    "rollout_loss",
    "task_sequences",
    "token_task",
    "uniformity_loss",
]
