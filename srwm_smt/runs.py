"""Trains a config into a run folder, and opens one again."""

import contextlib
import sys
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ml_collections import ConfigDict
from PIL import Image

from srwm_smt import config as configs
from srwm_smt import locks, methods, resuming
from srwm_smt.data import folders
from srwm_smt.errors import InputError
from srwm_smt.fewshot.classify import Classification, classify
from srwm_smt.fewshot.experiment import FewShotExperiment
from srwm_smt.reports import report
from srwm_smt.run_folder import RunFolder
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.smt.samples import Sampler
from srwm_smt.storage import PathLike
from srwm_smt.training import checkpoints, hosts, loop, mesh, parameters
from srwm_smt.training.checkpoints import Progress
from srwm_smt.training.experiment import Experiment
from srwm_smt.training.parameters import Params

Kind = TypeVar("Kind", bound=Experiment)


class Run:
    """A run's deployed model, read from its newest checkpoint. Get one from `train` or `load`."""

    def __init__(self, folder: RunFolder, experiment: Experiment) -> None:
        self._folder, self._experiment = folder, experiment
        self._progress, self._params = read_deployed(folder, experiment.initial_params)

    @property
    def config(self) -> ConfigDict:
        """The resolved config."""
        return self._experiment.config

    @property
    def model(self) -> Any:
        """The deployed Flax module.

        For SMT: (inputs [B, T], state) → (logits [B, T, V], state), or on vectors [B, T, F],
        means and deviations [B, T, 2, F]. For few-shot learning:
        (features [B, T, F], labels [B, T], state) → (logits [B, T, ways], state), where
        `model.features` takes images. For an agent: (observations [B, T, ...], rewards [B, T],
        elapsed [B, T], state) → (logits [B, T, actions], values [B, T], state).
        """
        return self._experiment.deployed(mesh.on_one_device(self._params))

    @property
    def results(self) -> dict[str, Any] | None:
        """What results.json holds, if training has written it."""
        return self._folder.read("results.json")

    def evaluate(self) -> dict[str, Any]:
        """Computes the figures of results.json again."""
        return self._results(self._experiment.evaluate(self._params, "test"))

    def _results(self, test: dict[str, Any]) -> dict[str, Any]:
        progress = self._progress
        results = {
            "step": progress.step,
            "finished": progress.step == sum(phase.steps for phase in self._experiment.phases()),
            "deployed_step": progress.deployed_step,
            "train_seconds": round(progress.seconds, 1),
            "parameters": parameters.count(self.model),
        }
        for split in self._experiment.splits:
            figures = test if split == "test" else self._experiment.evaluate(self._params, split)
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
        """Returns `prompt` and `length` more tokens, or where the task asks for one, its answer.

        Temperature 0 is greedy. `top_k` keeps only the likeliest tokens; 0 keeps all.
        """
        configs.check_range(ConfigDict({"length": length}), ["length"], 0, 2**31 - 1)
        return self._sampler("sample", temperature, top_k, seed).text(prompt, length)

    def draw(
        self,
        image: Any = None,
        *,
        count: int = 8,
        temperature: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
    ) -> Image.Image:
        """Returns a sheet with a row of `count` new images, from a run on images.

        Given an `image` (as for `classify`), three more rows complete its first quarter, half
        and three quarters, which are tinted. It stands whole at the start of each.
        """
        configs.check_range(ConfigDict({"count": count}), ["count"], 1)
        return self._sampler("draw", temperature, top_k, seed).sheet(image, count)

    def _sampler(self, action: str, temperature: float, top_k: int, seed: int) -> Sampler:
        options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "seed": seed}
        configs.check_range(ConfigDict(options), options, 0, 2**31 - 1)
        return self._needs(SMTExperiment, action).sampler(self._params, **options)

    def classify(
        self, examples: Mapping[Hashable, Sequence[Any]], images: Sequence[Any], *, like: str = ""
    ) -> Classification:
        """Shows a few-shot model labelled examples, and returns its labels for new images.

        Args:
            examples: one or more images for each label, of at most `episode.ways` labels.
            images: those to label. An image is a path, a Pillow image, or an array [H, W] or
                [H, W, C] of whole numbers to 255 or fractions to 1.
            like: which of a delayed run's data sets the images resemble; by default the first.

        Returns:
            `labels`, one for each image, and `probabilities` [images, labels] in the order
            of `examples`.
        """
        experiment = self._needs(FewShotExperiment, "classify")
        return classify(experiment, self._params, examples, images, like)

    def _needs(self, kind: type[Kind], action: str) -> Kind:
        if not isinstance(self._experiment, kind):
            raise InputError(
                f"{self._folder.path} holds a {self.config.experiment} run, which cannot {action}."
            )
        return self._experiment


