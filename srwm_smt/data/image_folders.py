"""A user's own images: a folder or an archive with one subfolder for each class."""

import contextlib
import functools
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from srwm_smt.data import archives, images
from srwm_smt.data.image_sets import SPLITS, Picture, Reader
from srwm_smt.data.splits import Split
from srwm_smt.errors import InputError

_SPLIT_FOLDERS = {name: name for name in SPLITS} | {"val": "valid", "validation": "valid"}


def reader(source: Path, class_depth: int = 0) -> Reader:
    """If the classes lie under train/, val/ and test/, that is their split.

    `class_depth` levels of folders name a class. 0 means 1, and refuses a class with several.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    split = functools.partial(_split, source)
    listing = functools.partial(_listing, source, class_depth)
    return Reader(f"folder-{class_depth}", [source], listing, split, is_users=True)


def _listing(source: Path, class_depth: int, stack: contextlib.ExitStack) -> Iterator[Picture]:
    files = stack.enter_context(archives.open_files(source))
    found = [file for file in files if file.path.suffix.lower() in images.SUFFIXES]
    depth = _class_depth([file.path.parts for file in found])
    tops = {file.path.parts[depth].lower() for file in found if len(file.path.parts) > depth + 1}
    has_splits, used = tops <= _SPLIT_FOLDERS.keys(), set()
    subfolders: dict[str, str] = {}
    for file in found:
        # macOS decomposes accents in names. Undo that, so that a copy gets the same split.
        folders = [unicodedata.normalize("NFC", x) for x in file.path.parts[depth:-1]]
        if len(folders) > has_splits:
            name = " > ".join(folders[has_splits:][: class_depth or 1])
            if has_splits:
                name = f"{_SPLIT_FOLDERS[folders[0].lower()]}/{name}"
            below = "/".join(folders[has_splits + 1 :])
            if not class_depth and below and subfolders.setdefault(name, below) != below:
                raise InputError(
                    f"In {source}, {name!r} has the folders {subfolders[name]!r} and {below!r}. "
                    "Set data.class_depth=2 if each is a class, or 1 if together they are one."
                )
            yield Picture(name, file.where, file.read)
            used.add(file.path)
    if not used:
        raise InputError(
            f"{source} has no classes. It needs a subfolder for each, with images in it: "
            f"{', '.join(sorted(images.SUFFIXES))}."
        )
    if skipped := [file for file in files if file.path not in used]:
        warnings.warn(
            f"Skipped {len(skipped)} of {len(files)} files, which are not images inside a class "
            f"folder. The first is {skipped[0].where}.",
            stacklevel=2,
        )


def _class_depth(paths: Sequence[tuple[str, ...]]) -> int:
    """How many single folders enclose the class folders. An archive usually has one."""
    depth = 0
    while len({path[depth] for path in paths if len(path) > depth + 1}) == 1 and any(
        len(path) > depth + 2 for path in paths
    ):
        depth += 1
    return depth


def _split(source: Path, names: Sequence[str]) -> Split | None:
    if "/" not in names[0]:
        return None
    homes: dict[str, str] = {}
    for split, _, name in (name.partition("/") for name in names):
        if homes.setdefault(name, split) != split:
            raise InputError(
                f"{source} has the class {name!r} under both {homes[name]} and {split}. Few-shot "
                "learning tests on new classes: keep each in one split, or pass one split's "
                "folder and let its classes be divided."
            )
    return {split: sorted(x for x in names if x.startswith(f"{split}/")) for split in SPLITS}
