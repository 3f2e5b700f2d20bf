"""A bar for each phase, which also says how long the whole run may still take."""

import sys

from tqdm.auto import tqdm

from srwm_smt.training import costs, hosts
from srwm_smt.training.step import Phase, TracedStep

# What a token costs beside its matrix products. Without it, a small model's phases seem free.
_FLOPS_OF_A_TOKEN = 1e5


def work(step: TracedStep) -> float:
    """A number that is roughly in proportion to the time of a step."""
    return costs.model_flops(step.traced.jaxpr) + _FLOPS_OF_A_TOKEN * step.tokens


class ProgressBar(tqdm):
    """Of `phase`, from `done` steps. The later phases are as much work as `steps_after` of its."""

    def __init__(self, phase: Phase, done: int, steps_after: float) -> None:
        self._steps_after = steps_after
        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        super().__init__(
            desc=phase.name,
            total=phase.steps,
            initial=done,
            unit="step",
            mininterval=0.1 if is_watched else 30.0,
            disable=not hosts.is_lead(),
        )

    def show(self, loss: float) -> None:
        """Sets the text that the next update draws."""
        if not self.disable and (steps := self.n - self.initial) > 0:
            left = (self.total - self.n + self._steps_after) * self.format_dict["elapsed"] / steps
            text = f"loss {loss:.4f}, {self.format_interval(left)} left if no phase ends early"
            self.set_postfix_str(text, refresh=False)
