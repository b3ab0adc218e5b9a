"""Does one model fail some group? The answer as sentences. Each `@finding` is one kind."""

from collections.abc import Sequence
from typing import Any

from gmbm_utils.engine.core.dataset import Schema
from gmbm_utils.engine.core.notes import Level, Note, Text, as_note, plural, quote
from gmbm_utils.errors import option
from gmbm_utils.tools.audit.figures import TITLES, group_name, metric
from gmbm_utils.tools.audit.findings import SETTLES
from gmbm_utils.tools.audit.groupings import Kind
from gmbm_utils.tools.audit.model_scores import ModelScores, Skill
from gmbm_utils.tools.audit.rates import RATES
from gmbm_utils.tools.audit.scores import Target

finding = as_note(Level.FINDING)
Facts = dict[str, Any]
_MOST_NAMED = 6


@finding
def difference(model: str, schema: Schema, group: Facts) -> str:
    name, n = group_name(schema, group), group["n"]
    peers = {Kind.CELL: "the other rows of that class", Kind.CLASS: "the other classes"}
    rest = peers.get(Kind(group["kind"]), "the other rows of the same classes")
    start = f"{model} does worse on {name}: {group['accuracy']:.1f}% right (n = {n:,})"
    if group["accuracy"] == 0:
        start = f"{model} is wrong on all {n:,} rows where {name.removeprefix('the rows where ')}"
    return f"{start}, against {group['yardstick']:.1f}% right on {rest}."


@finding
def more_groups(verb: str, schema: Schema, groups: Sequence[Facts]) -> str:
    new = [group for group in groups if group["is_new"]]
    named = new[:_MOST_NAMED] or groups[:2]
    names = "; ".join(group_name(schema, group) for group in named)
    alike = "" if new else ", on much the same rows"
    which = ", such as" if len(groups) > len(named) else ":"
    return f"{plural(len(groups), 'more group')} {verb} beyond chance{alike}{which} {names}."


def counted_rest(
    verb: str, schema: Schema, told: Sequence[Facts], every: list[Facts]
) -> list[Note]:
    names = {group_name(schema, group) for group in told}
    rest = [group for group in every if group_name(schema, group) not in names]
    return [more_groups(verb, schema, rest)] if rest else []


@finding
def at_threshold(model: str, scores: Facts, positive: str, target: Target | None) -> Text:
    rates = (
        f"At its threshold, {model} finds {scores['sensitivity']:.1f}% of {quote(positive)} and "
        f"clears {scores['specificity']:.1f}% of the rest."
    )
    if target:
        return rates, f"The threshold was set for the {target.rate} that you chose."
    return rates, f"Another would trade one for the other. Its AUROC is {metric(scores, 'auroc')}."


@finding
def none_right(model: str, rows: int) -> str:
    return f"{model} is wrong on {'its only row' if rows == 1 else f'all {rows:,} rows'}."


@finding
def no_skill(model: str, mean: float, chance: float, is_below: bool) -> str:
    return (
        f"{model} does {'worse' if is_below else 'no better'} than guessing: {mean:.1f}% right as "
        f"a mean over the classes, where guessing gives {chance:.1f}%."
    )


@finding
def skill_unknown(model: str, rows: int) -> str:
    return f"With {plural(rows, 'row')}, there are too few to tell whether {model} beats guessing."


@finding
def even(model: str, gap: float, schema: Schema, small: Facts | None) -> str:
    """Word that the groups do about alike.

    `small` is the lowest group, if it lies far below the others but is too small to judge.
    """
    text = (
        f"{model} treats the groups about alike: none with enough rows is more than "
        f"{max(gap, 0.1):.1f} points below the rest of its class, at 95% confidence."
    )
    if not small:
        return text
    return (
        f"{text} The group {group_name(schema, small)} has {small['accuracy']:.1f}%, but is too "
        f"small to judge (n = {small['n']:,})."
    )


@finding
def undecided(model: str, schema: Schema, hidden: Facts) -> Text:
    return (
        f"These rows cannot tell whether {model} treats the groups alike.",
        f"No gap is beyond chance, but one of up to {hidden['gap']:.0f} points could be hidden, in "
        f"{group_name(schema, hidden)} (n = {hidden['n']:,}).",
    )


@finding
def untested(model: str, schema: Schema, example: Facts, count: int) -> str:
    others = f", or of {plural(count - 1, 'other such group')}" if count > 1 else ""
    return (
        f"There is no row of {group_name(schema, example)}{others}, so a gap of any size could be "
        f"hidden there, and {model} is untested on it."
    )


@finding
def nothing_to_compare(model: str) -> str:
    return f"No attribute divides these rows, so they cannot show whether {model} has a shortcut."


