"""A subcommand with flags of its own."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from srwm_smt.config import NO_VALUE
from srwm_smt.errors import InputError, unknown_name

_OVERRIDE = "--config."
_DEFINE: dict[type, Callable[..., Any]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    list: flags.DEFINE_list,
}
_COMMON = "Also --flagfile=FILE, absl's flags and JAX's, such as --jax_debug_nans."


class Arguments(NamedTuple):
    flags: flags.FlagValues
    overrides: dict[str, str]
    """The value of each --config.FIELD."""
    words: list[str]
    """The positional arguments."""


class Flag(NamedTuple):
    """A flag has the type of its default, unless `define` is one of absl's `DEFINE_` functions."""

    name: str
    help: str
    default: Any = None
    define: Callable[..., Any] | None = None
    required: bool = False


@dataclasses.dataclass(frozen=True)
class Command:
    """Its flags are defined only when it runs, so that importing the library defines none."""

    summary: str
    usage: str
    run: Callable[[Arguments], None]
    own_flags: Sequence[Flag]
    takes_overrides: bool = False
    takes_words: bool = False

    def define(self, values: flags.FlagValues) -> None:
        """Adds the command's flags to `values`."""
        for flag in self.own_flags:
            define = flag.define or _DEFINE.get(type(flag.default), flags.DEFINE_string)
            define(flag.name, flag.default, flag.help, flag_values=values)

    def parse(self, name: str, argv: Sequence[str]) -> Arguments | None:
        """The arguments, or None once it has printed help. It sets absl's flags and JAX's too."""
        values = flags.FlagValues()
        self.define(values)
        if {"--help", "-h", "--helpshort", "--helpfull"} & set(argv):
            listed = values.get_help().partition(":\n")[2].partition("\n\nabsl.flags:")[0]
            print(f"{self.summary}\n\nUsage: srwm-smt {name} {self.usage}\n\n{listed}\n\n{_COMMON}")
            return None
        argv, overrides = _split_overrides(list(_with_flag_files(argv)))
        if overrides and not self.takes_overrides:
            raise InputError(f"`{name}` takes no overrides.")
        if has_jax_flags := any(x.lstrip("-").startswith(("jax_", "nojax_")) for x in argv):
            import jax  # Imported late: it is slow.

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
        for flag in self.own_flags:
            if flag.required and not values[flag.name].value:
                raise InputError(f"--{flag.name} is required. {flag.help}")
        for option in jax.config.values if has_jax_flags else ():
            if option in values and values[option].present:  # Also where `app.run` does not run.
                jax.config.update(option, values[option].value)
        return Arguments(values, overrides, words)


def _with_flag_files(argv: Sequence[str], parents: tuple[Path, ...] = ()) -> Iterator[str]:
    """Replaces each --flagfile by its lines. absl would read it in the locale's encoding."""
    for argument in (rest := iter(argv)):
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = Path(value if equals else next(rest, "")).expanduser()
        try:
            content = path.read_bytes()
            lines = map(str.strip, content.decode(json.detect_encoding(content)).splitlines())
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"--flagfile cannot be read: {path} must be a UTF-8 or UTF-16 file ({error})."
            ) from None
        if path in parents:
            raise InputError(f"--flagfile cannot be read: {path} includes itself.")
        kept = [line for line in lines if line and not line.startswith(("#", "//"))]
        yield from _with_flag_files(kept, (*parents, path))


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
            value = queue.pop(0) if queue and not queue[0].startswith("--") else NO_VALUE
        overrides[field] = value
    return rest, overrides
