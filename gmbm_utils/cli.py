"""The `gmbm` command. Each subcommand imports only what it needs, so an audit starts fast."""

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from gmbm_utils import __version__
from gmbm_utils.core.console import PREFIX, show_progress
from gmbm_utils.core.errors import InputError, TrainingError
from gmbm_utils.core.settings import DINOV2, SIGLIP, check_choice
from gmbm_utils.core.words import as_flag, option, quoted, spelt
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.paper.profiles import PROFILES

_SHARD_DONE = (
    "This shard is done. When all are, run the command without --shard to draw the results."
)
_SHARDS_TWICE = "A search needs the shards twice: for its trials, and then for their winners."


class _Once(argparse.Action):
    """Store a value. Of two, the last must not win in silence."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        if flag and parser.given.setdefault(self.dest, value) != value:
            hint = ". Join one-hot columns into one of class names" if flag == "--label" else ""
            parser.error(f"{flag} is given twice, but takes one value{hint}")
        setattr(options, self.dest, value)


class _Model(argparse.Action):
    """Append a column of predictions or scores. The first of either kind is the baseline."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        options.baseline = options.baseline or value
        setattr(options, self.dest, [*(getattr(options, self.dest) or ()), value])


class _Methods(argparse.Action):
    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        from gmbm_utils.methods import METHODS
        from gmbm_utils.own_data.commands.fitting import fit_methods

        print("\n".join(f"{name:18}{METHODS[name].title}" for name in fit_methods()))
        parser.exit()


class Parser(argparse.ArgumentParser):
    """A mistyped option gets one line, and is never completed by guessing."""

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


def add_study_options(parser: argparse.ArgumentParser) -> None:
    """The options that `gmbm reproduce` and `run_all.sh` share."""
    _add_profile(parser)
    add = parser.add_argument
    add("--search", action="store_true", help="search the baselines' loss weights again")
    add("--yes", action="store_true", help="run the paper profile on a CPU without asking")


def _add_profile(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--profile", choices=PROFILES, default="quick", metavar="quick|full|paper")
    add("--seeds", type=_seeds, metavar="N", help="seeds of each method")
    add("--data", metavar="DIR", help="may hold a folder for each dataset, such as celeba/")
    add("--weights", metavar="FILE", help="ResNet-18 weights, where the model hub is out of reach")
    _add_precision(parser)


def guarded(program: str, action: Callable[[], None]) -> int:
    """Run `action`. Bad input gives status 2 and other failures 1, each with a message."""
    try:
        with spelt(as_flag):
            action()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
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


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not like NAME=VALUE")
    return name, value


def _described(text: str) -> tuple[str, str]:
    name, sign, phrase = text.partition("=")
    if not (name and sign):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not like 'CLASS=PHRASE'")
    return name.strip(), phrase


def _add_table_options(parser: argparse.ArgumentParser, has_attributes: bool = True) -> None:
    add = parser.add_argument_group("reading the table").add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--images", **many, metavar="DIR", nargs="+", help="look for the image files here")
    add("--encoding", metavar="NAME", help="the table's code page, if it is not UTF-8: cp1251")
    add("--drop-blank", action="store_true", help="drop and count rows with a blank cell")
    add("--missing", **many, metavar="[COL=]VALUE", help="leave this value out, such as -1")
    add("--fill", **many, type=_pair, metavar="COL=VALUE", help="a blank means this value")
    add("--as-written", **many, metavar="COL", help="keep a and A, or 1 and 1.0, apart")
    if has_attributes:
        add("--keep-blank", action="store_true", help="a blank attribute is unknown for that row")
        add("--categorical", **many, metavar="COL", help="its numbers are names")
        add(
            "--bin",
            **many,
            dest="bins",
            type=_bin,
            metavar="COL=N|EDGES",
            help="group a numeric attribute: age=4 for four equal groups, age=30,50 for edges",
        )
    parser.add_argument("--overwrite", action="store_true", help="replace our earlier output")


def _add_image_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", help="CSV, TSV, .xlsx, JSON Lines or Parquet; or a folder with one for each class")
    add("--image", default="image", metavar="COL", help="paths, relative to the table's folder")
    add("--label", default="label", metavar="COL", help="the classes")
    add("--out", required=True, metavar="DIR")
    add("--weights", default="", metavar="NAME|FILE", help="the backbone's, if not its usual ones")
    add("--size", type=int, metavar="PIXELS", help="default: the backbone's own")
    add("--split", metavar="COL", help="holds train, val and test, or 0, 1 and 2")
    add("--subject", metavar="COL", help="keep each subject on one side of every split")
    add("--seed", type=int, default=0, metavar="N")
    _add_embedding_options(parser)


def _add_embedding_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--skip-unreadable", action="store_true", help="skip and count bad image files")
    _add_precision(parser)


def _add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=("auto", "float32"),
        help="of embeddings: float32 is slower, and exact",
    )


