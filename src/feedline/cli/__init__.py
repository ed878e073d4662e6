"""The `feedline` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from feedline.cli import check, convert, origins, peek, profile, state
from feedline.cli.output import one_line
from feedline.cli.reading import with_flags
from feedline.core.terminal import printable

_COMMANDS = {"peek": peek, "check": check, "convert": convert, "profile": profile, "state": state, "origins": origins}
_FAILED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_FAILED, f"{self.prog}: {printable(message)}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    from importlib.metadata import version

    parser = _Parser(prog="feedline", description="Look at data files, pipelines and checkpoints.")
    parser.add_argument("--version", action="version", version=f"feedline {version('feedline')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY, epilog=module.EXAMPLE)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--traceback", action="store_true", help="show where an error was raised")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0, 1 if `check` found damage, or 2 after an error."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, which would fail aloud.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception as error:
        if arguments.traceback:
            raise
        message = with_flags(one_line(error)) if "paths" in arguments else one_line(error)
        print(f"feedline {arguments.command}: {message}", file=sys.stderr)
        return _FAILED
    return status
