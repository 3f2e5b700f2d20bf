"""A subcommand with flags of its own."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from absl import flags

from srwm_smt.errors import InputError, unknown_name

_OVERRIDE = "--config."


class Arguments(NamedTuple):
    flags: flags.FlagValues
    overrides: dict[str, str]
    """What followed each --config.FIELD."""
    words: list[str]
    """What belongs to no flag."""


@dataclasses.dataclass(frozen=True)
class Command:
    """`define` adds flags to a fresh set, so that importing the library defines none."""

    summary: str
    usage: str
    define: Callable[[flags.FlagValues], None]
    run: Callable[[Arguments], None]
    takes_overrides: bool = False
    takes_words: bool = False

    def execute(self, name: str, argv: Sequence[str]) -> None:
        """Parses `argv` and runs, or prints help."""
        values = flags.FlagValues()
        self.define(values)
        if {"--help", "-h"} & set(argv):
            listed = values.get_help().partition(":\n")[2].partition("\n\nabsl.flags:")[0]
            print(f"{self.summary}\n\nUsage: srwm-smt {name} {self.usage}\n\n{listed}")
            return
        argv, overrides = _split_overrides(argv)
        if overrides and not self.takes_overrides:
            raise InputError(f"`{name}` uses the run's stored config, and takes no overrides.")
        try:
            _, *words = values([name, *argv])
        except flags.UnrecognizedFlagError as error:
            known = [f"--{flag}" for flag in values]
            raise unknown_name("flag", f"--{error.flagname}", known) from None
        except flags.Error as error:
            raise InputError(str(error)) from None
        if words and not self.takes_words:
            raise InputError(f"Unexpected {words[0]!r}. Usage: srwm-smt {name} {self.usage}")
        self.run(Arguments(values, overrides, words))


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out the overrides, so that they may come before or after --config."""
    rest, overrides, queue = [], {}, list(argv)
    while queue:
        argument = queue.pop(0)
        if not argument.startswith(_OVERRIDE):
            rest.append(argument)
            continue
        field, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals:
            value = queue.pop(0) if queue and not queue[0].startswith("--") else "true"
        overrides[field] = value
    return rest, overrides