def _add_words(parser: argparse.ArgumentParser, has_classes: bool = True) -> Callable[..., Any]:
    add = parser.add_argument_group('words, with the extra "words" installed').add_argument
    if has_classes:
        add(
            "--describe",
            action="append",
            default=[],
            type=_described,
            metavar="CLASS=PHRASE",
            help="what a class's images show; repeat it for each",
        )
    add("--text-model", metavar="NAME|DIR", help=f"default: {SIGLIP}")
    return add


def _add_rates(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    add = parser.add_argument_group("probabilities and thresholds").add_argument
    add("--positive", metavar="VALUE", help="the class that high scores mean")
    add("--sensitivity", type=float, metavar="P", help="find this share of the positives, as 0.9")
    add("--specificity", type=float, metavar="P", help="clear this share of the negatives")
    return add


def _add_reproduce(parser: argparse.ArgumentParser) -> None:
    add_study_options(parser)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        action="extend",
        metavar="PART",
        help="abil, gsft, baselines, ablations, plus, celeba, coco, latent, photographs, "
        "unlabelled, words, benchmarks or gating",
    )
    add("--missing", action="store_true", help="train only what has no stored result")
    _add_shards(parser)


def _add_shards(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shard", type=_shard, metavar="I/N", help="train one of N shares; count from 0 or from 1")
    add("--no-train", action="store_true", help="draw the results from what exists")


def _add_compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--methods", **several, required=True, metavar="NAME", help="each is set against the first")
    add("--datasets", **several, required=True, metavar="NAME[:Q]", help="as biased-mnist:0.999")
    add("--include", **several, default=[], metavar="FILE.py", help="run it, to register your own")
    add("--trials", type=int, default=0, metavar="N", help="search each method's settings first")
    add(
        "--rule",
        help="which trial wins: mean-skewed (default), worst-skewed, mean-balanced, "
        "worst-balanced or no-labels",
    )
    add("--out", metavar="STEM", help="write STEM.md, STEM.tex and STEM.csv")
    add("--overwrite", action="store_true", help="replace existing output")
    _add_profile(parser)
    _add_shards(parser)


def _add_fit(parser: argparse.ArgumentParser) -> None:
    _add_image_options(parser)
    add = parser.add_argument
    add("--bias", action="append", metavar="COL", help="repeat it for each attribute")
    add("--method", help="we suggest auto. The default is gmbm, or unlabelled with no --bias")
    add("--list-methods", action=_Methods, nargs=0, default=argparse.SUPPRESS, help="name them all")
    add(
        "--backbone",
        help=f"{DINOV2} (the default of auto and unlabelled), resnet18 (the others'), resnet34, "
        "resnet50, timm/NAME, small, release or mlp",
    )
    add("--embeddings", metavar="FILE.npy", help="features that you have, one row for each")
    add("--hold-out", metavar="COL", help="also train without each of its values, and score that")
    add("--seeds", type=_seeds, default=1, metavar="N", help="train N times, to show the spread")
    add("--compare", action="store_true", help="train ERM too, and show the difference")
    add("--check-only", action="store_true", help="check the table and images, then stop")
    _add_words(parser)
    add = _add_rates(parser)
    add(
        "--prevalence", type=float, metavar="P", help="the positive class's share, where it is used"
    )
    add = parser.add_argument_group("training").add_argument
    add(
        "--option",
        dest="options",
        action="append",
        default=[],
        type=_pair,
        metavar="NAME=VALUE",
        help="the method's own",
    )
    add("--tuned-stages", type=int, default=0, metavar="N", help="of a ResNet: 0 (default) to 5")
    add("--epochs", type=int, metavar="N", help="default: 6, or more for a small table")
    add("--learning-rate", type=float, metavar="X", help="the peak of the schedule")
    add("--augment", help="mirror (a ResNet's default), warp (from scratch) or none")
    add("--encoders", help="GMBM's: frozen (the default on a frozen trunk) or joint (the paper's)")
    add("--penalty-weight", type=float, metavar="X", help="GMBM's: 100 if frozen, else 0.01")
    _add_table_options(parser)


def _add_discover(parser: argparse.ArgumentParser) -> None:
    _add_image_options(parser)
    parser.add_argument(
        "--backbone", default=DINOV2, help=f"{DINOV2} (default), timm/NAME, or small for raw pixels"
    )
    parser.add_argument(
        "--sample", type=int, metavar="N", help="look at N images only, to save time"
    )
    add = parser.add_argument_group("your own model").add_argument
    add("--prediction", metavar="COL", help="its classes: rank the splits by what it loses")
    add("--score", metavar="COL", help="or its scores, for two classes")
    add("--positive", metavar="VALUE", help="the class that high scores mean")
    add("--threshold", type=float, metavar="X", help="the least positive score; default: 0.5")
    add("--embeddings", metavar="FILE.npy", help="look in its features too, one row for each")
    add = _add_words(parser)
    add("--words", action="store_true", help="name the splits, and propose more from phrases")
    add("--vocabulary", metavar="FILE", help="your own phrases, one a line")
    _add_table_options(parser, has_attributes=False)


def _add_tag(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", help="a table, or a folder of images")
    add("--image", default="image", metavar="COL", help="paths, relative to the table's folder")
    add(
        "--attribute",
        required=True,
        action="append",
        metavar="NAME=PHRASE,PHRASE",
        help="a column, and a phrase for each value: 'scene=indoors,outdoors'",
    )
    add("--out", required=True, metavar="FILE.csv", help="a page is written beside it")
    add(
        "--sample",
        type=int,
        default=argparse.SUPPRESS,
        metavar="N",
        help="tag N images (1,000), and spread the tags to the rest",
    )
    add("--backbone", default=DINOV2, help="the one that spreads them")
    add(
        "--images",
        action="append",
        default=[],
        metavar="DIR",
        nargs="+",
        help="look for the image files here",
    )
    add("--encoding", metavar="NAME", help="the table's code page, if it is not UTF-8: cp1251")
    add("--overwrite", action="store_true", help="replace existing output")
    _add_embedding_options(parser)
    _add_words(parser, has_classes=False)


def _add_export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR")
    add("--onnx", required=True, metavar="FILE")
    add("--overwrite", action="store_true", help="replace existing output")


def _add_predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="what `fit` wrote or, for the sides of shortcuts, `discover`")
    add("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    add("--out", required=True, metavar="FILE")
    _add_embedding_options(parser)
    add("--overwrite", action="store_true", help="replace existing output")


def _add_audit(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.set_defaults(baseline=None)
    add("table", help="a CSV, TSV, .xlsx, JSON Lines or Parquet file")
    add("--label", required=True, metavar="COL", help="the true classes")
    add("--bias", required=True, action="append", metavar="COL", help="repeat it for each")
    add("--prediction", action=_Model, metavar="COL", help="classes; repeat it to compare models")
    add("--score", action=_Model, metavar="COL", help="scores; repeat it to compare models")
    add("--separator", metavar="CHAR", help="it stands between several labels in one cell")
    add("--subject", metavar="COL", help="rows of one subject are not independent")
    add("--image", metavar="COL", help="show the worst group's errors in the page")
    add("--predictions", metavar="TABLE", help="a second table, with the predictions or scores")
    add("--on", metavar="COL[=COL]", help="the id that joins the two tables")
    add("--train", metavar="TABLE", help="training labels and attributes, for MABA and more")
    add("--max-order", type=int, metavar="N", help="combine at most N attributes")
    add("--json", dest="as_json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", help="also write a self-contained report")
    add = _add_rates(parser)
    add("--threshold", type=float, metavar="X", help="the least positive score; default: 0.5")
    _add_table_options(parser)


def _parser() -> Parser:
    parser = Parser(prog="gmbm", description="Multi-attribute bias mitigation, and its metrics.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(action=action)
        return subparser

    _add_audit(command("audit", _audit, "find where any model's predictions fail"))
    _add_discover(command("discover", _discover, "propose the shortcuts in your own images"))
    _add_tag(command("tag", _tag, "label an attribute of your images from a few words"))
    _add_fit(command("fit", _fit, "train a debiased classifier on your own images"))
    _add_predict(command("predict", _predict, "classify images with a model from `gmbm fit`"))
    _add_export(command("export", _export, "write a model from `gmbm fit` as an ONNX file"))
    _add_reproduce(command("reproduce", _reproduce, "the paper's runs and tables, without Jupyter"))
    _add_compare(
        command("compare", _compare, "tabulate methods on benchmarks, after a fair search")
    )
    add = command("site", _site, "build the offline site from the committed results").add_argument
    add("--out", metavar="DIR", help="default: figures/site")
    bench = command("bench", _bench, "measure our speed against the alternatives")
    bench.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
    _add_precision(bench)
    add = command("cache", _cache, "show the cache's place and size, or clear it").add_argument
    add("--clear", action="store_true", help="remove what can be computed again")
    add("--runs", action="store_true", help="with --clear, remove the stored runs too")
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
    precision: str | None,
) -> None:
    from gmbm_utils.models import devices
    from gmbm_utils.models.precision import using
    from gmbm_utils.paper.plan import PARTS
    from gmbm_utils.paper.study import Study
    from gmbm_utils.report.render import closing_words, render

    for part in only or ():
        check_choice("--only", part, PARTS)
    if search and (shard or no_train):
        raise InputError("--search trains on one machine. Run it without --shard and --no-train.")
    parts, study = only or PARTS, Study(profile, seeds, data, weights)
    with devices.torchrun_group(), using(precision):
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
        print(_SHARD_DONE)
    else:
        render(study)
        print(closing_words(study))


def _compare(
    include: list[str],
    out: str | None,
    overwrite: bool,
    precision: str | None,
    shard: tuple[int, int] | None,
    no_train: bool,
    **options: Any,
) -> None:
    import runpy

    from gmbm_utils.core.files import refuse_existing
    from gmbm_utils.models import devices
    from gmbm_utils.models.precision import using
    from gmbm_utils.paper.study import Study
    from gmbm_utils.report.compare import compare

    stem = Path(out) if out and not shard else None
    for suffix in (".md", ".tex", ".csv") if stem else ():
        refuse_existing(Path(f"{stem}{suffix}"), overwrite)
    for file in include:
        if not Path(file).is_file():
            raise InputError(f"{file} is not a file. Give --include the path of a Python file.")
        runpy.run_path(file)
    study = Study(*(options.pop(name) for name in ("profile", "seeds", "data", "weights")))
    with devices.torchrun_group(), using(precision):
        table = compare(study, **options, train=not no_train, shard=shard or (0, 1))
        if devices.rank() > 0:
            return
    if stem:
        table.save(Path(f"{stem}.md"))
    if not shard:
        print(table)
    elif options["trials"]:
        print(_SHARD_DONE, _SHARDS_TWICE)
    else:
        print(_SHARD_DONE)


def _as_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """The table's options as the Python functions take them."""
    options["images"] = [folder for given in options["images"] for folder in given]
    for name in ("bins", "fill", "options", "describe"):
        if name in options:
            pairs, options[name] = options[name], dict(options[name])
            if len(options[name]) < len(pairs):
                raise InputError(f"{option(name)} is given twice for one name. Keep one.")
    return options | ({"describe": None} if options.get("describe") == {} else {})


def _fit(**given: Any) -> None:
    from gmbm_utils.framework.registry import options_from_text
    from gmbm_utils.own_data.commands import cache_folder
    from gmbm_utils.own_data.commands.fitting import chosen_method, fit

    arguments = _as_arguments(given)
    method = chosen_method(
        arguments["method"], arguments["bias"] or (), bool(arguments["describe"])
    )
    arguments["options"] = options_from_text(method, arguments["options"])
    fitted = fit(**arguments)
    if fitted.audit:
        print(f"{PREFIX}{cache_folder.describe(Workspace.locate())}\n\n{fitted}")


def _discover(**options: Any) -> None:
    from gmbm_utils.own_data.commands.discovering import discover

    print(f"\n{discover(**_as_arguments(options))}")


def _tag(**options: Any) -> None:
    from gmbm_utils.own_data.commands.tagging import tag

    print(f"\n{tag(**_as_arguments(options))}")


def _export(**options: Any) -> None:
    from gmbm_utils.own_data.export.plain_model import export_onnx

    print(f"Wrote {export_onnx(**options)}, and checked it in ONNX Runtime.")


def _predict(**options: Any) -> None:
    from gmbm_utils.own_data.commands.predicting import predict

    print(f"Wrote {len(predict(**options)):,} predictions to {options['out']}.")


def _audit(as_json: bool, html: str | None, overwrite: bool, **options: Any) -> None:
    from gmbm_utils.core.files import refuse_existing, write_text
    from gmbm_utils.own_data.commands.auditing import audit
    from gmbm_utils.own_data.export.output_folder import refuse_input
    from gmbm_utils.own_data.inputs import said

    if html:
        refuse_existing(Path(html), overwrite)
        refuse_input(Path(html), [options[name] for name in ("table", "train", "predictions")])
    elif options["image"]:
        print(said.unused_option("image", "without --html"), file=sys.stderr)
    result = audit(**_as_arguments(options))
    if html:
        write_text(Path(html), result.to_html())
    print(json.dumps(result.to_dict(), indent=1) if as_json else result)


def _cache(clear: bool, runs: bool) -> None:
    from gmbm_utils.own_data.commands import cache_folder

    if runs and not clear:
        raise InputError("--runs goes with --clear.")
    workspace = Workspace.locate()
    print(cache_folder.clear(workspace, runs) if clear else cache_folder.describe(workspace))


def _site(out: str | None) -> None:
    from gmbm_utils.report.site import build_committed

    print(f"Open {build_committed(out)}")


def _bench(as_json: bool, precision: str | None) -> None:
    from gmbm_utils.models.precision import using
    from gmbm_utils.paper.bench import bench

    with using(precision):
        results = bench()
    lines = (
        f"{name:56}{f'{x:,.2f}' if isinstance(x, float) else x}" for name, x in results.items()
    )
    print(json.dumps(results, indent=1) if as_json else "\n".join(lines))


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the console may not be UTF-8
    options = vars(_parser().parse_args(arguments))
    show_progress(sys.stderr if options.get("as_json") else None)
    action = options.pop("action")
    return guarded("gmbm", lambda: action(**options))
