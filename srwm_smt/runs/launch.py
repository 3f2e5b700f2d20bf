"""Trains a config into a run folder."""

import contextlib
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt.data import folders
from srwm_smt.errors import InputError
from srwm_smt.reports import report
from srwm_smt.run_folder import INTERVALS_FILE, Record, RunFolder
from srwm_smt.runs import advice, contents, methods, rehearsal, resuming, saved
from srwm_smt.runs.preparing import prepare
from srwm_smt.runs.run import Run
from srwm_smt.storage import PathLike
from srwm_smt.training import checkpoints, hosts, loop, memory, parameters
from srwm_smt.training.additions import Additions, ExtraLoss, ExtraMetrics, Optimizer
from srwm_smt.training.checkpoints import Progress
from srwm_smt.training.experiment import Experiment


def train(
    config: PathLike | ConfigDict,
    workdir: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    data_dir: PathLike | None = None,
    optimizer: Optimizer | None = None,
    extra_loss: ExtraLoss | None = None,
    extra_metrics: ExtraMetrics | None = None,
    on_metrics: loop.OnMetrics | None = None,
    data: Any = None,
) -> Run:
    """Trains, or resumes, and writes the results and the report.

    Args:
        config: a name or path as for `load_config`, or what that returned.
        workdir: the run folder.
        overrides: values by dotted field name, such as {"smt.steps": 100}.
        data_dir: where data sets are; by default `SRWM_SMT_DATA_DIR`, else the cache folder.
        optimizer: replaces each phase's own, with its decay and clipping. An Optax
            transformation, or a function such as `optax.lion` that makes one from a schedule.
        extra_loss: (model, batch, the phase's name) → a scalar that is added to the loss.
        extra_metrics: the same arguments → scalars by name, which are logged.
        on_metrics: called on the first host as (numbers by name, step), for each line of
            metrics and then for the test results. `wandb.log` and `mlflow.log_metrics` fit.
        data: one source, or a mapping from "train" and any of "valid" and "test" to sources. A
            source is (inputs, targets), or an iterable of such batches; docs/data.md has the
            forms. For a config that reads a table, it may be a data frame or a dictionary of
            columns. For an agent, a function that returns a new Gymnasium environment.

    Returns:
        The `Run`.
    """
    additions = Additions(optimizer, extra_loss, extra_metrics)
    with hosts.together():
        config = config if isinstance(config, ConfigDict) else configs.load_config(config)
        config, folder = configs.copied(config, overrides or {}), RunFolder.at(workdir)
        name, changes = configs.origin(config).name, configs.changes(config)
        objects = [*additions.names, *["data"] * (data is not None)]
        call = advice.Call(name, changes, folder.path, str(data_dir or ""), objects)
        data_dir = folders.data_dir(data_dir)
        config, data, record = prepare(
            config, folder, data_dir, data, additions.names, lambda: call.again({})
        )
        experiment = methods.experiment(config, data_dir, data, _kept(folder, config))
        phases = [additions.to(phase, experiment.deployed) for phase in experiment.phases()]
        if not any(phase.steps for phase in phases):
            names = " and ".join(f"{phase.name}.steps" for phase in phases)
            raise InputError(f"There is nothing to train: {names} must not sum to 0.")
        if configs.profiled_steps(config).start > (total := sum(x.steps for x in phases)):
            raise InputError(
                f"profile_steps must start within the run's {total} steps, "
                f"got {config.profile_steps!r}."
            )
        rehearsal.announce_devices()
        started = time.monotonic()
        experiment.check_kernels()  # First, since a trace would keep a kernel that fails.
        progress = checkpoints.read_progress(folder) if folder.saved_steps() else Progress()
        rehearsed = rehearsal.Rehearsal(experiment, phases, progress)
        params = experiment.initial_params
        if not folder.saved_steps():
            params = experiment.starting_params(
                lambda source, like: parameters.fitted(saved.read(source).params, like, source)
            )

    sizes = [*(f"{phase.name}.batch_size" for phase in phases), *experiment.size_fields("eval")]
    with _opened(folder, experiment, record) as check_lock, memory.explained(config, sizes):
        rehearsed.compile()
        rehearsal.announce_phases(phases, params)
        plan = loop.Plan(
            phases=phases,
            validate=lambda params: experiment.evaluate(params, "valid"),
            seed=config.seed,
            log_every=config.log_every,
            checkpoint_seconds=config.checkpoint_seconds,
            time_budget_seconds=config.time_budget_seconds,
            check_lock=check_lock,
            profile_steps=configs.profiled_steps(config),
            step_of=rehearsed.step_of,
            seconds_before=time.monotonic() - started,
            on_metrics=on_metrics,
        )
        loop.train(plan, params, folder)
        return _finish(folder, experiment, on_metrics, call)


