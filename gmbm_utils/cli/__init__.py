"""The `gmbm` command. Each subcommand imports only what it needs, so an audit starts fast."""

import argparse
import io
import sys
from collections.abc import Callable, Sequence

from gmbm_utils import __version__
from gmbm_utils.cli import study, tools
from gmbm_utils.cli.parsing import Parser, run_guarded
from gmbm_utils.engine.core.console import TYPED, show_progress


def _parser() -> Parser:
    parser = Parser(prog="gmbm", description="Multi-attribute bias mitigation, and its metrics.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, action: Callable[..., int | None], summary: str
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(action=action)
        return subparser

    tools.add_commands(command)
    study.add_commands(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the console may not be UTF-8
    options = vars(_parser().parse_args(arguments))
    show_progress(sys.stderr if options.get("as_json") else None)
    action = options.pop("action")
    typed = TYPED.set(sys.argv[1:] if arguments is None else arguments)
    try:
        return run_guarded("gmbm", lambda: action(**options))
    finally:
        TYPED.reset(typed)
