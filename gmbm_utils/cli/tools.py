"""The commands for a user's own images, predictions and models."""

import argparse
import json
import sys
from collections.abc import Callable
from typing import Any

import gmbm_utils
from gmbm_utils.cli.parsing import (
    Command,
    add_overwrite,
    add_precision,
    pair,
    reader_may_leave,
    seed_count,
)
from gmbm_utils.cli.reading import (
    ATTRIBUTES,
    CLASSES,
    FILES,
    ROWS,
    add_image_column,
    add_reading,
    as_arguments,
)
from gmbm_utils.engine.core.console import PREFIX
from gmbm_utils.engine.core.notes import plural, quote, unused_option
from gmbm_utils.engine.core.settings import DINOV2, SIGLIP
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.errors import InputError


def add_commands(command: Command) -> None:
    _add_audit(command("audit", _audit, "find where any model's predictions fail"))
    _add_discover(command("discover", _discover, "propose the shortcuts in your own images"))
    _add_tag(command("tag", _tag, "label an attribute of your images from a few words"))
    _add_fit(command("fit", _fit, "train a debiased classifier on your own images"))
    _add_predict(command("predict", _predict, "classify images with a model from `gmbm fit`"))
    _add_export(command("export", _export, "write a model from `gmbm fit` as an ONNX file"))
    add = command("cache", _cache, "show the cache's place and size, or clear it").add_argument
    add("--clear", action="store_true", help="remove what can be computed again")
    add("--runs", action="store_true", help="with --clear, remove the stored runs too")


