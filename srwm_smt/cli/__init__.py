"""The `srwm-smt` command: absl flags in, library calls out."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence

from absl import app, flags, logging

from srwm_smt import __version__
from srwm_smt.cli.commands import COMMANDS
from srwm_smt.errors import DivergenceError, InputError, unknown_name


def main(argv: Sequence[str] | None = None) -> None:
    """Runs one command. A user's mistake ends in one message and exit status 2."""
    try:
        if argv is None:  # The process is ours to set up.
            warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
            sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # For samples.
            flags.FLAGS.verbosity = logging.WARNING  # type: ignore[assignment]  # Not Orbax's INFO.
            app.run(lambda action: action(), flags_parser=_parse_own_process)
        else:
            _parse(argv)()
    except (InputError, DivergenceError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def _parse_own_process(argv: Sequence[str]) -> Callable[[], None]:
    flags.FLAGS.mark_as_parsed()
    return _parse(argv[1:])


def _parse(argv: Sequence[str]) -> Callable[[], None]:
    """Returns the action that the arguments ask for."""
    name, *rest = argv or ["--help"]
    if name in ("--help", "-h", "help"):
        return functools.partial(print, _usage())
    if name == "--version":
        return functools.partial(print, __version__)
    if name not in COMMANDS:
        raise unknown_name("command", name, COMMANDS)
    arguments = COMMANDS[name].parse(name, rest)
    return functools.partial(COMMANDS[name].run, arguments) if arguments else lambda: None


def _usage() -> str:
    commands = "\n".join(f"  {name:9}{command.summary}" for name, command in COMMANDS.items())
    return (
        f"Usage: srwm-smt COMMAND [flags]\n\n{commands}\n\n"
        "`srwm-smt COMMAND --help` lists a command's flags, and --version gives the version."
    )
