"""A run knows its data by digests of its content, so that data may move and may not change."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt import fields, storage
from srwm_smt.data import files, folders, frames, images, tfds
from srwm_smt.errors import InputError
from srwm_smt.run_folder import Record
from srwm_smt.runs import methods


def paths(config: Any) -> dict[str, str]:
    """The fields that hold a path, and their values."""
    values = configs.flatten(config)
    return {name: values[name] for name in methods.marked(config, fields.PATH) if values.get(name)}


def _digest(field: str, path: Path) -> str:
    found = files.matching(path)
    if path.is_dir() and not field.startswith("task."):  # Only a folder's images are read.
        found = [x for x in found if x.suffix.lower() in images.SUFFIXES]
    return files.digest(found, path)


def _last_seen(digest: str) -> Path:
    """The cache's note of where this machine last saw that content."""
    return folders.cache_dir() / "seen" / Path(digest).name


def digests(config: ConfigDict, data: Any = None) -> dict[str, str]:
    """Of each of a user's files by its field, and of the arrays in `data`."""
    found = data.digests() if hasattr(data, "digests") else {}
    for field, path in paths(config).items():
        if field.endswith("_from") or (frames.is_copy(path) and not Path(path).exists()):
            continue
        section = config[field.partition(".")[0]]
        names = section.get("name", ""), section.get("dataset", "")
        # A folder of tensorflow-datasets also holds other sets. Each has its own version.
        if not (field.endswith(".path") and any(x.startswith(tfds.PREFIX) for x in names)):
            found[field] = _digest(field, Path(path))
            with contextlib.suppress(OSError):  # Only an exported file's `evaluate` reads it.
                storage.write_whole(_last_seen(found[field]), os.fsencode(path))
    return found


def changed(record: Record, config: ConfigDict, now: Mapping[str, str]) -> list[str]:
    """The paths, or the names, of the data whose digests differ from those in a run's `record`."""
    was = record.digests
    return [paths(config).get(name, name) for name in now if was.get(name, now[name]) != now[name]]


def relocated(record: Record, source: Path) -> ConfigDict:
    """The config of the run at `source`, with the present place of any data that has moved.

    It looks where the file would be had it moved with the run, and where it was last seen.
    """
    config = ConfigDict(record.config)
    for field, text in paths(config).items():
        path, digest = Path(text), record.digests.get(field)
        if not digest or (path.is_absolute() and path.exists()):
            continue
        places = [path]
        if not storage.is_remote(source):
            # An export holds only the file's name, and looks beside itself.
            way = os.path.relpath(path, record.workdir) if record.workdir else ".." / path
            places += [Path(os.path.normpath(source.resolve() / way))]
        if _last_seen(digest).is_file():
            places += [Path(os.fsdecode(_last_seen(digest).read_bytes()))]
        for place in places:
            with contextlib.suppress(InputError):
                if _digest(field, place) == digest:
                    config.update_from_flattened_dict({field: str(place)})
                    break
    return config
