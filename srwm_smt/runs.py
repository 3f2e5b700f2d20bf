"""Trains a config into a run folder, and opens one again."""

import json
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt.data import folders
from srwm_smt.errors import InputError
from srwm_smt.ops.verification import verify_kernels
from srwm_smt.reports import report
from srwm_smt.run_folder import PathLike, RunFolder
from srwm_smt.smt import settings
from srwm_smt.smt.experiment import Experiment
from srwm_smt.training import loop, parameters
from srwm_smt.training.checkpoints import Checkpoints, Progress
from srwm_smt.training.parameters import Params

# Fields that cannot change what a run computes.
_FREE_ON_RESUME = ("log_every", "checkpoint_seconds", "time_budget_seconds")
_PATH_FIELDS = ("init_from", "task.path", "task.test_path")


class Run:
    """A run's deployed model, read from its newest checkpoint. Get one from `train` or `load`."""

    def __init__(self, folder: RunFolder, experiment: Experiment) -> None:
        self._folder, self._experiment = folder, experiment
        self._progress, self._params = _read_deployed(folder, experiment.initial_params)

    @property
    def config(self) -> ConfigDict:
        """The resolved config."""
        return self._experiment.config

    @property
    def model(self) -> Any:
        """The deployed Flax module: (inputs [B, T], state) → (logits [B, T, V], state)."""
        return self._experiment.model(self._params).rnn

    @property
    def results(self) -> dict[str, Any] | None:
        """What results.json holds, if training has written it."""
        return self._folder.read("results.json")

    def evaluate(self) -> dict[str, Any]:
        """Computes the figures of results.json again."""
        progress = self._progress
        results = {
            "step": progress.step,
            "finished": progress.step == sum(phase.steps for phase in self._experiment.phases()),
            "deployed_step": progress.deployed_step,
            "train_seconds": round(progress.seconds, 1),
            "parameters": sum(x.size for n, x in self._params.items() if n.startswith("rnn/")),
        }
        for split in ("valid", "test"):
            figures = self._experiment.evaluate(self._params, split)
            results |= {f"{split}/{k}": x for k, x in figures.items() if not isinstance(x, list)}
        return results

    def sample(
        self,
        prompt: str = "",
        *,
        length: int = 400,
        temperature: float = 0.8,
        top_k: int = 0,
        seed: int = 0,
    ) -> str:
        """Returns `prompt` and `length` more tokens, or for a synthetic task, its answer.

        Temperature 0 is greedy. `top_k` keeps only the likeliest tokens; 0 keeps all.
        """
        options: dict[str, Any] = {"length": length, "top_k": top_k, "seed": seed}
        options["temperature"] = temperature
        configs.check_range(ConfigDict(options), options, 0, 2**31 - 1)
        return self._experiment.sample(self._params, prompt, **options)


def train(
    config: PathLike | ConfigDict, workdir: PathLike, *, data_dir: PathLike | None = None
) -> Run:
    """Trains, or resumes, and writes the results and the report.

    Args:
        config: a name or path as for `load_config`, or what that returned.
        workdir: the run folder.
        data_dir: where data sets are; by default `SRWM_SMT_DATA_DIR`, else the cache folder.
    """
    config = _resolve(config if isinstance(config, ConfigDict) else configs.load_config(config))
    folder, data_dir = RunFolder.at(workdir), folders.data_dir(data_dir)
    _check_folder_is_ours(folder, config)
    experiment = Experiment(config, data_dir)
    plan = loop.Plan(
        phases=experiment.phases(),
        validate=lambda params: experiment.evaluate(params, "valid"),
        seed=config.seed,
        log_every=config.log_every,
        checkpoint_seconds=config.checkpoint_seconds,
        time_budget_seconds=config.time_budget_seconds,
    )
    if not any(phase.steps for phase in plan.phases):
        names = " and ".join(f"{phase.name}.steps" for phase in plan.phases)
        raise InputError(f"There is nothing to train: {names} must not come to 0.")
    experiment.held_out("test")  # Bad data fails here, before anything is written.
    params = experiment.initial_params
    if config.init_from and not folder.has_checkpoint():
        _, params = _read_deployed(RunFolder.at(config.init_from), params)
    for phase in plan.phases:
        verify_kernels(
            phase.loss, params, phase.draw(np.random.default_rng(0), 2), jax.random.key(0)
        )

    folder.write_config(config.to_dict(), data_dir)
    loop.train(plan, params, folder)

    run = Run(folder, experiment)
    results = run.evaluate()
    folder.write("results.json", results)
    folder.write("samples.json", experiment.report_samples(run._params))
    report([folder.path])
    if not results["finished"]:
        print(
            f"The time budget ran out at step {results['step']}. Train again to go on.",
            file=sys.stderr,
        )
    return run


def load(workdir: PathLike, *, data_dir: PathLike | None = None) -> Run:
    """Opens a run folder. If its config file registers a core, `load_config` that file first."""
    folder = RunFolder.at(workdir)
    record = folder.read_config()
    data_dir = folders.data_dir(data_dir, fallback=record.get("data_dir", ""))
    return Run(folder, Experiment(_resolve(ConfigDict(record["config"])), data_dir))


def _resolve(given: ConfigDict) -> ConfigDict:
    """A checked copy as a run folder stores it: plain values, absolute paths, no field missing."""
    try:
        plain = json.loads(json.dumps(given.to_dict()))
    except TypeError as error:
        raise InputError(f"A config holds only numbers, text and tuples: {error}.") from None
    config = settings.defaults()
    configs.check_choice(ConfigDict({"experiment": plain.get("experiment")}), "experiment", ["smt"])
    known = configs.flatten(config)
    for name, value in configs.flatten(plain).items():
        # A task or a core brings fields of its own. Anywhere else a new name is a misspelling.
        if name.startswith(("task.", "core.")) and name not in known:
            section, _, field = name.partition(".")
            config[section][field] = value
        else:
            configs.override(config, {name: value})
    fields = configs.flatten(config)
    paths = [name for name in _PATH_FIELDS if fields.get(name)]
    configs.override(config, {name: Path(fields[name]).expanduser().resolve() for name in paths})
    configs.check_common(config)
    settings.check(config)
    return config.lock()


def _check_folder_is_ours(folder: RunFolder, config: ConfigDict) -> None:
    """Refuses to overwrite someone's files, or to resume a run under another config."""
    if folder.path.is_file():
        raise InputError(f"{folder.path} is a file, not a folder.")
    if not folder.holds_run_files():
        return
    stored = configs.flatten(_resolve(ConfigDict(folder.read_config()["config"])))
    asked = configs.flatten(config)
    changes = [
        f"{name} was {stored.get(name)!r} and is now {asked.get(name)!r}"
        for name in sorted(stored.keys() | asked.keys())
        if name not in _FREE_ON_RESUME and stored.get(name) != asked.get(name)
    ]
    if changes and folder.has_checkpoint():
        raise InputError(
            f"{folder.path} holds a run with another config: {'; '.join(changes)}. "
            "Choose another folder; init_from starts it from this run's weights."
        )


def _read_deployed(folder: RunFolder, like: Params) -> tuple[Progress, Params]:
    """The folder's progress, and those of its deployed parameters that `like` names."""
    folder.read_config()
    if not folder.has_checkpoint():
        raise InputError(f"{folder.path} has no checkpoint yet.")
    with Checkpoints(folder.checkpoints) as checkpoints:
        progress, saved = checkpoints.progress(), checkpoints.deployed()
    parameters.check_fit(saved, like, str(folder.path))
    return progress, {name: saved[name] for name in like}
