"""Writes metrics to metrics.jsonl and to TensorBoard."""

import contextlib
import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2
from tensorboardX.summary import scalar

from srwm_smt import storage
from srwm_smt.run_folder import RunFolder, to_json

_SYNC_SECONDS = 60


class MetricLog(contextlib.ExitStack):
    """Appends to a run's metrics, after dropping any from beyond the step it resumes at.

    A bucket's objects cannot grow, so there the files are written locally and copied.
    """

    def __init__(self, folder: RunFolder, step: int) -> None:
        super().__init__()
        self._folder = self._local = folder
        if storage.is_remote(folder.path):
            self._local = RunFolder(Path(self.enter_context(tempfile.TemporaryDirectory())))
        kept = [line for line in folder.read_metrics() if line["step"] <= step]
        storage.write_whole(self._local.metrics, "".join(to_json(line) + "\n" for line in kept))
        with storage.writing(self._local.events):
            self._local.events.mkdir(exist_ok=True)
            # Not SummaryWriter, whose thread dies on a full disk and then blocks its caller.
            self._events = EventsWriter(str(self._local.events / "events"), f".{step}")
            start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            self._event(step + 1, session_log=start)  # TensorBoard drops what came after.
        self.callback(self._finish)
        self.sync()

    def write(self, step: int, phase: str, values: Mapping[str, Any]) -> None:
        """Writes one line. Lists, such as a curve along a rollout, skip TensorBoard."""
        metrics = self._local.metrics
        with storage.writing(metrics), metrics.open("a", encoding="utf-8") as lines:
            lines.write(to_json({"step": step, "phase": phase, **values}) + "\n")
        with storage.writing(self._local.events):
            for name, value in values.items():
                if isinstance(value, int | float):
                    self._event(step, summary=scalar(name, value))
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        """Makes the lines so far durable, before a checkpoint that follows them is written."""
        self._synced = time.monotonic()
        if self._local is self._folder:
            with storage.writing(self._local.metrics), self._local.metrics.open("ab") as lines:
                os.fsync(lines.fileno())
            return
        storage.copy(self._local.path, self._folder.path)

    def _event(self, step: int, **content: Any) -> None:
        self._events.write_event(event_pb2.Event(wall_time=time.time(), step=step, **content))
        self._events.flush()

    def _finish(self) -> None:
        # What a checkpoint needs is synced already, and an error here would hide the first.
        with contextlib.suppress(OSError):
            self._events.close()
            self.sync()
