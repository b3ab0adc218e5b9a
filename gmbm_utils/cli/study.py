"""The commands that reproduce the paper, and compare methods."""

import argparse
import json
from pathlib import Path
from typing import Any

import gmbm_utils
from gmbm_utils.cli.parsing import Command, add_overwrite, add_precision, seed_count
from gmbm_utils.cli.reading import (
    ATTRIBUTES,
    CLASSES,
    FILES,
    ROWS,
    add_image_column,
    add_reading,
    as_arguments,
)
from gmbm_utils.engine.core.settings import DINOV2
from gmbm_utils.errors import InputError, check_choice
from gmbm_utils.study.profiles import PROFILES

_SHARD_DONE = (
    "This shard is done. When all are, run the command without --shard to draw the results."
)
_SHARDS_TWICE = "A search needs the shards twice: for its trials, and then for their winners."
_OF_THE_STUDY = ("profile", "seeds", "data", "weights", "precision")


def add_commands(command: Command) -> None:
    _add_reproduce(command("reproduce", _reproduce, "the paper's runs and tables, without Jupyter"))
    _add_compare(command("compare", _compare, "tabulate methods, after a fair search"))
    site = command("site", _site, "build the offline site from the committed results")
    site.add_argument("--out", metavar="DIR", help="default: figures/site")
    bench = command("bench", _bench, "measure our speed against the alternatives")
    bench.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")
    add_precision(bench)


def add_study_options(parser: argparse.ArgumentParser) -> None:
    """The options that `gmbm reproduce` and `run_all.sh` share."""
    _add_profile(parser)
    parser.add_argument(
        "--yes", action="store_true", help="run the paper profile on a CPU without asking"
    )


def _add_profile(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--profile", choices=PROFILES, default="quick", metavar="quick|full|paper")
    add("--seeds", type=seed_count, metavar="N", help="seeds of each method")
    add("--data", metavar="DIR", help="may hold a folder for each dataset, such as celeba/")
    add("--weights", metavar="FILE", help="ResNet-18 weights, where the model hub is out of reach")
    add_precision(parser)


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdigit() and count.isdigit() and max(int(index), 1) <= int(count)):
        raise argparse.ArgumentTypeError(f"'{text}' is not I/N with I at most N, such as 2/8")
    return int(index), int(count)


def _add_shards(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shard", type=_shard, metavar="I/N", help="train one of N shares; count from 0 or from 1")
    add("--no-train", action="store_true", help="draw the results from what exists")


def _add_reproduce(parser: argparse.ArgumentParser) -> None:
    add_study_options(parser)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        action="extend",
        metavar="PART",
        help="abil, gsft, baselines, ablations, plus, celeba, coco, latent, photographs, "
        "unlabelled, words, benchmarks, tuned, search, gating, bridge, release or explanations",
    )
    add("--missing", action="store_true", help="train only what has no stored result")
    add(
        "--dry-run", action="store_true", help="list the runs, with their time and disk; train none"
    )
    add("--search-weights", action="store_true", help="first search the baselines' weights again")
    _add_shards(parser)


def _reproduce(
    yes: bool,
    only: list[str] | None,
    shard: tuple[int, int] | None,
    missing: bool,
    no_train: bool,
    dry_run: bool,
    search_weights: bool,
    **settings: Any,
) -> None:
    from gmbm_utils.engine.networks import devices
    from gmbm_utils.study.plan import PARTS
    from gmbm_utils.study.report.render import closing_words, render

    for part in only or ():
        check_choice("--only", part, PARTS)
    parts, study = only or PARTS, gmbm_utils.Study(**settings)
    if dry_run:
        print(study.dry_run(parts, missing))
        return
    with devices.torchrun_group():
        if no_train:
            study.record(*parts)
        else:
            study.require(only or (("celeba", "coco") if shard else ()))
            if not yes:
                study.confirm(parts)
            if search_weights:
                study.search_weights(parts)
            study.train(*parts, shard=shard or (0, 1), missing=missing)
        if devices.rank() > 0:
            return
    if shard:
        print(_SHARD_DONE)
    else:
        render(study)
        print(closing_words(study))


def _add_compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--methods", **several, required=True, metavar="NAME", help="each is set against the first")
    add("--datasets", **several, default=[], metavar="NAME[:Q]", help="as biased-mnist:0.999")
    add("--include", **several, default=[], metavar="FILE.py", help="run it, to register your own")
    add("--trials", type=int, metavar="N", help="of each method's search: 8; 0 for no search")
    add(
        "--rule",
        help="which trial wins: mean-skewed (default), worst-skewed, mean-balanced, "
        "worst-balanced or no-labels",
    )
    add("--out", metavar="STEM", help="write STEM.md, STEM.tex and STEM.csv")
    add_overwrite(parser)
    _add_profile(parser)
    _add_shards(parser)
    add = parser.add_argument_group("a table of your own, as `fit` takes it").add_argument
    add("--table", metavar="FILE")
    add_image_column(parser)
    add("--label", default="label", metavar="COL", help="the classes")
    add("--bias", action="append", metavar="COL", help="a known shortcut; repeat it for each")
    add("--backbone", help=f"default: {DINOV2}, or resnet18 with gmbm or --tuned-stages")
    add("--size", type=int, metavar="PIXELS", help="default: the backbone's own")
    add("--tuned-stages", type=int, metavar="N", help="of a ResNet, 0 to 5; default: 0, gmbm 5")
    add_reading(parser, *ROWS, *CLASSES, *ATTRIBUTES, *FILES)


def _compare(
    include: list[str],
    out: str | None,
    overwrite: bool,
    shard: tuple[int, int] | None,
    no_train: bool,
    **options: Any,
) -> None:
    import runpy

    from gmbm_utils.engine.core.files import output_file
    from gmbm_utils.engine.networks import devices

    suffixes = (".md", ".tex", ".csv") if out and not shard else ()
    outputs = [output_file(f"{out}{x}", overwrite, [options["table"]]) for x in suffixes]
    for file in include:
        if not Path(file).is_file():
            raise InputError(f"{file} is not a file. Give --include the path of a Python file.")
        runpy.run_path(file)
    study = gmbm_utils.Study(**{name: options.pop(name) for name in _OF_THE_STUDY})
    with devices.torchrun_group():
        table = gmbm_utils.compare(
            study, **as_arguments(options), train=not no_train, shard=shard or (0, 1)
        )
        if devices.rank() > 0:
            return
    if outputs:
        table.save(outputs[0])
    if not shard:
        print(table)
    else:
        print(_SHARD_DONE, *([_SHARDS_TWICE] if options["trials"] != 0 else []))


def _site(out: str | None) -> None:
    from gmbm_utils.study.report.site import build_committed

    print(f"Open {build_committed(out)}")


def _bench(as_json: bool, precision: str | None) -> None:
    from gmbm_utils.study.bench.training import bench

    results = bench(precision=precision)
    lines = (
        f"{name:56}{f'{x:,.2f}' if isinstance(x, float) else x}" for name, x in results.items()
    )
    print(json.dumps(results, indent=1) if as_json else "\n".join(lines))
