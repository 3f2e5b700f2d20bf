"""The one step that resolves, checks and measures a config for a run folder."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt.run_folder import Record, RunFolder
from srwm_smt.runs import contents, inheriting, methods, own_data, resuming, saved


class Prepared(NamedTuple):
    """The resolved config, `data` as its experiment takes it, and what the folder is to store."""

    config: ConfigDict
    data: Any
    record: Record


def prepare(
    config: ConfigDict,
    folder: RunFolder,
    data_dir: Path,
    data: Any = None,
    additions: Sequence[str] = (),
    elsewhere: Callable[[], str] | None = None,
) -> Prepared:
    """Raises unless `config` can start or resume in `folder`, to which it writes nothing.

    `config` is changed. `additions` names the code that `train` was given, and `elsewhere` gives
    the command that trains in a new folder.
    """
    recipe, chosen, began = configs.origin(config).recipe, inheriting.chosen(config), folder.began()
    if config.get("init_from") and not began:
        inheriting.from_weights(config, saved.read_record(config.init_from).config)
    if data is None:
        methods.kind(config).locate(config, data_dir, not began)
    config, data = own_data.complete(config, data, began)
    if began:
        resuming.keep_schedules(folder, began, config)
    record = Record(
        data_dir=str(data_dir),
        additions=list(additions),
        digests=contents.digests(config, data),
        recipe=recipe,
        chosen=sorted(chosen),
        config=config.to_dict(),
    )
    if began:
        resuming.check(folder, began, record, elsewhere)
    else:
        for name, error in methods.unused_fields(config).items():
            # What a recipe sets for its own core or task is no mistake of one who names another.
            if name in chosen:
                raise error
    return Prepared(config, data, record)