def _kept(folder: RunFolder, config: ConfigDict) -> dict[str, str]:
    """The files that go with the weights to start from, such as their tokenizer."""
    if folder.saved_steps():
        return folder.read_kept()
    sources = (x for name, x in contents.paths(config).items() if name.endswith("_from"))
    if not (source := next(sources, "")):
        return {}
    methods.kind(config).check_source(config, saved.read_record(source).config, source)
    return {name: x for name, x in saved.read_kept(source).items() if name != INTERVALS_FILE}


@contextlib.contextmanager
def _opened(
    folder: RunFolder, experiment: Experiment, record: Record
) -> Iterator[Callable[[], None]]:
    """Locks the folder and writes config.json. Yields `Plan.check_lock`."""
    config = experiment.config
    if len(set(hosts.gather(zlib.crc32(config.to_json(sort_keys=True).encode())))) > 1:
        raise InputError("The hosts have different configs. Run the same command on each.")
    with contextlib.ExitStack() as stack:
        check_lock: Callable[[], None] = lambda: None  # noqa: E731
        with hosts.together():
            if hosts.is_lead():
                check_lock = stack.enter_context(folder.locked())
                if began := folder.began():  # Another run may have begun there meanwhile.
                    resuming.check(folder, began, record)
                    if not resuming.is_unchanged(began, record):  # The results say "finished".
                        (folder.path / "results.json").unlink(missing_ok=True)
                record.encodings = dict(experiment.encodings)
                folder.write_record(record)
                folder.write_kept(experiment.kept)
        with hosts.together():
            folder.check_is_shared()
        yield check_lock


def _finish(
    folder: RunFolder, experiment: Experiment, on_metrics: loop.OnMetrics | None, call: advice.Call
) -> Run:
    """Evaluates the deployed model, and writes the results and the report."""
    with hosts.together():
        run = Run(folder.path, experiment, saved.read(folder.path))
    run._calibrate()
    test_metrics = experiment.evaluate(run._params, "test")
    results = run._results(test_metrics)
    run._found = run._found._replace(results=results)
    files = experiment.report_files(run._params, test_metrics) | {"results.json": results}
    diagnosis, changes = experiment.diagnosis(results, run._validations)
    if changes and results["finished"]:
        resumes = changes.keys() == {f"{run._progress.phase}.steps"}
        diagnosis.append(f"Try: {call.again(changes, resumes=resumes)}")
    if diagnosis:
        files["diagnosis.json"] = diagnosis
    with hosts.together():
        if hosts.is_lead():
            folder.write_kept(experiment.kept)
            for name, content in files.items():
                folder.write(name, content)
            report([folder.path])
            for line in diagnosis:
                print(f"Diagnosis: {line}", file=sys.stderr)
            if on_metrics:
                on_metrics(
                    {k: x for k, x in results.items() if k.startswith(("test/", "baseline/"))},
                    results["step"],
                )
    if not results["finished"]:
        print(
            f"The time budget ran out at step {results['step']}. Train again to resume.",
            file=sys.stderr,
        )
    return run
