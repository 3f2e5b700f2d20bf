"""The HTML report."""

from srwm_smt.reports.page import report

__all__ = ["report"]
