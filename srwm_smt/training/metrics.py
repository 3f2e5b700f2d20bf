"""Writes metrics to metrics.jsonl and to TensorBoard."""

from collections.abc import Mapping
from typing import Any

import tensorboardX

from srwm_smt.run_folder import RunFolder, to_json, write_whole


class MetricLog:
    """Appends to a run's metrics, after dropping any from beyond the step it resumes at."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        kept = [line for line in folder.read_metrics() if line["step"] <= step]
        write_whole(folder.metrics, "".join(to_json(line) + "\n" for line in kept))
        self._lines = folder.metrics.open("a", encoding="utf-8", buffering=1)
        self._events = tensorboardX.SummaryWriter(
            str(folder.path / "tensorboard"), purge_step=step + 1
        )

    def __enter__(self) -> "MetricLog":
        return self

    def __exit__(self, *_: object) -> None:
        self._lines.close()
        self._events.close()

    def write(self, step: int, phase: str, values: Mapping[str, Any]) -> None:
        """Writes one line. Lists, such as a curve along a rollout, skip TensorBoard."""
        self._lines.write(to_json({"step": step, "phase": phase, **values}) + "\n")
        for name, value in values.items():
            if isinstance(value, int | float):
                self._events.add_scalar(name, value, step)
