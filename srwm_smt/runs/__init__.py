"""Joins a method to the loop and a run folder: `launch.train`, and `run.load`."""
