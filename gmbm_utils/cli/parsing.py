"""What every command line shares: the parser, the types of values, and the exit statuses."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from gmbm_utils.engine.core.notes import as_flag, quote
from gmbm_utils.engine.core.settings import PRECISIONS
from gmbm_utils.errors import InputError, TrainingError, spelt

# Adds a subcommand, by its name, its action and its summary. An action may return an exit status.
Command = Callable[[str, Callable[..., int | None], str], argparse.ArgumentParser]


class _Once(argparse.Action):
    """Store a value. Of two, the last must not win in silence."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        if flag and parser.given.setdefault(self.dest, value) != value:
            hint = ". Join one-hot columns into one of class names" if flag == "--label" else ""
            parser.error(f"{flag} is given twice, but takes one value{hint}")
        setattr(options, self.dest, value)


class Parser(argparse.ArgumentParser):
    """An argument parser with short errors.

    A mistyped option gets one line, and is never completed by guessing.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.given: dict[str, Any] = {}
        self.register("action", None, _Once)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.given = {}
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized") and message.endswith((".csv", ".tsv", ".xlsx")):
            message += ". `audit` joins a second table with --predictions TABLE --on COL"
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


@contextmanager
def reader_may_leave() -> Iterator[None]:
    """End quietly if the output's reader closes the pipe, as `head` does."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run_guarded(program: str, action: Callable[[], int | None]) -> int:
    """Run `action`. Bad input gives status 2 and other failures 1, each with a message."""
    status = None
    try:
        with spelt(as_flag), reader_may_leave():
            status = action()
    except (InputError, TrainingError, OSError) as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(f"{program}: stopped. Run the same command to resume.", file=sys.stderr)
        return 130
    return status or 0


def seed_count(text: str) -> int:
    if not text.isdigit() or not 1 <= int(text) <= 100:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to 100")
    return int(text)


def pair(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"{quote(text)} is not like NAME=VALUE")
    return name, value


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="of embeddings; with auto, what is scored or predicted is float32, and the rest fast",
    )


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace our earlier output")
