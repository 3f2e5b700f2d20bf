"""Reinforcement learning: IMPALA with any core."""
