"""An audit's findings as sentences. Each function under `@finding` is one kind."""

from typing import Any

from gmbm_utils.core.dataset import Schema
from gmbm_utils.core.words import Level, Note, counted, option, quoted, worded
from gmbm_utils.tools.audit.figures import TITLES, change, group_name, metric
from gmbm_utils.tools.audit.groupings import Kind
from gmbm_utils.tools.audit.model_scores import RATES, ModelScores, Skill

finding = worded(Level.FINDING)
_SMALL_GAP = 5  # points; a bound under this is good news
_Facts = dict[str, Any]


@finding
def difference(model: str, schema: Schema, group: _Facts) -> str:
    name, n = group_name(schema, group), group["n"]
    interval = f"95% interval {group['low']:.1f} to {group['high']:.1f}"
    peers = {Kind.CELL: "the other rows of that class", Kind.CLASS: "the other classes"}
    rest = peers.get(Kind(group["kind"]), "the other rows of the same classes")
    if group["accuracy"] == 0:
        where = name.removeprefix("the rows where ")
        start = (
            f"{model} is wrong on all {counted(n, 'row')} where {where}: 0.0% right ({interval})"
        )
    else:
        start = (
            f"{model} does worse on {name}: {group['accuracy']:.1f}% right ({interval}; n = {n:,})"
        )
    return f"{start}, against {group['yardstick']:.1f}% on {rest}."


@finding
def none_right(model: str, rows: int) -> str:
    return f"{model} is wrong on {'its only row' if rows == 1 else f'all {rows:,} rows'}."


@finding
def no_skill(model: str, mean: float, chance: float, is_below: bool) -> str:
    return (
        f"{model} does {'worse' if is_below else 'no better'} than guessing: {mean:.1f}% right as "
        "a "
        f"mean over the classes, where guessing gives {chance:.1f}%."
    )


@finding
def skill_unknown(model: str, rows: int) -> str:
    return f"With {counted(rows, 'row')}, there are too few to tell whether {model} beats guessing."


@finding
def even(model: str, gap: float) -> str:
    return (
        f"{model} treats the groups about alike: none is more than {max(gap, 0.1):.1f} points "
        "below "
        "the rest of its class, at 95% confidence."
    )


@finding
def undecided(model: str, schema: Schema, hidden: _Facts) -> str:
    return (
        f"These rows cannot tell whether {model} treats the groups alike. No gap is beyond chance, "
        f"but one of up to {hidden['gap']:.0f} points could be hidden, in "
        f"{group_name(schema, hidden)} (n = {hidden['n']:,})."
    )


@finding
def untested(model: str, schema: Schema, example: _Facts, count: int) -> str:
    others = f", or of {counted(count - 1, 'other such group')}" if count > 1 else ""
    return (
        f"There is no row of {group_name(schema, example)}{others}, so a gap of any size could be "
        f"hidden there, and {model} is untested on it."
    )


@finding
def nothing_to_compare(model: str) -> str:
    return f"No attribute divides these rows, so they cannot show whether {model} has a shortcut."


@finding
def worst_group(whose: str, schema: Schema, worst: _Facts, is_by_chance: bool) -> str:
    low, high = worst["lowest"]
    seen = f"{group_name(schema, worst)}, with {worst['accuracy']:.1f}% right (n = {worst['n']:,})"
    truly = f"the true accuracy of the weakest group is between {low:.1f} and {high:.1f}%"
    if is_by_chance:
        return (
            f"The lowest score{whose} is on {seen}, which chance could explain. At 95% confidence, "
            f"{truly}."
        )
    return f"The worst group{whose} is {seen}. At 95% confidence, {truly}."


@finding
def small_and_wrong(schema: Schema, example: _Facts, count: int) -> str:
    return (
        f"No answer is right in {counted(count, 'group')} too small to judge, such as "
        f"{group_name(schema, example)} (n = {example['n']:,})."
    )


@finding
def matters_most(schema: Schema, gap: _Facts) -> str:
    name, low, high = gap["attribute"], gap["worst"], gap["best"]
    return (
        f"{quoted(name)} matters most: where {schema.target} = {low['label']}, accuracy is "
        f"{low['accuracy']:.1f}% for {quoted(low['values'][name])} and {high['accuracy']:.1f}% for "
        f"{quoted(high['values'][name])}."
    )


@finding
def overall(scores: _Facts, positive: str | None) -> str:
    rates = "".join(f", {TITLES[name]} {metric(scores, name)}" for name in RATES if name in scores)
    of = "" if positive is None else f" for {quoted(positive)}"
    return (
        f"On all {counted(scores['n'], 'row')}: accuracy {metric(scores, 'accuracy')}{rates}{of}."
    )


@finding
def fall(new: str, old: str, schema: Schema, group: _Facts) -> str:
    moved = change(group | {"change": group["accuracy"] - group["yardstick"]})
    return (
        f"With {new}, {group_name(schema, group)} got worse: from {group['yardstick']:.1f}% right "
        f"with {old} to {group['accuracy']:.1f}%, or {moved} points (n = {group['n']:,})."
    )


@finding
def overall_change(new: str, old: str, found: _Facts) -> str:
    verdicts = {
        1: "more accurate than",
        0: "not clearly more or less accurate than",
        -1: "less accurate than",
    }
    area = f", AUROC {change(found['auroc'])}" if "auroc" in found else ""
    return (
        f"On all rows, {new} is {verdicts[found['direction']]} {old}: {change(found['accuracy'])} "
        f"points{area}, and {change(found['group_mean'])} in the mean over groups."
    )


