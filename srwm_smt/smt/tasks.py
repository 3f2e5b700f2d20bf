"""The tasks that a config can name."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from srwm_smt.config import check_range
from srwm_smt.data import (
    arrays,
    examples,
    folders,
    languages,
    published,
    rasters,
    synthetic,
    text,
    text_files,
    tfds,
)
from srwm_smt.data.sequences import Sequences
from srwm_smt.data.streams import Rows, Stored, Stream
from srwm_smt.errors import InputError, NoData, unknown_name
from srwm_smt.registry import Registry
from srwm_smt.run_folder import TOKENIZER_FILE
from srwm_smt.smt import forecasts
from srwm_smt.smt.task import Task, of_form, of_tokens, of_vectors, unscored
from srwm_smt.smt.task_fields import TASK_FIELDS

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


def _formal(*, language: str, length: int, test_length: int) -> Task:
    short, long = (
        functools.partial(languages.words, language=language, shortest=a, longest=b)
        for a, b in ((1, length), (length + 1, test_length))
    )
    for generate in (short, long):
        generate(np.random.default_rng(0), 1)  # Which checks the lengths.
    vocabulary = languages.LANGUAGES[language].vocabulary
    source = synthetic.Generated(short, vocabulary, for_test=long)
    return of_tokens(source, vocabulary, answer_length=1, whole_sequences=True)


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
    valid_path: str = "",
    dataset: str = "",
    feature: str = "",
    tokenizer: str = "bytes",
    as_given: bool = False,
    kept: Mapping[str, str] | None = None,
) -> Task:
    """Next-token prediction on a set of TFDS, else the text at `path`, else a published one."""

    @functools.cache
    def read() -> dict[str, Stream]:
        options: dict[str, Any] = {"encoding": encoding, "feature": feature, "as_given": as_given}
        options |= {"test_path": _file(test_path), "valid_path": _file(valid_path)}
        if dataset not in ("", "shakespeare"):
            return text.from_tfds(dataset, _file(path) or tfds.home(data_dir), **options)
        if path:
            return text.from_files(Path(path), **options)
        return (text.shakespeare if dataset else text.tinystories)(data_dir, **options)

    more: dict[str, Any] = {"prompts": (prompt, prompt, ""), "joint": ""}
    if tokenizer == "bytes":
        more |= {"encode": text_files.encode, "decode": text_files.decode}
        return of_tokens(Stored(read, length), 256, tokens_per_byte=lambda split: 1, **more)

    from srwm_smt.data import tokenizers  # Imported late, to keep other runs quick to start.

    saved = (kept or {}).get(TOKENIZER_FILE)
    coder = tokenizers.Tokenizer(saved) if saved else tokenizers.named(tokenizer, read)
    source = Stored(lambda: {split: coder.stream(split, x) for split, x in read().items()}, length)
    more |= {"encode": coder.encode, "decode": coder.decode, "kept": {TOKENIZER_FILE: coder.json}}

    @functools.cache
    def tokens_per_byte(split: str) -> float:
        """0 for a tokenizer that lowers case or drops characters: it would seem to compress."""
        own = read()[split]
        return 0 if coder.loses_text(own) else (len(source.parts[split]) + 1) / len(own)

    more["tokens_per_byte"] = tokens_per_byte
    return of_tokens(source, coder.vocabulary, **more)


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
    valid_path: str = "",
    valid_targets_path: str = "",
    as_given: bool = False,
) -> Task:
    files = [(Path(path), _file(targets_path))]
    for split, own, targets in (
        ("test", test_path, test_targets_path),
        ("valid", valid_path, valid_targets_path),
    ):
        if bool(targets) != bool(targets_path and own):
            raise InputError(
                f"task.{split}_targets_path goes with task.targets_path and task.{split}_path."
            )
        files.append((_file(own), _file(targets)))  # type: ignore[arg-type]
    read = functools.partial(
        arrays.token_splits,
        files,
        vocabulary=vocabulary,
        separator=separator if separator >= 0 else None,
        bin_type=bin_type,
        as_given=as_given,
    )
    more: dict[str, Any] = {"answer_length": 1, "yardsticks": unscored} if targets_path else {}
    return of_tokens(Stored(read, length), vocabulary, **more)


def _vectors(
    *,
    path: str,
    test_path: str,
    length: int,
    mean: Sequence[float],
    deviation: Sequence[float],
    valid_path: str = "",
    origin: Sequence[float] = (),
    limits: Sequence[float] = (),
    as_given: bool = False,
) -> Task:
    files = Path(path), _file(test_path), _file(valid_path)
    units = {"mean": mean, "deviation": deviation, "origin": origin, "limits": limits}

    def read() -> dict[str, Rows]:
        found = arrays.vector_splits(*files, features=len(mean), origin=origin, as_given=as_given)
        for split, path in zip(("test", "valid"), files[1:], strict=True):
            if path:
                sample = found[split].pieces(length, 256)
                examples.check_units([sample.inputs[sample.input_mask]], units, str(path))
        return found

    return of_vectors(Stored(read, length), **units)


def _series(**task: Any) -> Task:
    """The model's inputs and targets are standardised already."""
    source, form = forecasts.Forecaster(task), dict[str, Any](vocabulary=0, classes=0)
    for prefix, size in (("", source.features), ("target_", source.horizon)):
        form |= {f"{prefix}mean": [0.0] * size, f"{prefix}deviation": [1.0] * size}
    return of_form(source, form | {"targets_per": "step"})