class _Model(argparse.Action):
    """Append a column of predictions or scores. Both kinds keep the order as typed."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        options._order = [*options._order, value]
        setattr(options, self.dest, [*(getattr(options, self.dest) or ()), value])


class _Methods(argparse.Action):
    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        from gmbm_utils.engine.methods import METHODS
        from gmbm_utils.tools.fit.plan import fit_methods

        print("\n".join(f"{name:18}{METHODS[name].title}" for name in fit_methods()))
        parser.exit()


def _class_and_phrase(text: str) -> tuple[str, str]:
    name, sign, phrase = text.partition("=")
    if not (name and sign):
        raise argparse.ArgumentTypeError(f"{quote(text)} is not like 'CLASS=PHRASE'")
    return name.strip(), phrase


def _add_labelled_images(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", help="CSV, TSV, .xlsx, JSON Lines or Parquet; or a folder with one for each class")
    add_image_column(parser)
    add("--label", default="label", metavar="COL", help="the classes")
    add("--out", required=True, metavar="DIR")
    add_overwrite(parser)
    add("--weights", default="", metavar="NAME|FILE", help="the backbone's, if not its usual ones")
    add("--size", type=int, metavar="PIXELS", help="default: the backbone's own")
    add("--seed", type=int, default=0, metavar="N")
    _add_marks(parser)
    add_precision(parser)


def _add_marks(parser: argparse.ArgumentParser) -> None:
    text = "values that you gave for some pictures: the columns image, attribute and value"
    parser.add_argument("--marks", metavar="FILE.csv", help=text)


def _add_words(parser: argparse.ArgumentParser, has_classes: bool = True) -> Callable[..., Any]:
    add = parser.add_argument_group('words, with the extra "words" installed').add_argument
    if has_classes:
        add(
            "--describe",
            action="append",
            default=[],
            type=_class_and_phrase,
            metavar="CLASS=PHRASE",
            help="what a class's images show, if its name does not say",
        )
    add("--text-model", metavar="NAME|DIR", help=f"default: {SIGLIP}")
    return add


def _add_rates(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    add = parser.add_argument_group("probabilities and thresholds").add_argument
    add("--positive", metavar="VALUE", help="the class that high scores mean")
    add("--sensitivity", type=float, metavar="P", help="find this share of the positives, as 0.9")
    add("--specificity", type=float, metavar="P", help="clear this share of the negatives")
    return add


def _add_audit(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.set_defaults(_order=[])
    add("table", help="a CSV, TSV, .xlsx, JSON Lines or Parquet file")
    add("--label", required=True, metavar="COL", help="the true classes")
    add("--bias", required=True, action="append", metavar="COL", help="repeat it for each")
    add("--prediction", action=_Model, metavar="COL", help="classes; repeat it to compare models")
    add("--score", action=_Model, metavar="COL", help="scores; repeat it to compare models")
    add("--separator", metavar="CHAR", help="it stands between several labels in one cell")
    add("--image", metavar="COL", help="show the worst group's errors in the page")
    add("--predictions", metavar="TABLE", help="a second table, with the predictions or scores")
    add("--on", metavar="COL[=COL]", help="the id that joins the two tables")
    add("--train", metavar="TABLE", help="training labels and attributes, for MABA and more")
    add("--max-order", type=int, metavar="N", help="combine at most N attributes")
    add("--json", dest="as_json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", help="also write a self-contained report")
    add("--tex", metavar="FILE", help="also write the table of groups as LaTeX")
    add_overwrite(parser)
    add = parser.add_argument_group(
        "a gate: exit 0 to pass, 1 to fail, 3 if undecided"
    ).add_argument
    add("--floor", type=float, metavar="P", help="no group's accuracy is under P, such as 0.8")
    add("--margin", type=float, metavar="P", help="none falls by more than P, from first to last")
    add = _add_rates(parser)
    add("--threshold", type=float, metavar="X", help="the least positive score; default: 0.5")
    add_reading(parser, *ROWS, *CLASSES, *ATTRIBUTES)


def _audit(as_json: bool, **options: Any) -> int:
    from gmbm_utils.tools.audit.gate import STATUS

    if options["image"] and not options["html"]:
        print(unused_option("image", "without --html"), file=sys.stderr)
    result = gmbm_utils.audit(**as_arguments(options))
    with reader_may_leave():  # which must not turn a failed gate into a pass
        print(json.dumps(result.to_dict(), indent=1) if as_json else result)
    return STATUS[result.gate["verdict"]] if result.gate else 0


def _add_discover(parser: argparse.ArgumentParser) -> None:
    _add_labelled_images(parser)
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
    add_reading(parser, *ROWS, *CLASSES, *FILES)


def _discover(**options: Any) -> None:
    print(f"\n{gmbm_utils.discover(**as_arguments(options))}")


def _add_tag(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", help="a table, or a folder of images")
    add_image_column(parser)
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
    _add_marks(parser)
    add_overwrite(parser)
    add_precision(parser)
    _add_words(parser, has_classes=False)
    add_reading(parser, *ROWS, *FILES)


def _tag(**options: Any) -> None:
    print(f"\n{gmbm_utils.tag(**options)}")


def _add_fit(parser: argparse.ArgumentParser) -> None:
    _add_labelled_images(parser)
    add = parser.add_argument
    add("--bias", action="append", metavar="COL", help="a known shortcut; repeat it for each")
    add("--method", help="default: auto, or unlabelled with no --bias")
    add("--list-methods", action=_Methods, nargs=0, default=argparse.SUPPRESS, help="name them all")
    add(
        "--backbone",
        help=f"{DINOV2} (the default of auto and unlabelled), resnet18 (the others'), resnet34, "
        "resnet50, timm/NAME, small, release or mlp",
    )
    add("--embeddings", metavar="FILE.npy", help="features that you have, one row for each")
    add("--hold-out", metavar="COL", help="also train without each of its values, and score that")
    add(
        "--seeds", type=seed_count, default=1, metavar="N", help="train N times, to show the spread"
    )
    add("--compare", action="store_true", help="if the method uses the sampler, show ERM with it")
    add("--check-only", action="store_true", help="check the table and images, then stop")
    add = _add_words(parser)
    add("--words", action="store_true", help="start from what the classes are called")
    add = _add_rates(parser)
    add("--prevalence", type=float, metavar="P", help="the positive class's share in real use")
    add = parser.add_argument_group("training").add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    add(
        "--option", **many, dest="options", type=pair, metavar="NAME=VALUE", help="the method's own"
    )
    add("--tuned-stages", type=int, metavar="N", help="of a ResNet, 0 to 5; default: 0, gmbm 5")
    add("--epochs", type=int, metavar="N", help="default: 6, or more for a small table")
    add("--learning-rate", type=float, metavar="X", help="the peak of the schedule")
    add("--augment", help="none (the default if pretrained), mirror or warp")
    add_reading(parser, *ROWS, *CLASSES, *ATTRIBUTES, *FILES)


def _fit(**given: Any) -> None:
    from gmbm_utils.engine.framework.registry import options_from_text
    from gmbm_utils.tools.data.request import as_list
    from gmbm_utils.tools.fit.plan import chosen_method
    from gmbm_utils.tools.output import ownership

    options = as_arguments(given)
    has_words = options["words"] or bool(options["describe"])
    attributes = options["bias"] or as_list(options["marks"])
    method = chosen_method(options["method"], attributes, has_words)
    options["options"] = options_from_text(method, options["options"] or {})
    fitted = gmbm_utils.fit(**options)
    if fitted.audit:
        print(f"{PREFIX}{ownership.describe(Workspace.locate())}\n\n{fitted}")


def _add_predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR", help="what `fit` wrote or, for the sides of shortcuts, `discover`")
    add("images", nargs="+", metavar="IMAGE_OR_FOLDER", help="or a table, or a .npy of embeddings")
    add_image_column(parser)
    add("--out", required=True, metavar="FILE.csv")
    add_overwrite(parser)
    add_precision(parser)
    add_reading(parser, "encoding", *FILES)


def _predict(**options: Any) -> None:
    print(f"Wrote {plural(len(gmbm_utils.predict(**options)), 'prediction')} to {options['out']}.")


def _add_export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR")
    parser.add_argument("--onnx", required=True, metavar="FILE")
    add_overwrite(parser)


def _export(**options: Any) -> None:
    print(f"Wrote {gmbm_utils.export_onnx(**options)}, and checked it in ONNX Runtime.")


def _cache(clear: bool, runs: bool) -> None:
    from gmbm_utils.tools.output import ownership

    if runs and not clear:
        raise InputError("--runs goes with --clear.")
    workspace = Workspace.locate()
    print(ownership.clear(workspace, runs) if clear else ownership.describe(workspace))
