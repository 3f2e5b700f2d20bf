"""The tasks that a config can name."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from srwm_smt.data import arrays, folders, rasters, synthetic, text, text_files, tfds
from srwm_smt.data.sequences import Sequences
from srwm_smt.data.streams import Stored, Stream
from srwm_smt.errors import InputError, unknown_name
from srwm_smt.registry import Registry
from srwm_smt.smt.task import Task, of_tokens, of_vectors

# Past this, an embedding alone takes gigabytes, and more likely the ids were misread.
_LARGEST_GUESSED_VOCABULARY = 1 << 21


def token_task(
    generate: Callable[[np.random.Generator, int], Sequences],
    vocabulary: int,
    *,
    answer_length: int = 1,
) -> Task:
    """A task on fresh sequences of tokens.

    Args:
        generate: (generator, count) → `Sequences` of [count, T].
        vocabulary: inputs and targets are whole numbers below it.
        answer_length: how many tokens `sample` answers a prompt with. With 0, targets are next
            inputs, and it continues the prompt.

    Returns:
        The task, for the factory of `register_task` to return.
    """
    source = synthetic.Generated(generate, vocabulary)
    return of_tokens(source, vocabulary, answer_length=answer_length)


def _generated(
    generate: Callable[..., Sequences],
    vocabulary: Callable[[int], int],
    answer_length: Callable[[dict[str, Any]], int] = lambda settings: 1,
) -> Callable[..., Task]:
    """The factory of a generated task, whose `vocabulary` depends on its number of symbols."""

    def task(*, name: str, data_dir: Path, **settings: Any) -> Task:
        generate(np.random.default_rng(0), 1, **settings)  # Which checks their values.
        return token_task(
            functools.partial(generate, **settings),
            max(vocabulary(settings.get("symbols", 0)), 1),
            answer_length=answer_length(settings),
        )

    return task


def _file(path: str) -> Path | None:
    return Path(path) if path else None


def _text(
    *,
    data_dir: Path,
    path: str,
    test_path: str,
    encoding: str,
    length: int,
    prompt: str,
    dataset: str = "",
    feature: str = "",
) -> Task:
    """Next-byte prediction on a set of TFDS, else on the file at `path`, else on TinyStories."""

    def read() -> dict[str, Stream]:
        if dataset:
            folder = _file(path) or tfds.home(data_dir)
            return text.from_tfds(dataset, folder, feature, _file(test_path), encoding)
        if path:
            return text.from_files(Path(path), _file(test_path), encoding)
        return text.tinystories(data_dir, _file(test_path), encoding)

    written = {"encode": text_files.encode, "decode": text_files.decode, "joint": ""}
    return of_tokens(Stored(read, length), 256, prompts=(prompt, prompt, ""), **written)


def _images(read: Callable[[Path], dict[str, Stream]], raster: rasters.Raster) -> Callable:
    def task(*, data_dir: Path, length: int) -> Task:
        if length != raster.length:
            raise InputError(f"These images have {raster.length} tokens, so task.length must too.")
        return of_tokens(Stored(lambda: read(data_dir), length), raster.vocabulary, raster=raster)

    return task


def _tokens(
    *,
    path: str,
    targets_path: str,
    test_path: str,
    test_targets_path: str,
    vocabulary: int,
    separator: int,
    bin_type: str,
    length: int,
) -> Task:
    if bool(test_targets_path) != bool(targets_path and test_path):
        raise InputError("task.test_targets_path goes with task.targets_path and task.test_path.")
    files = [(Path(path), _file(targets_path))]
    files += [(Path(test_path), _file(test_targets_path))] if test_path else []
    read = functools.partial(
        arrays.token_splits,
        files,
        vocabulary=vocabulary,
        separator=separator if separator >= 0 else None,
        bin_type=bin_type,
    )
    return of_tokens(Stored(read, length), vocabulary, answer_length=int(bool(targets_path)))


def _vectors(
    *, path: str, test_path: str, length: int, mean: Sequence[float], deviation: Sequence[float]
) -> Task:
    read = functools.partial(arrays.vector_splits, Path(path), _file(test_path))
    return of_vectors(Stored(read, length), (tuple(mean), tuple(deviation)))


def measured_fields(task: Mapping[str, Any]) -> dict[str, Any]:
    """Values for the unset fields that are computed from a user's arrays and size the model.

    A run's config stores them, so that its model opens without the data.
    """
    if task["name"] in ("tokens", "vectors") and not task.get("path"):
        raise InputError("Name your array's file with --config.task.path.")
    if task["name"] == "tokens" and task.get("vocabulary") == 0:
        files = [Path(path) for name, path in task.items() if name.endswith("path") and path]
        vocabulary = 1 + max(0, *(arrays.id_range(x, task["bin_type"])[1] for x in files))
        if vocabulary > _LARGEST_GUESSED_VOCABULARY:
            raise InputError(
                f"The ids go up to {vocabulary - 1}. Check task.bin_type, or if they are right, "
                "set task.vocabulary."
            )
        return {"vocabulary": vocabulary}
    if task["name"] == "vectors" and task.get("mean") == []:
        train = arrays.vector_splits(Path(task["path"]), _file(task["test_path"]))["train"]
        mean, deviation = (x.astype(np.float32).tolist() for x in arrays.moments(train.inputs))
        return {"mean": mean, "deviation": deviation}
    return {}


TASKS = Registry[Task](
    "task",
    {
        "needle": _generated(synthetic.needle, lambda n: n + 1),
        "copy": _generated(synthetic.copy, lambda n: n + 1, lambda x: x["length"] // 2),
        "stack": _generated(synthetic.stack, lambda n: n + 1),
        "keys_values": _generated(
            synthetic.keys_values, lambda n: 2 * n + 1, lambda x: x["string_length"]
        ),
        "modular": _generated(synthetic.modular, lambda n: n),
        "parity": _generated(synthetic.parity, lambda n: 2),
        "text": _text,
        "mnist": _images(rasters.mnist, rasters.MNIST),
        "sketchy": _images(rasters.sketchy, rasters.SKETCHY),
        "tokens": _tokens,
        "vectors": _vectors,
    },
)


def register_task(name: str, factory: Callable[..., Task]) -> None:
    """Lets configs choose `factory` as `task.name`.

    Args:
        name: the task's.
        factory: returns a `token_task`. It gets the fields of `task` that its signature names.
    """
    TASKS.register(name, factory)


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
    task = config.task.to_dict() | {"data_dir": folders.data_dir(data_dir)}
    source = TASKS.build(task["name"], task | measured_fields(task)).source
    if split not in (splits := ["valid", "test"] + ["train"] * isinstance(source, Stored)):
        raise unknown_name("data split", split, splits)
    return source.held_out(split, count)