def _data(*, data: Any = None, **task: Any) -> Task:
    def absent() -> Any:
        raise InputError("This run's sequences came from Python. Pass them to `load` as data=.")

    found = of_form(data or Stored(absent, task["length"]), task)
    return (
        dataclasses.replace(found, yardsticks=unscored) if task["targets_per"] == "step" else found
    )


def located(task: Mapping[str, Any], data_dir: Path) -> dict[str, str]:
    """The `path` of a published table, if the task names one and no other."""
    if task.get("name") != "series" or task.get("path") or task.get("dataset") != "etth1":
        return {}
    return {"path": str(published.locate(task["dataset"], data_dir)[0])}


def measured_fields(task: Mapping[str, Any]) -> dict[str, Any]:
    """Values for the unset fields that are computed from a user's files and size the model.

    A run's config stores them, so that its model opens without the data.
    """
    if task["name"] not in TASK_FIELDS:
        return {}
    if task["name"] == "series" and task["dataset"] and not task["path"]:
        return {}  # Until `located` has found it.
    if task["name"] in ("tokens", "vectors", "series") and not task.get("path"):
        kind = "table" if task["name"] == "series" else "array"
        raise NoData(f"Name your {kind}'s file with --config.task.path.")
    if task["name"] == "series":
        check_range("task.season", task["season"], 0, task["history"])
        check_range("task.length", task["length"], 1, task["history"])
        return {} if task["mean"] else forecasts.measured_fields(task)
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
        held_out = (_file(task.get(name, "")) for name in ("test_path", "valid_path"))
        found = arrays.vector_splits(
            Path(task["path"]), *held_out, as_given=task.get("as_given", False)
        )
        return arrays.units(found["train"].inputs, found["train"].rows)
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
        "mqar": _generated(synthetic.recall, lambda n: 2 * n),
        "formal": _formal,
        "text": _text,
        "mnist": _images(rasters.mnist, rasters.MNIST),
        "sketchy": _images(rasters.sketchy, rasters.SKETCHY),
        "tokens": _tokens,
        "vectors": _vectors,
        "series": _series,
        "data": _data,
    },
)


def register_task(name: str, factory: Callable[..., Task]) -> None:
    """Lets configs choose `factory` as `task.name`.

    Args:
        name: the task's.
        factory: returns a `token_task`. It gets the fields of `task` that its signature names.
    """
    TASKS.register(name, factory)
    if name in ("series", "data", "mqar", "formal"):  # Older programs may use these names.
        TASK_FIELDS.pop(name, None)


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
    task |= located(task, task["data_dir"])
    source = TASKS.build(task["name"], task | measured_fields(task)).source
    if split not in (splits := ["valid", "test"] + ["train"] * isinstance(source, Stored)):
        raise unknown_name("data split", split, splits)
    return source.held_out(split, count)
