"""A subcommand with flags of its own."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from absl import flags

from srwm_smt.errors import InputError, unknown_name

_OVERRIDE = "--config."
_COMMON = "Also --flagfile=FILE, absl's flags and JAX's, such as --jax_debug_nans."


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

    def parse(self, name: str, argv: Sequence[str]) -> Arguments | None:
        """The arguments, or None once it has printed help. It sets absl's flags and JAX's too."""
        values = flags.FlagValues()
        self.define(values)
        if {"--help", "-h", "--helpshort", "--helpfull"} & set(argv):
            listed = values.get_help().partition(":\n")[2].partition("\n\nabsl.flags:")[0]
            print(f"{self.summary}\n\nUsage: srwm-smt {name} {self.usage}\n\n{listed}\n\n{_COMMON}")
            return None
        argv, overrides = _split_overrides(_with_flag_files(argv))
        if overrides and not self.takes_overrides:
            raise InputError(f"`{name}` uses the run's stored config, and takes no overrides.")
        if has_jax_flags := any(x.lstrip("-").startswith(("jax_", "nojax_")) for x in argv):
            import jax  # Not for every command.

            if "jax_debug_nans" not in flags.FLAGS:
                jax.config.config_with_absl()
        for other in map(flags.FLAGS.__getitem__, flags.FLAGS):
            if other.name not in values:
                values[other.name] = other
        try:
            _, *words = values([name, *argv])
        except flags.UnrecognizedFlagError as error:
            known = [f"--{flag}" for flag in values]
            raise unknown_name("flag", f"--{error.flagname}", known) from None
        except flags.Error as error:
            raise InputError(str(error)) from None
        if words and not self.takes_words:
            raise InputError(f"Unexpected {words[0]!r}. Usage: srwm-smt {name} {self.usage}")
        for option in jax.config.values if has_jax_flags else ():
            if option in values and values[option].present:  # Also where `app.run` does not run.
                jax.config.update(option, values[option].value)
        return Arguments(values, overrides, words)


def _with_flag_files(argv: Sequence[str]) -> list[str]:
    """With each --flagfile replaced by its lines, so that a later flag wins wherever it stands."""
    try:
        lines = flags.FLAGS.read_flags_from_files(list(argv))
    except (flags.Error, UnicodeError) as error:
        raise InputError(f"A --flagfile cannot be read: {error}") from None
    # absl keeps a byte-order mark, and with it a first line that is blank or a comment.
    return [x.removeprefix("\ufeff") for x in lines if not re.match("\ufeff(#|//|$)", x)]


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
