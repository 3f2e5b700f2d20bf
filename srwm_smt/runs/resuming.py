"""Which configs may resume in a folder that holds a run."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt import fields, storage
from srwm_smt.errors import InputError
from srwm_smt.run_folder import RunFolder
from srwm_smt.runs import contents, methods
from srwm_smt.training import checkpoints


def config_for(
    folder: RunFolder,
    config: ConfigDict,
    digests: Mapping[str, str],
    elsewhere: Callable[[], str] | None = None,
) -> ConfigDict:
    """The resolved `config`, in which a lengthened phase keeps the schedule that it began with.

    It refuses to overwrite someone's files, or to resume a run under another config or on data
    whose `digests` differ. `elsewhere` gives the command that trains it in a new folder.
    """
    if folder.path.is_file():
        raise InputError(f"{folder.path} is a file, not a folder.")
    record = folder.read_config() if folder.holds_run_files() else {}
    if not (record and folder.saved_steps()):
        for error in methods.unused_fields(config).values():
            raise error
        return config
    stored, config = _stored(record, config, digests), copy.deepcopy(config)
    for name in contents.changed(record, config, digests):
        raise InputError(
            f"{name} is not the data that the run in {folder.path} trained on. Put that back, or "
            "choose another folder; init_from starts it from this run's weights."
        )
    may_differ = []
    for name in set(methods.phase_names(stored)) & set(methods.phase_names(config)):
        was, now = stored[name], config[name]
        now.schedule_steps = now.schedule_steps or was.schedule_steps
        if now.steps > was.steps and name == checkpoints.read_progress(folder).phase:
            now.schedule_steps = now.schedule_steps or was.steps
            may_differ.append(f"{name}.steps")
            if now.schedule_steps == (was.schedule_steps or was.steps):
                may_differ.append(f"{name}.schedule_steps")
    if found := changes(stored, config, may_differ):
        raise InputError(
            f"{folder.path} holds a run with another config: {'; '.join(found)}. "
            "Choose another folder; init_from starts it from this run's weights."
            + (f" To start afresh: {elsewhere()}" if elsewhere else "")
        )
    return config


def check_additions(folder: RunFolder, names: list[str]) -> None:
    """A folder stores no code, so it can tell only which arguments of `train` were given."""
    began = folder.read_config().get("additions", []) if folder.saved_steps() else names
    if began != names:
        was, now = (" and ".join(map(str, x)) or "neither" for x in (began, names))
        raise InputError(
            f"Of train's optimizer and extra_loss, the run in {folder.path} began with {was}, "
            f"and now has {now}. Pass the same again, or choose another folder."
        )


def is_unchanged(folder: RunFolder, config: ConfigDict) -> bool:
    """Whether the resolved `config` computes what the folder's own does."""
    record, digests = folder.read_config(), contents.digests(config)
    is_same_data = not contents.changed(record, config, digests)
    return is_same_data and not changes(_stored(record, config, digests), config)


def _stored(record: Mapping[str, Any], asked: ConfigDict, digests: Mapping[str, str]) -> ConfigDict:
    """A folder's config, with the `asked` path of each file that has only moved."""
    stored, now = methods.resolve(ConfigDict(record["config"])), configs.flatten(asked)
    for name, path in contents.paths(stored).items():
        is_known = name in digests and name in record.get("digests", ())
        was, moved = storage.as_path(path), now.get(name)
        is_renamed = moved and moved != path and was.name == storage.as_path(moved).name
        if is_known or (is_renamed and not was.exists()):
            configs.override(stored, {name: moved})
    return stored


def changes(stored: ConfigDict, asked: ConfigDict, but: Sequence[str] = ()) -> list[str]:
    """Describes each difference between two resolved configs that changes the computation."""
    was, now = configs.flatten(stored), configs.flatten(asked)
    # The length of a phase that neither runs may follow that of one which they do.
    used = {*methods.phase_names(stored), *methods.phase_names(asked)}
    unused = {f"{x}.steps" for x in stored if f"{x}.schedule" in was and x not in used}
    free = fields.marked(methods.schema(asked), fields.FREE)
    free += tuple(x for x in fields.marked(methods.schema(asked), fields.MEASURED) if not now[x])
    if methods.phase_names(stored) == methods.phase_names(asked):
        free += ("phases",)
    return [
        f"{name} was {was.get(name)!r} and is now {now.get(name)!r}"
        for name in sorted((was.keys() | now.keys()) - {*free, *unused, *but})
        if was.get(name) != now.get(name)
    ]
