"""What an audit says in sentences."""

import math
from typing import Any

import numpy as np

from gmbm_utils.core.dataset import Schema
from gmbm_utils.own_data.auditing.model_scores import RATES, ModelScores
from gmbm_utils.own_data.auditing.uncertainty import TINY_GROUP
from gmbm_utils.own_data.inputs.reader import some

TITLES = {
    "auroc": "AUROC",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
}


def shown(value: float, style: str = ".1f") -> str:
    return "undefined" if math.isnan(value) else format(value, style)


def with_interval(value: float, low: float, high: float, style: str = ".1f") -> str:
    interval = "" if math.isnan(low + value) else f" [{low:{style}}, {high:{style}}]"
    return shown(value, style) + interval


def metric(scores: dict[str, Any], name: str) -> str:
    low, high = (scores.get(f"{name}_{end}", math.nan) for end in ("low", "high"))
    return with_interval(scores[name], low, high)


def change(found: dict[str, float]) -> str:
    return with_interval(found["change"], found["low"], found["high"], "+.1f")


def group_name(schema: Schema, group: dict[str, Any]) -> str:
    values = {schema.target: group["label"]}.items(), group["values"].items()
    return ", ".join(f"{name} = {value}" for part in values for name, value in part)


def _worst(model: ModelScores) -> str:
    worst = model.summary["worst"]
    return (
        f"{group_name(model.schema, worst)}, with {worst['accuracy']:.1f}% right "
        f"(95% interval {worst['low']:.1f} to {worst['high']:.1f}; n = {worst['n']:,})"
    )


def findings(model: ModelScores, whose: str) -> list[str]:
    scores, schema = model.summary, model.schema
    worst, best = scores["worst"], scores["best"]
    if worst["too_small"]:
        lines = [f"No group{whose} is large enough to judge. The lowest is {_worst(model)}."]
    else:
        lines = [f"The worst group{whose} is {_worst(model)}."]
    if best["accuracy"] > worst["accuracy"] and not worst["too_small"]:
        lines.append(
            f"That is {best['accuracy'] - worst['accuracy']:.1f} points below the best, "
            f"{group_name(schema, best)} ({best['accuracy']:.1f}%; n = {best['n']:,})."
        )
    if (gap := scores["matters_most"]) and gap["low"] > 0:
        low, high = (gap[end] for end in ("worst", "best"))
        name = gap["attribute"]
        lines.append(
            f"'{name}' matters most: where {schema.target} = {low['label']}, accuracy is "
            f"{low['accuracy']:.1f}% for {low['values'][name]} and {high['accuracy']:.1f}% for "
            f"{high['values'][name]}."
        )
    elif gap:
        lines.append("No attribute changes a class's accuracy by more than chance could.")
    rates = "".join(f", {TITLES[name]} {metric(scores, name)}" for name in RATES if name in scores)
    positive = "" if model.positive is None else f" for '{schema.classes[model.positive]}'"
    lines.append(
        f"On all {scores['n']:,} rows: accuracy {metric(scores, 'accuracy')}{rates}{positive}."
    )
    return lines


def compared(name: str, first: str, model: ModelScores, found: dict[str, Any]) -> list[str]:
    accuracy = found["accuracy"]
    verdict = (
        "more accurate than" if accuracy["low"] > 0 else "not clearly more or less accurate than"
    )
    if accuracy["high"] < 0:
        verdict = "less accurate than"
    area = f", AUROC {change(found['auroc'])}" if "auroc" in found else ""
    lines = [
        f"'{name}' is {verdict} '{first}': {change(accuracy)} points{area}, and "
        f"{change(found['group_mean'])} in the mean over groups. Its worst group has "
        f"{model.summary['worst']['accuracy']:.1f}%."
    ]
    surely = [group for group in found["worse"] if group["high"] < 0]
    perhaps = len(found["worse"]) - len(surely)
    if surely:
        named = "; ".join(f"{group_name(model.schema, g)}: {change(g)}" for g in surely[:3])
        more = f"; and {len(surely) - 3} more" if len(surely) > 3 else ""
        lines.append(f"Groups that got worse with '{name}': {named}{more}.")
    elif perhaps:
        lines.append(f"{perhaps} of its groups fell, none by more than chance could explain.")
    return lines


