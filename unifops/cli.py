"""The `unifops` command. Each subcommand is a module in the `unifops.commands` entry point group."""

import argparse
from collections.abc import Sequence

import unifops
from unifops.registry import entry_points


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="unifops", description=unifops.__doc__)
    parser.add_argument("--version", action="version", version=f"unifops {unifops.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, load in sorted(entry_points("commands").items()):
        module = load()
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    return int(arguments.run(arguments))
