"""Supervised Memory Training (Kumar and Isola, 2026). These names add a task or an updater.

Axis letters: B batch, T time, K memory tokens, D width.
"""

from srwm_smt.data.sequences import Sequences
from srwm_smt.smt.tasks import register_task, token_task
from srwm_smt.smt.updaters import register_updater

__all__ = ["Sequences", "register_task", "register_updater", "token_task"]
