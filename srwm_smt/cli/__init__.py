"""The `srwm-smt` command: absl flags in, library calls out."""

import sys
import warnings
from collections.abc import Sequence

from srwm_smt import __version__
from srwm_smt.cli.allocator import keep_freed_memory
from srwm_smt.cli.commands import COMMANDS
from srwm_smt.errors import DivergenceError, InputError, unknown_name


def main(argv: Sequence[str] | None = None) -> None:
    """Runs one command. A user's mistake ends in one message and exit status 2."""
    if argv is None:  # The process is ours to set up.
        argv = sys.argv[1:]
        keep_freed_memory()
        warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    name, *arguments = argv or ["--help"]
    try:
        if name in ("--help", "-h", "help"):
            print(_usage())
        elif name == "--version":
            print(__version__)
        elif name in COMMANDS:
            COMMANDS[name].execute(name, arguments)
        else:
            raise unknown_name("command", name, COMMANDS)
    except (InputError, DivergenceError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def _usage() -> str:
    commands = "\n".join(f"  {name:9}{command.summary}" for name, command in COMMANDS.items())
    return (
        f"Usage: srwm-smt COMMAND [flags]\n\n{commands}\n\n"
        "`srwm-smt COMMAND --help` lists a command's flags, and --version gives the version."
    )
