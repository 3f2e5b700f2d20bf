"""Everything that a launch will compute, traced and checked before the first step."""

import itertools
import sys
from collections.abc import Sequence

import jax

from srwm_smt.training import hosts, memory, programs
from srwm_smt.training.experiment import Experiment
from srwm_smt.training.parameters import Params
from srwm_smt.training.programs import Program
from srwm_smt.training.step import Phase, TracedStep, traced_step


class Rehearsal:
    """Traces the phases that are left after `done` steps, the evaluation and the sampler.

    It refuses a run that plainly cannot fit, and raises any fault in the data or the model.
    """

    def __init__(self, experiment: Experiment, phases: Sequence[Phase], done: int) -> None:
        self._config, self._steps = experiment.config, dict[str, TracedStep]()
        self.programs: list[Program] = []
        for phase, end in zip(phases, itertools.accumulate(x.steps for x in phases), strict=True):
            if phase.steps and end > done:
                fields = experiment.size_fields(phase.name)
                with memory.explained(self._config, fields):
                    step = self.step_of(phase, experiment.initial_params)
                self._add(Program(f"A step of {phase.name}", fields, step.traced, step.arguments))
        with memory.explained(self._config, experiment.size_fields("eval")):
            experiment.check_data()  # Only now: held-out sequences of a wild length take long.
            for program in experiment.programs():
                self._add(program)

    def _add(self, program: Program) -> None:
        programs.check_shapes(program, self._config)
        self.programs.append(program)

    def step_of(self, phase: Phase, params: Params) -> TracedStep:
        """As `traced_step`, once for each phase."""
        if phase.name not in self._steps:
            self._steps[phase.name] = traced_step(phase, params)
        return self._steps[phase.name]

    def compile(self) -> None:
        """Compiles it all, and refuses a run that by the compiler's count cannot fit."""
        if hosts.is_lead():
            print("Compiling", file=sys.stderr)
        with hosts.together():
            programs.compile_all(self.programs, self._config)


def announce_devices() -> None:
    """Says where the run trains, so that nobody uses a GPU machine's CPU without knowing."""
    if hosts.is_lead():
        count, kind = jax.device_count(), jax.devices()[0].device_kind.replace("cpu", "CPU")
        where = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
        print(f"Devices: {count} × {kind}{where}, JAX {jax.__version__}", file=sys.stderr)


def announce_phases(phases: Sequence[Phase], params: Params) -> None:
    """Says which modules each phase trains: with some cores, SMT trains the teacher alone."""
    for phase in phases if hosts.is_lead() else ():
        modules = ", ".join(sorted({name.partition("/")[0] for name in phase.trained(params)}))
        print(f"Phase {phase.name}: {phase.steps} steps, which train {modules}", file=sys.stderr)
