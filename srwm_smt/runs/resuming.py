"""Which configs may resume in a folder that holds a run."""

from collections.abc import Callable, Iterator, Sequence

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt import fields, storage
from srwm_smt.errors import InputError
from srwm_smt.run_folder import Record, RunFolder
from srwm_smt.runs import contents, methods
from srwm_smt.training import checkpoints


def keep_schedules(folder: RunFolder, began: Record, config: ConfigDict) -> None:
    """Gives a lengthened phase the schedule that it began with, in place."""
    for name, was, now in _shared_phases(methods.completed(began.config), config):
        is_longer = now.steps > was.steps and name == checkpoints.read_progress(folder).phase
        now.schedule_steps = now.schedule_steps or was.schedule_steps or was.steps * is_longer


def check(
    folder: RunFolder, began: Record, asked: Record, elsewhere: Callable[[], str] | None = None
) -> None:
    """Refuses to resume a run on other data, under another config or with other code.

    `elsewhere` gives the command that trains it in a new folder.
    """
    stored, config = _comparable(began, asked)
    for name in contents.changed(began, config, asked.digests):
        raise InputError(
            f"{name} is not the data that the run in {folder.path} trained on. Put that back, or "
            "choose another folder; init_from starts it from this run's weights."
        )
    may_differ = []
    for name, was, now in _shared_phases(stored, config):
        if now.steps > was.steps and name == checkpoints.read_progress(folder).phase:
            may_differ.append(f"{name}.steps")
            if now.schedule_steps == (was.schedule_steps or was.steps):
                may_differ.append(f"{name}.schedule_steps")
    if found := changes(stored, config, may_differ):
        raise InputError(
            f"{folder.path} holds a run with another config: {'; '.join(found)}. "
            "Choose another folder; init_from starts it from this run's weights."
            + (f" To start afresh: {elsewhere()}" if elsewhere else "")
        )
    if began.additions != asked.additions:  # A folder stores no code, and only its names.
        then, since = (" and ".join(x.additions) or "neither" for x in (began, asked))
        raise InputError(
            f"Of train's optimizer and extra_loss, the run in {folder.path} began with {then}, "
            f"and now has {since}. Pass the same again, or choose another folder."
        )


def is_unchanged(began: Record, asked: Record) -> bool:
    """Whether two runs compute the same."""
    stored, config = _comparable(began, asked)
    return not (contents.changed(began, config, asked.digests) or changes(stored, config))


def _shared_phases(
    stored: ConfigDict, asked: ConfigDict
) -> Iterator[tuple[str, ConfigDict, ConfigDict]]:
    for name in set(methods.phase_names(stored)) & set(methods.phase_names(asked)):
        yield name, stored[name], asked[name]


def _comparable(began: Record, asked: Record) -> tuple[ConfigDict, ConfigDict]:
    """Both configs. The first takes the paths of files that only moved, and any new measurement."""
    stored, config = methods.completed(began.config), methods.completed(asked.config)
    had, now = configs.flatten(began.config), configs.flatten(config)
    taken = [name for name in methods.marked(stored, fields.MEASURED) if name not in had]
    for name, path in contents.paths(stored).items():
        was, moved = storage.as_path(path), now.get(name)
        is_renamed = moved and moved != path and was.name == storage.as_path(moved).name
        if name in asked.digests.keys() & began.digests or (is_renamed and not was.exists()):
            taken.append(name)
    return configs.override(stored, {name: now[name] for name in taken if name in now}), config


def changes(stored: ConfigDict, asked: ConfigDict, but: Sequence[str] = ()) -> list[str]:
    """Describes each difference between two resolved configs that changes the computation."""
    was, now = configs.flatten(stored), configs.flatten(asked)
    # The length of a phase that neither runs may follow that of one which they do.
    used = {*methods.phase_names(stored), *methods.phase_names(asked)}
    unused = {f"{x}.steps" for x in stored if f"{x}.schedule" in was and x not in used}
    free = methods.marked(asked, fields.FREE)
    free += tuple(x for x in methods.marked(asked, fields.MEASURED) if not now[x])
    if methods.phase_names(stored) == methods.phase_names(asked):
        free += ("phases",)
    return [
        f"{name} was {was.get(name)!r} and is now {now.get(name)!r}"
        for name in sorted((was.keys() | now.keys()) - {*free, *unused, *but})
        if was.get(name) != now.get(name)
    ]
