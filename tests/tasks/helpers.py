from srwm_smt import load_config, tasks
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.tasks.task import Context


def built(section, data_dir=None):
    return tasks.fields_of(section).build(Context(data_dir))


def splits(name, path="", test_path="", data_dir=None, **fields):
    section = {"name": name, "path": str(path), "test_path": str(test_path)} | fields
    return built(section, data_dir).source.parts


def generator(name, **fields):
    return built({"name": name} | fields).source.parts["train"].generate


def from_python(data, name="smt/sequences", **fields):
    """The measured `task` section of a program's data, and its task."""
    config = load_config(name, fields)
    given = SMTExperiment.take_data(config, SMTExperiment.point_at(config, data), {})
    return config.task, tasks.fields_of(config.task).build(Context(None, given))
