"""The `globalmode` command. Each subcommand is a module with `add_arguments` and `main`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from globalmode.launch.job import Interrupted, LaunchError

COMMANDS = {
    "run": "run a script on several ranks",
    "check": "run a script in one process and on several ranks, and compare the results",
    "rewrite": "convert source files to global mode",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="globalmode", description="Run PyTorch code written for one device data-parallel, unchanged."
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    subparsers = parser.add_subparsers(dest="subcommand", metavar="COMMAND")
    command = None
    for name, purpose in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=purpose, description=f"{purpose.capitalize()}.", allow_abbrev=False
        )
        if words[:1] == [name]:  # the other commands' imports would only slow this one down
            if name != "rewrite" and not hasattr(os, "killpg"):
                parser.error(
                    f"{name} needs Linux or macOS. On Windows, use `globalmode rewrite` and torchrun."
                )
            command = import_module(f"globalmode.cli.{name}")
            command.add_arguments(subparser)
    args = parser.parse_args(words)
    if args.version:
        from importlib.metadata import version

        print("globalmode", version("globalmode"))
        return 0
    if command is None:
        parser.error(f"name a command: {', '.join(COMMANDS)}")
    try:
        outcome = command.main(args)
    except LaunchError as error:
        print(f"globalmode: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _die_of(signal.SIGINT)
    except Interrupted as interruption:
        return _die_of(interruption.signal)
    return int(outcome() if callable(outcome) else outcome)  # A leader's script ends as Python ends it.


def _die_of(number: int) -> int:
    """End as `python` would, so that a shell loop around this command stops too."""
    sys.stdout.flush()
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
