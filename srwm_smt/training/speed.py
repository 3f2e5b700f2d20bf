"""How fast the loop runs, and a profiler's trace of where its time goes."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from srwm_smt import storage


class Speedometer:
    """Rates between lines of the log, given the `tokens` and `flops` of a step."""

    def __init__(self, tokens: int, flops: int, step: int) -> None:
        self._tokens, self._flops = tokens, flops
        self._step, self._since, self._waited = step, time.perf_counter(), 0.0

    @contextlib.contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start = time.perf_counter()
        with jax.profiler.TraceAnnotation("wait_for_data"):
            yield
        self._waited += time.perf_counter() - start

    def read(self, step: int) -> dict[str, float]:
        """The rates from the last reading until now, when `step` has finished."""
        now = time.perf_counter()
        seconds, steps, waited = now - self._since, step - self._step, self._waited
        self._step, self._since, self._waited = step, now, 0.0
        return {
            "speed/tokens_per_second": steps * self._tokens / seconds,
            "speed/model_flops_per_second": steps * self._flops / seconds,
            "speed/data_wait_fraction": waited / seconds,
        }


@contextlib.contextmanager
def profiled(folder: Path) -> Iterator[None]:
    """Writes a trace of the block into `folder`, for XProf, TensorBoard or Perfetto."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Every Python call would bury the annotations.
    with tempfile.TemporaryDirectory() as local:  # The profiler cannot write to a bucket.
        with jax.profiler.trace(local, profiler_options=options):
            yield
        storage.copy(Path(local), folder)
