"""An audit's tables."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from gmbm_utils.engine.core.dataset import Schema
from gmbm_utils.engine.core.notes import plural, quote
from gmbm_utils.engine.core.table import Table
from gmbm_utils.errors import short
from gmbm_utils.tools.audit.figures import TITLES, change, group_name, metric, shown, with_interval
from gmbm_utils.tools.audit.model_scores import ModelScores
from gmbm_utils.tools.audit.rates import COUNTS, RATES

MOST_ROWS = 200  # of a table; the worst groups come first
ATTRIBUTE_METRICS = ("unbiased", "conflicting", "worst_group")
_TOO_SMALL = "too small to judge"
_EACH_ALONE = "Each interval is for that group alone. The lowest of many looks worse than it is."


def _heading(rate: str) -> str:
    return TITLES[rate][0].upper() + TITLES[rate][1:]


def summary(
    models: dict[str, ModelScores], changes: dict[str, dict[str, dict[str, float]]], brief: bool
) -> Table:
    columns = {name: _summary_column(model.summary, brief) for name, model in models.items()}
    order = list(dict.fromkeys(row for column in columns.values() for row in column))
    for name, attributes in changes.items():
        if attributes:
            columns[f"change with {name}"] = {
                f"{a}: {m.replace('_', ' ')}": shown(x, "+.1f")
                for a, found in attributes.items()
                for m, x in found.items()
            }
    frame = pd.DataFrame(columns, order).fillna("")
    first = next(iter(models.values()))
    caption = (
        f"{quote(first.schema.target)} on {plural(first.summary['n'], 'row')}, in percent or "
        "points, with 95% intervals"
    )
    return Table(caption, frame.rename_axis("Metric").reset_index(allow_duplicates=True))


def _summary_column(scores: dict[str, Any], brief: bool) -> dict[str, str]:
    column = {"Accuracy": metric(scores, "accuracy")}
    column |= {_heading(name): metric(scores, name) for name in RATES if name in scores}
    column["Mean over groups"] = shown(scores["group_mean"])
    column["Worst group"] = shown(scores["worst_group"])
    if brief:
        return column
    if "train_weighted" in scores:
        column["Train-weighted average (as on Waterbirds)"] = shown(scores["train_weighted"])
    if not scores["attributes"]:
        return column
    for attribute, values in scores["attributes"].items():
        column |= {
            f"{attribute}: {m.replace('_', ' ')}": metric(values, m) for m in ATTRIBUTE_METRICS
        }
    titles = {
        "sba": "SBA (shrinks with N)",
        "sba_variance": "SBA variance",
        "mean_gap": "Mean gap (size-free)",
    }
    column |= {title: shown(scores[name], ".4g") for name, title in titles.items()}
    for convention, variants in scores.get("maba", {}).items():
        column |= {
            f"MABA ({convention}), {n.replace('_', ' ')}": shown(x, ".4g")
            for n, x in variants.items()
        }
    return column


def papers_scores(models: dict[str, ModelScores]) -> Table:
    def column(scores: dict[str, Any]) -> dict[str, str]:
        accuracies = {
            f"{kind.capitalize()} accuracy: {attribute}": metric(values, kind)
            for attribute, values in scores["attributes"].items()
            for kind in ("unbiased", "conflicting")
        }
        maba = scores["maba"]["release"]["base"] if "maba" in scores else math.nan
        return accuracies | {"MABA": shown(maba, ".2f"), "SBA": shown(scores["sba"], ".2f")}

    frame = pd.DataFrame({name: column(model.summary) for name, model in models.items()})
    note = (
        "Unbiased is the mean over groups, and conflicting over those that go against the "
        "shortcut. MABA and SBA measure how far predictions exaggerate it. Lower is better, but "
        "MABA also rises for a good model if the test rows are less skewed than the training rows."
    )
    frame = frame.rename_axis("Metric").reset_index(allow_duplicates=True)
    return Table("The paper's four scores", frame, (note,))


def _accuracy_cells(cell: dict[Any, Any]) -> list[str]:
    return [f"{cell['n']:,}", f"{cell['accuracy']:.1f}", f"[{cell['low']:.1f}, {cell['high']:.1f}]"]


def groups(name: str, model: ModelScores, attributes: Sequence[int], most: int) -> Table:
    schema = model.schema
    every = model.cells(attributes)
    otherwise = "no" if model.outcomes.shows_conflicts(attributes) else "unknown"
    rows = [
        [
            schema.classes[cell["label"]],
            *(schema.values[j][cell[f"value_{j}"]] for j in attributes),
            *_accuracy_cells(cell),
            "yes" if cell["conflicting"] and attributes else otherwise,
            _TOO_SMALL if cell["too_small"] else "",
        ]
        for cell in every.nsmallest(most, "accuracy").to_dict("records")
    ]
    names = [schema.attributes[j] for j in attributes]
    header = [schema.target, *names, "n", "Accuracy", "95% interval", "Conflicting", "Note"]
    part = f" (the worst {most} of {len(every):,} cells)" if len(every) > most else ""
    caption = f"{name}: accuracy by {' and '.join(names) or 'class'}{part}"
    return Table(caption, pd.DataFrame(rows, columns=header))


def worst_groups(name: str, model: ModelScores, most: int = 8) -> Table:
    rows = [
        [
            group_name(model.schema, model.named(cell)),
            *_accuracy_cells(cell),
            _TOO_SMALL if cell["too_small"] else "",
        ]
        for cell in model.ranked.head(most).to_dict("records")
    ]
    frame = pd.DataFrame(rows, columns=["Group", "n", "Accuracy", "95% interval", ""])
    return Table(
        f"{name}: the lowest {len(rows)} of {len(model.ranked):,} groups", frame, (_EACH_ALONE,)
    )


def side_by_side(models: dict[str, ModelScores], main: ModelScores) -> Table:
    """Tabulate every group's accuracy under each model."""
    rows = []
    for view in main.views:
        every = zip(
            *(model.cells(view).to_dict("records") for model in models.values()), strict=True
        )
        rows += [
            [
                *(group_name(main.schema, main.named(cells[0])), f"{cells[0]['n']:,}"),
                *(with_interval(x["accuracy"], x["low"], x["high"]) for x in cells),
            ]
            for cells in every
        ]
    frame = pd.DataFrame(rows, columns=["Group", "n", *models])
    return Table("Accuracy by group, in percent, with 95% intervals.", frame, (_EACH_ALONE,))


