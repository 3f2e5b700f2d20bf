"""One config over a grid of overrides and seeds."""

from srwm_smt.sweeps.launch import sweep

__all__ = ["sweep"]
