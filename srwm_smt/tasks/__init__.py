"""The sequence tasks. Each is a class of `Fields` in a file here, and a line in `BUNDLED`."""

from collections.abc import Callable, Mapping
from typing import Any

from srwm_smt.data import folders
from srwm_smt.data.sequences import Sequences
from srwm_smt.data.sources import Generated
from srwm_smt.errors import InputError, unknown_name
from srwm_smt.registry import Registry
from srwm_smt.tasks import arrays, generated, given, languages, pixels, series, text
from srwm_smt.tasks.task import Context, Fields, Fresh, Task

BUNDLED: dict[str, type[Fields]] = {
    "needle": generated.Needle,
    "copy": generated.Copy,
    "stack": generated.Stack,
    "keys_values": generated.KeysValues,
    "modular": generated.Modular,
    "parity": generated.Parity,
    "mqar": generated.Recall,
    "formal": languages.Formal,
    "text": text.Text,
    "mnist": pixels.MNIST,
    "sketchy": pixels.Sketchy,
    "tokens": arrays.Tokens,
    "vectors": arrays.Vectors,
    "series": series.Series,
    given.NAME: given.Data,
}


class Registered(Fresh):
    """Of a user's task, whose factory says which further fields it takes."""

    def build(self, context: Context) -> Task:
        task = TASKS.build(self.name, {**dict(self), "data_dir": context.data_dir})
        if not isinstance(task, Task):
            raise InputError(f"The task {self.name!r} must be built by smt.token_task.")
        return task


TASKS = Registry[Any]("task", BUNDLED)
"""For each name, a bundled class of fields or a user's factory."""


def register_task(name: str, factory: Callable[..., Task]) -> None:
    """Lets configs choose `factory` as `task.name`.

    Args:
        name: the task's.
        factory: returns a `token_task`. It gets the fields of `task` that its signature names.
    """
    TASKS.register(name, factory)


def fields_of(section: Mapping[str, Any]) -> Fields:
    """A config's `task` section, unchecked, with a default for each field that it lacks."""
    found: Any = TASKS.factories.get(section.get("name", ""))
    return (found if found in BUNDLED.values() else Registered).model_construct(**section)


def task_sequences(config: Any, split: str, count: int = 0, *, data_dir: Any = None) -> Sequences:
    """The sequences of a config's task, as evaluation reads them. No seed changes them.

    Args:
        config: an SMT config, from `load_config` or `Run.config`.
        split: "valid", "test", or for a task on files, "train".
        count: at most this many, spread evenly. 0 means all, in order, or 4,096 generated ones.
        data_dir: as for `train`.

    Returns:
        `Sequences` of NumPy arrays [N, T, ...], padded on the right.
    """
    context, fields = Context(folders.data_dir(data_dir)), fields_of(config.task)
    fields = fields.model_copy(update=fields.located(context.data_dir))
    source = fields.model_copy(update=fields.measured()).build(context).source
    is_endless = isinstance(source.parts["train"], Generated)
    if split not in (splits := ["valid", "test"] + ["train"] * (not is_endless)):
        raise unknown_name("data split", split, splits)
    return source.held_out(split, count)
