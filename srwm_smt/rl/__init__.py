"""Reinforcement learning: IMPALA with any core, on envpool's tasks and on a test of memory."""