def readings(model: ModelScores) -> list[str]:
    """How to read SBA and MABA."""
    scores = model.summary
    if not model.joint:
        return []
    lines = [
        f"SBA is {shown(scores['sba'], '.3g')}. It is 0 when each group is predicted each class as "
        "often as it has it. It shrinks as N grows and misses errors that cancel, so compare it "
        "only on the same rows."
    ]
    if "maba" in scores:
        lines.append(
            f"MABA (release, base) is {shown(scores['maba']['release']['base'], '.3g')}. It is 0 "
            "when the groups' predicted shares equal those of the training data, so a shifted "
            "test set raises it even for a perfect model."
        )
    return lines


def cautions(
    models: dict[str, ModelScores], changes: dict[str, dict[str, dict[str, float]]]
) -> list[str]:
    first = next(iter(models.values()))
    notes = []
    for name, model in models.items():
        if len(only := np.unique(model.outcomes.predictions)) == 1:
            notes.append(f"Warning: '{name}' only ever predicts '{model.schema.classes[only[0]]}'.")
    notes += _small_groups(first)
    notes += metric_cautions(first)
    if first.subjects is not None:
        notes.append(f"The intervals allow for {first.everyone.units[0]:,} subjects.")
    for name, attributes in changes.items():
        better = [a for a, found in attributes.items() if found["unbiased"] > 0]
        worse = [a for a, found in attributes.items() if found["unbiased"] < 0]
        if better and worse:
            notes.append(
                f"Warning: '{name}' raised unbiased accuracy for {', '.join(better)} but "
                f"lowered it for {', '.join(worse)}. See whether the intervals overlap."
            )
    return notes


def _small_groups(model: ModelScores) -> list[str]:
    scores = model.summary
    notes = []
    for attribute, found in scores["attributes"].items():
        sizes = {value: rates["n"] for value, rates in found["values"].items()}
        rare = [f"'{value}' ({n})" for value, n in sizes.items() if n < TINY_GROUP // 2]
        if rare and (len(rare) < len(sizes)):
            notes.append(
                f"Warning: '{attribute}' has values with hardly any rows: {some(rare)}. They count "
                "fully in unbiased accuracy. If they are strays, name them with --missing."
            )
    if scores["worst_group"] < scores["worst"]["accuracy"]:
        notes.append(
            f"{model.cells(model.joint)['too_small'].sum():,} joint groups are too small to judge. "
            f"The lowest has {scores['worst_group']:.1f}%, which is the metric 'worst joint group'."
        )
    if scores["cells"] < scores["possible_cells"]:
        notes.append(
            f"{scores['cells']:,} of {scores['possible_cells']:,} cells have rows. Empty cells are "
            "left out."
        )
    return notes


def metric_cautions(model: ModelScores) -> list[str]:
    """Those of the `cautions` that belong beside a metric, and not beside the findings."""
    if not model.joint:
        return []
    outcomes = model.outcomes
    pairs = outcomes.pairs
    notes = []
    terms = {"SBA": (pairs["scaled_gap"], pairs["n"])}
    if outcomes.train_biases is None:
        notes.append(
            "Conflicting cells were judged from the audited rows. Give --train to use the training "
            "data, and for MABA."
        )
    else:
        terms["MABA"] = pairs["delta"], pairs[["n", "n_train"]].min(axis=1)
        if untrained := (pairs["leads"] & (pairs["n_train"] == 0)).sum():
            notes.append(f"Warning: MABA leaves out {untrained:,} cells with no training rows.")
        trained = (outcomes.train_biases >= 0).all(1).sum()
        if untested := trained - model.cells(model.joint)["n_train"].sum():
            notes.append(
                f"Warning: the train-weighted average leaves out {untested:,} training rows, whose "
                "groups have no audited row."
            )
    for name, (term, sizes) in terms.items():
        total, tiny = term.abs().sum(), term[sizes < TINY_GROUP].abs().sum()
        if tiny > total / 3:
            notes.append(
                f"Warning: cells of under {TINY_GROUP} rows make {tiny / total:.0%} of {name}, so "
                "it is mostly noise. Name fewer attributes, or lower --max-order."
            )
    if 2 * model.summary["cells"] < model.summary["possible_cells"]:
        notes.append(
            "Warning: most cells are empty. SBA and MABA count an absent class as no gap, which "
            "lowers them."
        )
    if len(outcomes.subsets[-1]) < len(model.joint):
        notes.append(f"SBA and MABA cover combinations of at most {outcomes.max_order} attributes.")
    return notes