def findings(name: str, model: ModelScores, compared: dict[str, dict[str, Any]]) -> list[Table]:
    def table(caption: str, groups: list[dict[str, Any]], yardstick: str, title: str) -> Table:
        rows = [
            [group_name(model.schema, x), f"{x['n']:,}", shown(x["accuracy"]), shown(x[yardstick])]
            for x in groups
        ]
        return Table(caption, pd.DataFrame(rows, columns=["Group", "n", "Accuracy", title]))

    own = [x for key in ("differences", "conflicts", "weak_classes") for x in model.summary[key]]
    found = [table(f"{name}: groups that do worse beyond chance", own, "rest", "The rest")]
    for other, each in compared.items():
        moved = each["surely_worse"] + each["conflicts"] + each["surely_better"]
        found.append(table(f"{other}: groups that moved beyond chance", moved, "before", "Before"))
    return [each for each in found if len(each.frame)]


def _places(overall: dict[str, Any], by_value: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return [("All rows", overall)] + [
        (f"{short(attribute)} = {short(value)}", each)
        for attribute, values in by_value.items()
        for value, each in values.items()
    ]


def _own_places(model: ModelScores) -> list[tuple[str, dict[str, Any]]]:
    return _places(model.summary, {a: x["values"] for a, x in model.summary["attributes"].items()})


def rates(name: str, model: ModelScores, most: int = MOST_ROWS) -> Table:
    names = [rate for rate in RATES if rate in model.summary]
    found = _own_places(model)
    part = f" (the least accurate {most} of {len(found):,})" if len(found) > most else ""
    if part:
        found = sorted(found, key=lambda x: (x[1].get("too_small", False), x[1]["accuracy"]))[:most]
    rows = [
        [
            *(where, f"{scores['n']:,}", *(metric(scores, x) for x in ("accuracy", *names))),
            _TOO_SMALL if scores.get("too_small") else "",
        ]
        for where, scores in found
    ]
    header = ["Among", "n", "Accuracy", *map(_heading, names), "Note"]
    return Table(f"{name}: by attribute value{part}", pd.DataFrame(rows, columns=header))


def fairness(models: dict[str, ModelScores]) -> list[Table]:
    gaps: dict[str, list[Iterable[str]]] = {}
    for model in models.values():
        for attribute, found in model.summary["attributes"].items():
            if "fairness" in found:
                gaps.setdefault(attribute, []).append(map(shown, found["fairness"].values()))
    rows = [[name, *map(" → ".join, zip(*each, strict=True))] for name, each in gaps.items()]
    header = ["Attribute", "Positive rate (demographic parity)", "Error rates (equalised odds)"]
    note = (
        "Each is the widest gap between two values, among groups of 10 rows or more. The second "
        "is the larger of the two classes' gaps. They describe these rows, chance included."
    )
    caption = f"Fairness gaps of {' → '.join(map(quote, models))}, in points"
    return [Table(caption, pd.DataFrame(rows, columns=header), (note,))] if rows else []


def confusion(name: str, model: ModelScores) -> Table:
    rows = [[where, *(f"{x[count]:,}" for count in COUNTS)] for where, x in _own_places(model)]
    header = ["Among", *(count.replace("_", " ").capitalize() for count in COUNTS)]
    positive = quote(model.schema.classes[model.positive or 0])
    return Table(
        f"{name}: rows, with {positive} as positive", pd.DataFrame(rows[:MOST_ROWS], columns=header)
    )


def rate_changes(name: str, first: str, comparison: dict[str, Any]) -> Table:
    names = [rate for rate in RATES if rate in comparison]
    places = _places(comparison, comparison["attributes"])[:MOST_ROWS]
    rows = [[where, *(change(each[rate]) for rate in names)] for where, each in places]
    frame = pd.DataFrame(rows, columns=["Among", *map(_heading, names)])
    return Table(f"From {first} to {name}: points, with the paired 95% interval", frame)


def calibration(name: str, model: ModelScores, most: int = MOST_ROWS) -> Table:
    found = model.summary["calibration"]
    places = _places(found, found["attributes"])
    rows = [
        [
            where,
            f"{x['n']:,}",
            shown(x["mean_score"]),
            metric(x, "share"),
            shown(x["brier"]),
            "off" if x["is_off"] else "",
        ]
        for where, x in sorted(places, key=lambda place: not place[1]["is_off"])[:most]
    ]
    frame = pd.DataFrame(
        rows, columns=["Among", "n", "Mean score", "True share", "Brier score", "Note"]
    )
    return Table(f"{name}: calibration, in percent", frame)


def changes(name: str, first: str, schema: Schema, comparison: dict[str, Any]) -> Table:
    moved = {
        group_name(schema, group): f"{verb} beyond chance"
        for verb, key in (("fell", "surely_worse"), ("rose", "surely_better"))
        for group in comparison[key]
    }

    def note(group: dict[str, Any]) -> str:
        return moved.get(group_name(schema, group), _TOO_SMALL if group["too_small"] else "")

    rows = [
        [
            *(group_name(schema, group), f"{group['n']:,}"),
            *(shown(group["before"]), shown(group["accuracy"]), change(group), note(group)),
        ]
        for group in comparison["groups"][:MOST_ROWS]
    ]
    frame = pd.DataFrame(rows, columns=["Group", "n", "Before", "After", "Change", "Note"])
    return Table(
        f"From {first} to {name}: accuracy, with the paired 95% interval", frame, (_EACH_ALONE,)
    )


def drivers(name: str, model: ModelScores, most: int) -> Table:
    outcomes, schema = model.outcomes, model.schema
    pairs = outcomes.pairs.assign(size=outcomes.pairs["scaled_gap"].abs())
    rows = [
        [
            ", ".join(
                f"{schema.attributes[j]} = {schema.values[j][v]}"
                for j, v in outcomes.member(p.subset, p.row).items()
            ),
            schema.classes[p.label],
            *(f"{count:,.0f}" for count in (p.n, p.actual, p.predicted)),
            f"{p.gap:+.1f}",
            f"{p.size / pairs['size'].sum():.0%}",
        ]
        for p in pairs[pairs["size"] > 0].nlargest(most, "size").itertuples()
    ]
    header = ["Among", "Class", "Rows", "Actual", "Predicted", "Gap (points)", "Share of SBA"]
    return Table(f"{name}: the cells that drive SBA", pd.DataFrame(rows, columns=header))
