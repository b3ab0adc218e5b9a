"""The tables of the fair trials, the field's own benchmarks, and online gating."""

from collections.abc import Callable
from dataclasses import replace

from gmbm_utils.engine.core.table import Table
from gmbm_utils.study import plan, variants
from gmbm_utils.study.report import as_released, explanations, trial
from gmbm_utils.study.report.grid import Line, grid
from gmbm_utils.study.report.lines import Pair, conclusion, method_rows
from gmbm_utils.study.report.stored import Place, stored_comparison
from gmbm_utils.study.results import Results

MULTI_COLOR = "multi-color-mnist"
_BLOCKS = {
    "none": "Both agree",
    "right": "Right conflicts",
    "left": "Left conflicts",
    "left+right": "Both conflict",
}
_SHORTCUT, _HARMLESS = plan.STREAM_QS
_STREAMS = {
    "A new shortcut": ("changing-stream", _SHORTCUT),
    "New colours that say nothing": ("changing-stream", _HARMLESS),
    "Nothing changes": ("steady-stream", None),
}


def _with_title(title: str, table: Table) -> Table:
    return replace(table, caption=f"{title}. {table.caption}")


def _digits(results: Results) -> Table:
    places = [Place(MULTI_COLOR, None), *(Place("biased-mnist", q) for q in plan.BIASED_MNIST_QS)]
    table = _with_title(
        "The field's digits", stored_comparison(results, plan.ON_BENCHMARKS, places)
    )
    note = (
        "Batches are a plain shuffle, as published. JTT, Unlabelled, BC+BB and GMBM+ draw rare "
        "images more often in ways of their own."
    )
    return replace(table, notes=(*table.notes, note))


def _equal_searches(results: Results) -> Table:
    places = [Place(*plan.DIGITS_AT_HARDEST)]
    table = stored_comparison(
        results, [*plan.SEARCHED], places, plan.SEARCH_TRIALS, plan.SEARCH_RULE
    )
    note = "GMBM starts from the paper's weights, and BC+BB from the winner of our grid."
    return _with_title("One search for each", replace(table, notes=(*table.notes, note)))


def _beside_published(results: Results) -> Table:
    places = [Place(name, None) for name in (*plan.PUBLISHED_PHOTOS, "bar")]
    table = stored_comparison(results, plan.ON_PUBLISHED_PHOTOS, places)
    title = "Photographs, beside published figures. Our backbone is stronger, so none is a record"
    note = "BAR has no attributes, so the methods that need them cannot run on it."
    return _with_title(title, replace(table, notes=(*table.notes, note)))


def _waterbirds(results: Results) -> Table:
    table = stored_comparison(results, plan.ON_FIELD_PHOTOS, [Place("waterbirds", None)])
    return _with_title("Waterbirds, on which nothing was tuned", table)


def _blocks(results: Results) -> Table:
    scores = {f"block:{name}": title for name, title in _BLOCKS.items()} | {"blocks": "Mean"}
    columns = [Line(title, {"dataset": MULTI_COLOR, "metric": x}) for x, title in scores.items()]
    rows = method_rows([*variants.AT_PUBLISHED_LENGTH, "erm", "unlabelled", "gmbm-plus"])
    caption = "Multi-Color MNIST's four blocks (%), by which colours agree with the digit."
    note = (
        "The first four rows train five times as long as our other runs, up to the published 100 "
        "epochs. The first follows the code released with the benchmark: weight decay of 0.0001, "
        "and pixels from 0 to 1/255."
    )
    return grid(results, caption, "Method", rows, columns, notes=[note])


def _gating(results: Results) -> Table:
    columns = [
        Line(title, {"dataset": dataset, "q": q, "metric": "accuracy"})
        for title, (dataset, q) in _STREAMS.items()
    ]
    caption = "Online gating: test accuracy (%) at the end of a stream of labelled digits."
    pairs = [
        Pair("gating", rival, "changing-stream", "accuracy", _SHORTCUT)
        for rival in ("stream-tuned", "stream-untouched")
    ]
    note = (
        "A model learns from the first fifth of the digits, and the rest arrive once. Half way "
        "through them the black backgrounds take colours, which follow the digit in "
        f"{_SHORTCUT:.0%} of images or not at all. The test digits then wear those colours at "
        "random. No method reads a bias label."
    )
    caption += conclusion(results, "With a new shortcut:", *pairs)
    return grid(results, caption, "Method", method_rows(plan.ON_STREAMS), columns, notes=[note])


BENCHMARK_TABLES: dict[str, Callable[[Results], Table]] = {
    "field_digits": _digits,
    "release": as_released.scores,
    "release_seeds": as_released.by_seed,
    "release_encoders": as_released.encoder_trials,
    "fair_trial": trial.other_faces,
    "trial_celeba": trial.beside_table_4,
    "trial_leads": trial.celeba_leads,
    "trial_coco": trial.beside_table_5,
    "many_shortcuts": explanations.many_shortcuts,
    "partly_labelled": explanations.partly_labelled,
    "penalty_controls": explanations.penalty_controls,
    "searched": _equal_searches,
    "published_photos": _beside_published,
    "waterbirds": _waterbirds,
    "blocks": _blocks,
    "gating": _gating,
}
