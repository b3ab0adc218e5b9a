"""The `gmbm` command. Each subcommand imports only what it needs, so an audit starts fast."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from gmbm_utils import __version__
from gmbm_utils.core.console import show_progress
from gmbm_utils.core.errors import InputError, TrainingError
from gmbm_utils.core.settings import check_choice
from gmbm_utils.paper.profiles import PROFILES


class Parser(argparse.ArgumentParser):
    """A mistyped option gets one line, and is never completed by guessing."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def add_study_options(parser: argparse.ArgumentParser) -> None:
    """The options that `gmbm reproduce` and `run_all.sh` share."""
    add = parser.add_argument
    add("--profile", choices=PROFILES, default="quick", metavar="quick|full|paper")
    add("--seeds", type=_seeds, metavar="N", help="seeds of the headline methods")
    add("--data", metavar="DIR", help="a folder that may hold mnist/, celeba/ and coco/")
    add("--weights", metavar="FILE", help="ResNet-18 weights, where the model hub is out of reach")
    add("--search", action="store_true", help="search the baselines' loss weights again")
    add("--yes", action="store_true", help="run the paper profile on a CPU without asking")


def guarded(program: str, action: Callable[[], None]) -> int:
    """Run `action`. Bad input gives status 2 and other failures 1, each with a message."""
    try:
        action()
    except (InputError, TrainingError, OSError) as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(f"{program}: stopped. Run the same command to resume.", file=sys.stderr)
        return 130
    return 0


def _seeds(text: str) -> int:
    if not text.isdigit() or not 1 <= int(text) <= 100:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to 100")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdigit() and count.isdigit() and max(int(index), 1) <= int(count)):
        raise argparse.ArgumentTypeError(f"'{text}' is not I/N with I at most N, such as 2/8")
    return int(index), int(count)


def _bin(text: str) -> tuple[str, int | list[float]]:
    column, _, rule = text.rpartition("=") if "=" in text else (text, "", "4")
    try:
        return column, int(rule) if rule.isdigit() else [float(e) for e in rule.split(",") if e]
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not like age=4 or age=30,50") from None


def _add_table_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", help="a CSV, TSV or .xlsx file")
    add("--label", required=True, metavar="COL")
    add(
        "--bias", required=True, action="append", metavar="COL", help="repeat it for each attribute"
    )
    add(
        "--bin",
        dest="bins",
        action="append",
        type=_bin,
        default=[],
        metavar="COL=N|EDGES",
        help="group a numeric attribute: age=4 for four equal groups, age=30,50 for edges",
    )
    add("--categorical", action="append", default=[], metavar="COL", help="its numbers are names")
    add("--drop-blank", action="store_true", help="drop and count rows with a blank cell")
    add("--overwrite", action="store_true", help="replace existing output")