@finding
def no_clear_fall(new: str, schema: Schema, hidden: _Facts) -> str:
    if hidden["gap"] <= _SMALL_GAP:
        return (
            f"With {new}, no group fell by more than {hidden['gap']:.1f} points, at 95% confidence."
        )
    more = ""
    if hidden["more_rows"]:
        more = (
            f" About {hidden['more_rows']:,} more such rows would show a fall of "
            f"{hidden['settles']}."
        )
    return (
        f"With {new}, no group fell by more than chance explains, but a fall of up to "
        f"{hidden['gap']:.0f} points could be hidden, in {group_name(schema, hidden)} "
        f"(n = {hidden['n']:,}).{more}"
    )


@finding
def next_step(lead: Note, hidden: _Facts | None, schema: Schema, is_ours: bool) -> str:
    """What to do about the `lead` finding. A model that `is_ours` comes from `fit`."""
    if lead.kind == fall.__name__:
        group = group_name(schema, lead.facts["group"])
        return (
            f"Next: decide whether the gain elsewhere is worth the fall on {group}, and look at "
            f"those rows before {lead.facts['new']} replaces {lead.facts['old']}."
        )
    if lead.kind == difference.__name__:
        group = group_name(schema, lead.facts["group"])
        if is_ours or lead.facts["group"]["kind"] == Kind.CLASS.value:
            return (
                f"Next: check the labels of {group}, add training rows of that kind, and train "
                "again."
            )
        return (
            f"Next: look at the errors on {group}, and check their labels. If those are right, add "
            f"training rows of that kind, or train with `fit` and {option('method', 'auto')}."
        )
    if lead.kind in (none_right.__name__, no_skill.__name__):
        if is_ours:
            return "Next: check the labels, and train again with more rows or another backbone."
        return "Next: check that the predictions name the classes as the labels do, row for row."
    if lead.kind == untested.__name__:
        return (
            f"Next: add 100 rows or more of {group_name(schema, lead.facts['example'])}, and audit "
            "again."
        )
    if hidden and hidden["more_rows"] and hidden["gap"] > _SMALL_GAP:
        return (
            f"Next: add about {hidden['more_rows']:,} more rows of {group_name(schema, hidden)}, "
            "and "
            f"bring the other small groups to that size. That would show a gap of "
            f"{hidden['settles']} points, if there is one."
        )
    if hidden is None:
        return "Next: audit it with an attribute that varies, such as the site or the camera."
    return "Next: audit it on rows from where it will be used, and by any attribute not named here."


def verdicts(model: ModelScores, name: str) -> tuple[list[Note], list[Note]]:
    """What is surely wrong, and then what is known of the rest. The gravest come first."""
    scores, schema = model.summary, model.schema
    faults = [difference(name, schema, group) for group in scores["leading"]]
    if model.skill is Skill.NONE_RIGHT:
        return [none_right(name, scores["n"])], []
    if model.skill in (Skill.BELOW_CHANCE, Skill.AT_CHANCE):
        mean = model.cells(())["accuracy"].mean()
        guessing = no_skill(name, mean, model.chance, model.skill is Skill.BELOW_CHANCE)
        return [*faults, guessing] if scores["differences"] else [guessing, *faults], []
    rest = []
    hidden, (count, example) = scores["hidden"], model.empty_cells
    if model.skill is Skill.UNKNOWN and not faults:
        rest.append(skill_unknown(name, scores["n"]))
    if hidden and not scores["differences"] and (hidden["gap"] > _SMALL_GAP or not example):
        rest.append(
            undecided(name, schema, hidden)
            if hidden["gap"] > _SMALL_GAP
            else even(name, hidden["gap"])
        )
    if example:
        rest.append(untested(name, schema, example, count))
    elif not hidden:
        rest.append(nothing_to_compare(name))
    return faults, rest


def details(model: ModelScores, whose: str) -> list[Note]:
    scores, schema = model.summary, model.schema
    lines = []
    if scores["worst"]["accuracy"] < scores["best"]["accuracy"]:
        is_by_chance = not model.findings and model.skill in (Skill.ABOVE_CHANCE, Skill.UNKNOWN)
        lines.append(worst_group(whose, schema, scores["worst"], is_by_chance))
    ranked = model.ranked
    wrong = ranked[ranked["too_small"] & (ranked["correct"] == 0)]
    if len(wrong) and model.correct.any():
        lines.append(
            small_and_wrong(schema, model.named(wrong.loc[wrong["n"].idxmax()]), len(wrong))
        )
    if (gap := scores["matters_most"]) and gap["low"] > 0 and len(schema.attributes) > 1:
        lines.append(matters_most(schema, gap))
    positive = None if model.positive is None else schema.classes[model.positive]
    return [*lines, overall(scores, positive)]


def findings(model: ModelScores, whose: str) -> list[Note]:
    faults, rest = verdicts(model, "The model")
    return [*faults, *rest, *details(model, whose)]


def compared(name: str, first: str, model: ModelScores, found: _Facts) -> list[Note]:
    """The falls, the change on all rows, and what fall could be hidden if none was found."""
    new, old = quoted(name), quoted(first)
    lines = [fall(new, old, model.schema, group) for group in found["leading"]]
    if lines:
        return [*lines, overall_change(new, old, found)]
    return [overall_change(new, old, found), no_clear_fall(new, model.schema, found["hidden"])]