def train(
    config: PathLike | ConfigDict, workdir: PathLike, *, data_dir: PathLike | None = None
) -> Run:
    """Trains, or resumes, and writes the results and the report.

    Args:
        config: a name or path as for `load_config`, or what that returned.
        workdir: the run folder.
        data_dir: where data sets are; by default `SRWM_SMT_DATA_DIR`, else the cache folder.
    """
    with hosts.together():
        config = config if isinstance(config, ConfigDict) else configs.load_config(config)
        folder, data_dir = RunFolder.at(workdir), folders.data_dir(data_dir)
        config = resuming.config_for(folder, methods.resolve(config))
        experiment = methods.experiment(config, data_dir)
        phases = experiment.phases()
        if not any(phase.steps for phase in phases):
            names = " and ".join(f"{phase.name}.steps" for phase in phases)
            raise InputError(f"There is nothing to train: {names} must not come to 0.")
        experiment.check_data()
        params = experiment.initial_params
        if not folder.saved_steps():
            params = experiment.starting_params(
                lambda source, like: read_deployed(RunFolder.at(source), like)[1]
            )
        experiment.check_kernels()

    with _taken(folder, config, data_dir) as check_lock:
        plan = loop.Plan(
            phases=phases,
            validate=lambda params: experiment.evaluate(params, "valid"),
            seed=config.seed,
            log_every=config.log_every,
            checkpoint_seconds=config.checkpoint_seconds,
            time_budget_seconds=config.time_budget_seconds,
            check_lock=check_lock,
        )
        loop.train(plan, params, folder)
        return _finish(folder, experiment)


@contextlib.contextmanager
def _taken(folder: RunFolder, config: ConfigDict, data_dir: Path) -> Iterator[Callable[[], None]]:
    """Locks the folder and writes config.json. Gives `Plan.check_lock`."""
    if len(set(hosts.gather(zlib.crc32(config.to_json(sort_keys=True).encode())))) > 1:
        raise InputError("The hosts have different configs. Run the same command on each.")
    with contextlib.ExitStack() as stack:
        check_lock: Callable[[], None] = lambda: None  # noqa: E731
        with hosts.together():
            if hosts.is_lead():
                check_lock = stack.enter_context(locks.locked(folder.path))
                resuming.config_for(folder, config)  # Another run may have come and gone.
                if folder.saved_steps() and not resuming.is_unchanged(folder, config):
                    (folder.path / "results.json").unlink(missing_ok=True)  # It says "finished".
                folder.write_config(config.to_dict(), data_dir)
        with hosts.together():
            folder.check_is_shared()
        yield check_lock


def _finish(folder: RunFolder, experiment: Experiment) -> Run:
    """Evaluates the deployed model, and writes the results and the report."""
    with hosts.together():
        run = Run(folder, experiment)
    test_figures = experiment.evaluate(run._params, "test")
    results = run._results(test_figures)
    files = experiment.report_files(run._params, test_figures) | {"results.json": results}
    with hosts.together():
        if hosts.is_lead():
            for name, content in files.items():
                folder.write(name, content)
            report([folder.path])
    if not results["finished"]:
        print(
            f"The time budget ran out at step {results['step']}. Train again to go on.",
            file=sys.stderr,
        )
    return run


def load(workdir: PathLike, *, data_dir: PathLike | None = None) -> Run:
    """Opens a run folder. If its config file registers a part, `load_config` that file first."""
    folder = RunFolder.at(workdir)
    record = folder.read_config()
    data_dir = folders.data_dir(data_dir, fallback=record.get("data_dir", ""))
    return Run(folder, methods.experiment(methods.resolve(ConfigDict(record["config"])), data_dir))


def read_deployed(folder: RunFolder, like: Params) -> tuple[Progress, Params]:
    """The folder's progress, and those of its deployed parameters that `like` names."""
    folder.read_config()
    progress, saved = checkpoints.read_deployed(folder)
    parameters.check_fit(saved, like, str(folder.path))
    return progress, {name: saved[name] for name in like}