def _parser() -> Parser:
    parser = Parser(prog="gmbm", description="Multi-attribute bias mitigation, and its metrics.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(action=action)
        return subparser

    reproduce = command("reproduce", _reproduce, "the paper's runs and tables, without Jupyter")
    add_study_options(reproduce)
    add = reproduce.add_argument
    add(
        "--only",
        nargs="+",
        metavar="PART",
        help="abil, gsft, baselines, ablations, plus, celeba, coco, latent",
    )
    add("--shard", type=_shard, metavar="I/N", help="train one of N shares; count from 0 or from 1")
    add("--missing", action="store_true", help="train only what has no stored result")
    add("--no-train", action="store_true", help="draw the tables and figures from what exists")

    fit = command("fit", _fit, "train a debiased classifier on your own images")
    _add_table_options(fit)
    add = fit.add_argument
    add("--image", required=True, metavar="COL", help="paths, relative to the table's folder")
    add("--out", required=True, metavar="DIR")
    add(
        "--method",
        default="gmbm",
        help="gmbm (default), gmbm-plus, logit-adjustment, erm, badd, abil, "
        "group-dro, bc-bb, end, flac or fairkl",
    )
    add(
        "--backbone",
        default="resnet18",
        help="resnet18 (default), resnet34, resnet50, small or release",
    )
    add(
        "--weights",
        default="",
        metavar="NAME|FILE",
        help="a ResNet's weights: a hub name or a file",
    )
    add(
        "--tuned-stages",
        type=int,
        default=0,
        metavar="N",
        help="ResNet stages to tune: 0 (default) to 5",
    )
    add("--size", type=int, metavar="PIXELS", help="default: 128 for a ResNet, else 32")
    add("--epochs", type=int, metavar="N", help="default: 6, or more for a small table")
    add("--augment", help="mirror (a ResNet's default), warp (the others') or none")
    add("--encoders", help="GMBM's: frozen (the default on a frozen trunk) or joint (the paper's)")
    add(
        "--penalty-weight", type=float, metavar="X", help="GMBM's: 100 on a frozen trunk, else 0.01"
    )
    add("--seed", type=int, default=0, metavar="N")
    add("--split", metavar="COL", help="holds train, val and test, or 0, 1 and 2")
    add("--subject", metavar="COL", help="keep each subject on one side of the split")
    add("--compare", action="store_true", help="train ERM too, and show the difference")
    add("--check-only", action="store_true", help="check the table and images, then stop")

    add = command("predict", _predict, "classify images with a model from `gmbm fit`").add_argument
    add("model", metavar="DIR")
    add("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    add("--out", required=True, metavar="FILE")
    add("--overwrite", action="store_true", help="replace existing output")

    audit = command("audit", _audit, "measure the bias of any model's predictions")
    _add_table_options(audit)
    add = audit.add_argument
    add(
        "--prediction",
        required=True,
        action="append",
        metavar="COL",
        help="repeat it to compare models",
    )
    add(
        "--train",
        metavar="TABLE",
        help="training labels and attributes, for MABA and conflicting cells",
    )
    add("--max-order", type=int, metavar="N", help="combine at most N attributes")
    add("--json", dest="as_json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", help="also write a self-contained report")

    add = command("bench", _bench, "measure training speed against the alternatives").add_argument
    add("--json", dest="as_json", action="store_true", help="print one JSON object")
    return parser


def _reproduce(
    profile: str,
    seeds: int | None,
    data: str | None,
    weights: str | None,
    search: bool,
    yes: bool,
    only: list[str] | None,
    shard: tuple[int, int] | None,
    missing: bool,
    no_train: bool,
) -> None:
    from gmbm_utils.models import devices
    from gmbm_utils.paper.plan import PARTS
    from gmbm_utils.paper.study import Study
    from gmbm_utils.report.render import closing_words, render

    for part in only or ():
        check_choice("--only", part, PARTS)
    if search and (shard or no_train):
        raise InputError("--search trains on one machine. Run it without --shard and --no-train.")
    parts, study = only or PARTS, Study(profile, seeds, data, weights)
    with devices.torchrun_group():
        if no_train:
            study.record(*parts)
        else:
            if not yes:
                study.confirm(parts)
            if search:
                study.search()
            study.train(*parts, shard=shard or (0, 1), missing=missing)
        if devices.rank() > 0:
            return
    if shard:
        print(
            "This shard is done. When all are, run the command without --shard to draw the results."
        )
    else:
        render(study)
        print(closing_words(study))


def _fit(bins: list[tuple[str, Any]], **options: Any) -> None:
    from gmbm_utils.own_data.fitting import fit

    fitted = fit(bins=dict(bins), **options)
    if fitted.audit:
        print(
            f"\n{fitted.audit.summary()}\n\nThe model, predictions.csv and report.html are in "
            f"{fitted.folder}."
        )


def _predict(**options: Any) -> None:
    from gmbm_utils.own_data.predicting import predict

    print(f"Wrote {len(predict(**options)):,} predictions to {options['out']}.")


def _audit(
    bins: list[tuple[str, Any]], as_json: bool, html: str | None, overwrite: bool, **options: Any
) -> None:
    from gmbm_utils.core.files import refuse_existing, write_text
    from gmbm_utils.own_data.auditing import audit

    if html:
        refuse_existing(Path(html), overwrite)
    result = audit(bins=dict(bins), **options)
    if html:
        write_text(Path(html), result.to_html())
    print(json.dumps(result.to_dict(), indent=1) if as_json else result)


def _bench(as_json: bool) -> None:
    from gmbm_utils.paper.bench import bench

    results = bench()
    lines = (
        f"{name:42}{f'{x:,.2f}' if isinstance(x, float) else x}" for name, x in results.items()
    )
    print(json.dumps(results, indent=1) if as_json else "\n".join(lines))


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    show_progress(sys.stderr if options.get("as_json") else None)
    action = options.pop("action")
    return guarded("gmbm", lambda: action(**options))