@finding
def small_and_wrong(schema: Schema, example: Facts, count: int) -> str:
    return (
        f"No answer is right in {plural(count, 'group')} too small to judge, such as "
        f"{group_name(schema, example)} (n = {example['n']:,})."
    )


@finding
def overall(scores: Facts, positive: str | None) -> str:
    rates = "".join(f", {TITLES[x]} {metric(scores, x)}" for x in RATES[:3] if x in scores)
    of = "" if positive is None else f" for {quote(positive)}"
    return f"On {plural(scores['n'], 'row')}: accuracy {metric(scores, 'accuracy')}{rates}{of}."


def more_rows(hidden: Facts, what: str) -> str:
    return (
        f"bring each group to about {hidden['rows_each']:,} rows, which would show or rule out "
        f"{what} of {SETTLES} points"
    )


@finding
def next_step(lead: Note, hidden: Facts | None, schema: Schema) -> str:
    if lead.kind == difference.__name__:
        is_class = lead.facts["group"]["kind"] == Kind.CLASS.value
        return (
            f"Next: look at the errors on {group_name(schema, lead.facts['group'])}, and check "
            "their labels. If those are right, add training rows of that kind"
            + ("." if is_class else f", or train with `fit` and {option('bias')}.")
        )
    if lead.kind == at_threshold.__name__:
        return (
            f"Next: choose the threshold, with {option('sensitivity')} or {option('specificity')}."
        )
    if lead.kind in (none_right.__name__, no_skill.__name__):
        return "Next: check that the predictions name the classes as the labels do, row for row."
    if hidden and hidden["rows_each"]:
        return f"Next: {more_rows(hidden, 'a gap')}."
    if lead.kind == untested.__name__:
        example = group_name(schema, lead.facts["example"])
        return (
            f"Next: add rows of {example} and of any other empty group, as many as the rest have."
        )
    if hidden is None:
        return "Next: audit it with an attribute that varies, such as the site or the camera."
    return "Next: audit it on rows from where it will be used, and by any attribute not named here."


def verdicts(model: ModelScores, name: str, target: Target | None) -> list[Note]:
    """What is surely wrong, the gravest first, and then what is known of the rest."""
    scores, schema = model.summary, model.schema
    if model.skill is Skill.NONE_RIGHT:
        return [none_right(name, scores["n"])]
    faults, rest = _faults(model, name, target)
    if model.skill in (Skill.BELOW_CHANCE, Skill.AT_CHANCE):
        mean = model.cells(())["accuracy"].mean()
        guessing = no_skill(name, mean, model.chance, model.skill is Skill.BELOW_CHANCE)
        return [*faults, guessing, *rest] if scores["differences"] else [guessing, *faults, *rest]
    hidden, (count, example) = scores["hidden"], model.empty_cells
    if model.skill is Skill.UNKNOWN and not faults:
        faults.append(skill_unknown(name, scores["n"]))
    if hidden and not (scores["differences"] or scores["conflicts"]):
        if hidden["gap"] > SETTLES:
            faults.append(undecided(name, schema, hidden))
        elif not example:
            faults.append(even(name, hidden["gap"], schema, _low_small_group(model)))
    if example:
        faults.append(untested(name, schema, example, count))
    elif not hidden:
        faults.append(nothing_to_compare(name))
    return faults + rest


def _low_small_group(model: ModelScores) -> Facts | None:
    if not model.summary["worst_group"] < model.summary["worst"]["accuracy"] - SETTLES:
        return None
    cells = model.cells(model.joint)
    return model.cell_facts(cells.loc[cells["accuracy"].idxmin()])


def _faults(model: ModelScores, name: str, target: Target | None) -> tuple[list[Note], list[Note]]:
    """Word every finding, or count it. A gap between the classes that was chosen comes apart."""
    scores, schema = model.summary, model.schema
    told, every = scores["leading"], scores["differences"] + scores["conflicts"]
    cut = []
    if scores["weak_classes"] and len(schema.classes) == 2 and scores.get("auroc_low", 0) > 50:
        told = [group for group in told if group["kind"] != Kind.CLASS.value]
        cut = [at_threshold(name, scores, schema.classes[model.positive or 0], target)]
    else:
        every = every + scores["weak_classes"]
    lines = [difference(name, schema, group) for group in told]
    lines += counted_rest("did worse", schema, told, every)
    return (lines, cut) if target else (lines + cut, [])


def details(model: ModelScores) -> list[Note]:
    ranked, schema = model.ranked, model.schema
    wrong = ranked[ranked["too_small"] & (ranked["correct"] == 0)]
    lines = []
    if len(wrong) and model.correct.any():
        example = model.named(wrong.loc[wrong["n"].idxmax()])
        lines.append(small_and_wrong(schema, example, len(wrong)))
    positive = None if model.positive is None else schema.classes[model.positive]
    return [*lines, overall(model.summary, positive)]
