"""The options that say how a table and its images are read."""

import argparse
from typing import Any

from gmbm_utils.cli.parsing import pair
from gmbm_utils.errors import InputError, option


def _bin(text: str) -> tuple[str, int | list[float]]:
    column, _, rule = text.rpartition("=") if "=" in text else (text, "", "4")
    try:
        return column, int(rule) if rule.isdigit() else [float(e) for e in rule.split(",") if e]
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not like age=4 or age=30,50") from None


_MANY: dict[str, Any] = {"action": "append", "default": []}
_OPTIONS: dict[str, dict[str, Any]] = {
    "split": {"metavar": "COL|none", "help": "train, val and test; looked for if left out"},
    "test": _MANY
    | {"metavar": "VALUE", "help": "the split's value on test rows, if it is unusual"},
    "subject": {"metavar": "COL|none", "help": "such as a patient's id; looked for if left out"},
    "images": _MANY
    | {"action": "extend", "nargs": "+", "metavar": "DIR", "help": "look for the image files here"},
    "encoding": {"metavar": "NAME", "help": "the table's code page, if it is not UTF-8: cp1251"},
    "drop-blank": {"action": "store_true", "help": "drop and count rows with a blank cell"},
    "skip-unreadable": {"action": "store_true", "help": "skip and count bad image files"},
    "missing": _MANY | {"metavar": "[COL=]VALUE", "help": "leave this value out, such as -1"},
    "fill": _MANY | {"type": pair, "metavar": "COL=VALUE", "help": "a blank means this value"},
    "as-written": _MANY | {"metavar": "COL", "help": "keep a and A, or 1 and 1.0, apart"},
    "keep-blank": {"action": "store_true", "help": "a blank attribute is unknown for that row"},
    "categorical": _MANY | {"metavar": "COL", "help": "its numbers are names"},
    "bin": _MANY
    | {
        "dest": "bins",
        "type": _bin,
        "metavar": "COL=N|EDGES",
        "help": "group a numeric attribute: age=4 for four equal groups, age=30,50 for edges",
    },
}
ROWS = ("split", "test", "subject", "images", "encoding", "drop-blank")
CLASSES = ("missing", "fill", "as-written")
ATTRIBUTES = ("keep-blank", "categorical", "bin")
FILES = ("skip-unreadable",)


def add_reading(parser: argparse.ArgumentParser, *names: str) -> None:
    group = parser.add_argument_group("reading the input")
    for name in names:
        group.add_argument(f"--{name}", **_OPTIONS[name])


def add_image_column(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image", default="image", metavar="COL", help="paths, relative to the table's folder"
    )


def as_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Turn each list of NAME=VALUE into the dictionary that the Python functions take."""
    for name in options.keys() & {"bins", "fill", "options", "describe"}:
        pairs, options[name] = options[name], dict(options[name]) or None
        if len(dict(pairs)) < len(pairs):
            raise InputError(f"{option(name)} is given twice for one name. Keep one.")
    return options
