"""The splits of a text, for next-byte prediction."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from srwm_smt.data import overlap, published, tfds
from srwm_smt.data.streams import Stream, divide
from srwm_smt.data.text_files import SEPARATOR, detect_encoding, read_tokens
from srwm_smt.errors import InputError

_FEWEST_BYTES = 200


def from_files(
    path: Path,
    test_path: Path | None,
    encoding: str = "",
    valid_path: Path | None = None,
    feature: str = "",
    as_given: bool = False,
) -> dict[str, Stream]:
    """The splits of some text. Those that have no path are cut from the end of the first."""
    paths = {"train": path, "test": test_path, "valid": valid_path}
    tokens = {split: read_tokens(x, encoding, feature) for split, x in paths.items() if x}
    return _divide(tokens, paths, as_given)


def tinystories(data_dir: Path, test_path: Path | None, **options: Any) -> dict[str, Stream]:
    """The publisher's validation file is the test set. `options` are those of `from_files`."""
    try:
        train, *own = published.locate("tinystories", data_dir, 1 if test_path else 2)
    except InputError as error:
        raise InputError(f"{error} Or train on your own file with --config.task.path.") from None
    is_published = not (test_path or options.get("valid_path"))
    return from_files(
        train, test_path or own[0], **options | {"as_given": True} if is_published else options
    )


def shakespeare(
    data_dir: Path,
    test_path: Path | None,
    valid_path: Path | None = None,
    as_given: bool = False,
    **options: Any,
) -> dict[str, Stream]:
    """Tiny Shakespeare. Its last tenth, which nanoGPT scores, is the test set.

    Its beginning validates, so that training keeps the start of the play in which the test begins.
    """
    (path,) = published.locate("shakespeare", data_dir)
    tokens, paths = read_tokens(path, **options), {"test": test_path, "valid": valid_path}
    first, last = len(tokens) * 3 // 100, (len(tokens) - 1) * 9 // 10
    parts = {"valid": tokens[: first + 1], "train": tokens[first : last + 1], "test": tokens[last:]}
    own = {k: read_tokens(x, **options) for k, x in paths.items() if x}
    return _divide(parts | own, paths | {"train": path}, as_given)


def from_tfds(
    name: str,
    folder: Path,
    feature: str,
    test_path: Path | None,
    encoding: str = "",
    valid_path: Path | None = None,
    as_given: bool = False,
) -> dict[str, Stream]:
    """A set of tensorflow-datasets, which keeps its own validation and test splits."""
    paths = {"test": test_path, "valid": valid_path}
    own = {split: read_tokens(path, encoding) for split, path in paths.items() if path}
    return _divide(tfds.text_tokens(name, folder, feature) | own, paths | {"train": name}, as_given)


def encodings(task: Mapping[str, Any]) -> dict[str, str]:
    """The encoding of each text file that a config's `task` section names, by path."""
    if task.get("name") != "text":
        return {}
    paths = ["" if task.get("dataset") else task["path"], task["test_path"]]
    paths += [task.get("valid_path", "")]
    return {path: task["encoding"] or detect_encoding(Path(path)) for path in paths if path}


def _divide(tokens: dict[str, Any], paths: dict[str, Any], as_given: bool) -> dict[str, Stream]:
    """The splits that have `paths` share no document. A publisher's own stay as they are."""
    own, where = {split: x for split, x in tokens.items() if paths.get(split)}, paths["train"]
    if not as_given:
        tokens |= overlap.apart(own, paths, SEPARATOR, [Path(x.filename) for x in own.values()])
    if len(tokens["train"]) < _FEWEST_BYTES:
        raise InputError(
            f"{where} holds {len(tokens['train']) - 1} bytes of text. The training, validation "
            f"and test splits need at least {_FEWEST_BYTES}."
        )
    streams = {split: Stream(x[:-1], x[1:], SEPARATOR) for split, x in tokens.items()}
    return divide(streams.pop("train"), **streams)
