"""Everything that a launch will compute, traced and checked before the first step."""

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from srwm_smt.allocator import release_freed_memory
from srwm_smt.training import costs, hosts, memory
from srwm_smt.training.checkpoints import Progress
from srwm_smt.training.experiment import Experiment
from srwm_smt.training.parameters import Params
from srwm_smt.training.programs import Program
from srwm_smt.training.step import Phase, TracedStep, traced_step


class Rehearsal:
    """Traces the phases that are left after some `progress`, the evaluation and the sampler.

    It refuses a run that clearly cannot fit, and raises any error in the data or the model.
    """

    def __init__(self, experiment: Experiment, phases: Sequence[Phase], progress: Progress) -> None:
        self._config, self._steps = experiment.config, dict[str, TracedStep]()
        self.programs: list[Program] = []
        ends = progress.ends({phase.name: phase.steps for phase in phases})
        for phase in phases:
            if phase.steps and ends[phase.name] > progress.step:
                fields = experiment.size_fields(phase.name)
                with memory.explained(self._config, fields):
                    step = self.step_of(phase, experiment.initial_params)
                self._add(Program(f"A step of {phase.name}", fields, step.traced, step.arguments))
        with memory.explained(self._config, experiment.size_fields("eval")):
            experiment.check_data()  # After the steps: an absurd length is slow to generate.
            for program in experiment.programs():
                self._add(program)

    def _add(self, program: Program) -> None:
        """Checks the shapes at once: a compiler could take minutes to refuse the program."""
        least = max(memory.size(program.arguments), costs.largest_result(program.traced.jaxpr))
        self._check(program, least)
        self.programs.append(program)

    def _check(self, program: Program, bytes_a_device: int) -> None:
        devices = jax.tree.leaves(program.arguments)[0].sharding.num_devices
        # A CPU's devices all use one memory.
        copies = min(devices, jax.local_device_count()) if jax.default_backend() == "cpu" else 1
        memory.check(program.title, bytes_a_device * copies, self._config, program.fields)

    def step_of(self, phase: Phase, params: Params) -> TracedStep:
        """`traced_step`, cached for each phase."""
        if phase.name not in self._steps:
            self._steps[phase.name] = traced_step(phase, params)
        return self._steps[phase.name]

    def compile(self) -> None:
        """Compiles it all, and refuses a run that by the compiler's count cannot fit."""
        hosts.announce("Compiling")
        # A GPU's compiler times its kernels, which a second one would disturb.
        workers = os.cpu_count() if jax.default_backend() == "cpu" else 1
        pool = ThreadPoolExecutor(workers, thread_name_prefix="compile")
        with hosts.together(), contextlib.ExitStack() as stack:
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            jobs = [pool.submit(program.traced.lower().compile) for program in self.programs]
            for program, job in zip(self.programs, jobs, strict=True):
                with memory.explained(self._config, program.fields):
                    use = job.result().memory_analysis()
                if use is not None:
                    needed = use.argument_size_in_bytes + use.temp_size_in_bytes
                    needed += use.output_size_in_bytes - use.alias_size_in_bytes
                    self._check(program, needed)
        release_freed_memory()


def announce_devices() -> None:
    """Prints the devices, so that nobody uses a GPU machine's CPU without knowing."""
    count, kind = jax.device_count(), jax.devices()[0].device_kind.replace("cpu", "CPU")
    where = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    hosts.announce(f"Devices: {count} × {kind}{where}, JAX {jax.__version__}")


def announce_phases(phases: Sequence[Phase], params: Params) -> None:
    """Prints which modules each phase trains: with some cores, SMT trains the teacher alone."""
    for phase in phases:
        modules = ", ".join(sorted({name.partition("/")[0] for name in phase.trained(params)}))
        hosts.announce(f"Phase {phase.name}: {phase.steps} steps, which train {modules}")
