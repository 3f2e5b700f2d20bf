"""What the studies of SMT share: their small models, and reading a trained cell."""

from typing import Any

from ml_collections import ConfigDict
from study import Row, Study

from srwm_smt.config import override
from srwm_smt.data import folders
from srwm_smt.run_folder import RunFolder
from srwm_smt.runs import methods
from srwm_smt.runs.run import read_deployed
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.training.parameters import Params

_SMALL = {"model.width": 32, "model.heads": 2, "model.head_size": 16}
_SMALL |= {"dmt.steps": 150, "dmt.eval_every": 0, "eval.batch_size": 16}
_NATURAL = {
    "tinystories": {"task.length": 256, "smt.steps": 1500, "smt.splits": 2, "smt.future": 8}
    | {"smt.eval_every": 300, "eval.valid_sequences": 32, "eval.test_sequences": 256},
    "mnist": {"smt.steps": 1000, "smt.eval_every": 250}
    | {"eval.valid_sequences": 16, "eval.test_sequences": 64},
}
SMOKE = {f"{phase}.steps": 4 for phase in ("smt", "dmt", "bptt")}
SMOKE |= {f"{phase}.eval_every": 2 for phase in ("smt", "dmt", "bptt")}
SMOKE |= {f"model.{part}_layers": 1 for part in ("encoder", "decoder", "updater")}
SMOKE |= {"eval.batch_size": 4, "eval.valid_sequences": 4, "eval.test_sequences": 4}


def natural_sets(study: Study) -> list[str]:
    """The stored data sets that this size compares on."""
    return list(_NATURAL)[: 1 if study.size == "smoke" else None]


def natural(study: Study, data: str) -> dict[str, Any]:
    """Overrides of smt/DATA, under which a `cpu` cell trains in a minute or two."""
    paper = {"smt.eval_every": 10_000, "dmt.eval_every": 500}
    return study.choose(smoke=SMOKE, cpu=_SMALL | _NATURAL[data], paper=paper)


def stored_config(cell: Row) -> ConfigDict:
    """The config that a cell was trained with."""
    return ConfigDict(RunFolder(cell["folder"]).read_config()["config"])


def reopen(cell: Row, overrides: dict[str, Any] | None = None) -> tuple[SMTExperiment, Params]:
    """A cell's experiment, with overrides that keep its parameters' shapes, and its weights."""
    config = methods.resolve(override(stored_config(cell), overrides or {}))
    experiment = SMTExperiment(config, folders.data_dir())
    return experiment, read_deployed(RunFolder(cell["folder"]), experiment.initial_params)[1]


def validations(cell: Row) -> list[Row]:
    """The lines of a cell's log that hold validation figures."""
    return [line for line in RunFolder(cell["folder"]).read_metrics() if "valid/loss" in line]
