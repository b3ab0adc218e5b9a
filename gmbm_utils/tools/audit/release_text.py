"""Should a model replace another, or be released? As sentences. Each `@finding` is one kind."""

import math

from gmbm_utils.engine.core.dataset import Schema
from gmbm_utils.engine.core.notes import Note, Text, plural, quote
from gmbm_utils.errors import option
from gmbm_utils.tools.audit.audit_text import Facts, counted_rest, finding, more_rows
from gmbm_utils.tools.audit.figures import change, group_name, rounded_up, with_interval
from gmbm_utils.tools.audit.findings import SETTLES
from gmbm_utils.tools.audit.gate import NEAR
from gmbm_utils.tools.audit.groupings import Kind

_MEASURES = {
    "groups": "the mean over groups",
    "accuracy": "accuracy",
    "auroc": "AUROC",
    "conflicts": "accuracy on the rows that go against a shortcut",
    "agreeing": "accuracy on the rows that go with the shortcuts",
}
_STANDS_OUT = 1.5  # times the overall fall. Below that, naming one group would single it out


def _reason(schema: Schema, found: Facts, sign: int) -> str:
    """Word the broadest evidence in one direction. For a fall, also say who is hit hardest."""
    verb = "rose" if sign > 0 else "fell"
    moves = [(x, x["yardstick"]) for x in found["leading_gains" if sign > 0 else "leading"]]
    if sign < 0:
        moves += [(x, x["before"]) for x in found["worse"]]
    in_groups = [
        f"accuracy on {group_name(schema, group)} {verb} from {before:.1f} to "
        f"{group['accuracy']:.1f}"
        for group, before in moves[:1]
    ]
    for name, title in _MEASURES.items():
        each = found["overall"].get(name)
        if each and (each["low"] > 0 if sign > 0 else each["high"] < 0):
            overall = f"{title} {verb} from {each['before']:.1f} to {each['after']:.1f}"
            falls = [before - group["accuracy"] for group, before in moves[:1]]
            stands_out = sign < 0 and any(x > _STANDS_OUT * -each["change"] for x in falls)
            return f"{overall}, and {in_groups[0]}" if stands_out else overall
    return in_groups[0] if in_groups else f"some groups {verb}"


@finding
def decision(new: str, old: str, schema: Schema, found: Facts, rows: str = "rows") -> Text:
    """Word whether the new model should replace the old.

    `rows` says what the scored rows are.
    """
    up, down = _reason(schema, found, 1), _reason(schema, found, -1)
    hidden, overall = found["hidden"], found["overall"]
    verdict = {
        "better": f"{new} does better than {old}, but is unsettled for "
        f"{group_name(schema, hidden)} (n = {hidden['n']:,}): {up}, yet a fall of up to "
        f"{hidden['gap']:.0f} points could be hidden there.",
        "worse": f"{new} does worse than {old}: {down}. No group clearly did better.",
        "trade-off": f"Against {old}, {new} is a trade-off: {up}, but {down}.",
        "alike": f"{new} does about as well as {old}, so either will do.",
        "undecided": f"These rows cannot tell whether {new} is better than {old}.",
    }[found["decision"]]
    if found["can_replace"]:
        verdict = f"{new} can replace {old}: {up}, and no group with enough rows fell far."
    if small := found["small_fall"]:
        verdict += (
            f" The group {group_name(schema, small)} fell from {small['before']:.1f} to "
            f"{small['accuracy']:.1f}, but is too small to judge (n = {small['n']:,})."
        )
    total, changes = overall["accuracy"]["n"], []
    for name in ("accuracy", "auroc", "groups"):
        if (each := overall.get(name)) and not math.isnan(each["change"]):
            some = (
                f", on the {plural(each['n'], 'row')} with every attribute,"
                if each["n"] < total
                else ""
            )
            changes.append(
                f"{_MEASURES[name]}{some} went from {each['before']:.1f} to {each['after']:.1f}, "
                f"or {change(each)}"
            )
    intervals = "Brackets are 95% intervals"
    if overall["confidence"] > 95:
        intervals += ", widened because several things were compared"
    return (
        verdict[0].upper() + verdict[1:],
        f"On {total:,} {rows}, {'; '.join(changes)}. {intervals}.",
    )


@finding
def gain_hidden() -> str:
    return (
        "These rows share any shortcut of the training rows. So with no attributes, they show what "
        "doing without it costs, and cannot show what it gains."
    )


@finding
def classes_weighed_alike(cost: float) -> str:
    return (
        f"Weighing the classes alike, though some are more common, costs {cost:.1f} points of "
        "accuracy. The cap on the price counts the mean over classes, and so leaves that out."
    )


@finding
def moved(new: str, schema: Schema, group: Facts) -> str:
    verb = "fell" if group["accuracy"] < group["yardstick"] else "rose"
    return (
        f"With {new}, {group_name(schema, group)} {verb} from {group['yardstick']:.1f}% right to "
        f"{group['accuracy']:.1f}% (n = {group['n']:,})."
    )


@finding
def no_clear_fall(new: str, schema: Schema, hidden: Facts) -> str:
    if hidden["gap"] <= SETTLES:
        gap = max(hidden["gap"], 0.1)
        return (
            f"With {new}, no group with enough rows fell by more than {gap:.1f} points, at 95% "
            "confidence."
        )
    return (
        f"With {new}, a fall of up to {hidden['gap']:.0f} points could be hidden, in "
        f"{group_name(schema, hidden)} (n = {hidden['n']:,})."
    )


def group_changes(new: str, schema: Schema, found: Facts) -> list[Note]:
    """Every fall and every gain, told or counted."""
    falls, gains = found["leading"], found["leading_gains"]
    return [
        *(moved(new, schema, group) for group in falls + gains),
        *counted_rest("fell", schema, falls, found["surely_worse"] + found["conflicts"]),
        *counted_rest("rose", schema, gains, found["surely_better"]),
    ]


def compared(new: str, old: str, schema: Schema, found: Facts) -> list[Note]:
    lines = [decision(new, old, schema, found), *group_changes(new, schema, found)]
    is_told = found["decision"] in ("worse", "trade-off", "better") and not found["can_replace"]
    return lines if is_told else [*lines, no_clear_fall(new, schema, found["hidden"])]


def debiasing_verdict(
    new: str, old: str, schema: Schema, found: Facts, evidence: Facts, rows: str
) -> list[Note]:
    """The verdict of `fit` and `repair`."""
    is_hidden = evidence["is_gain_hidden"] and evidence["outcome"] != "helped"
    lines = [decision(new, old, schema, found, rows)]
    cost = min(evidence["groups"]["change"], 0) - evidence["accuracy"]["change"]
    if not schema.attributes and evidence["accuracy"]["high"] < 0 and cost >= 1:
        lines.append(classes_weighed_alike(cost))
    return [*lines, gain_hidden()] if is_hidden else lines


def rows_that_settle(evidence: Facts, share_scored: float) -> str:
    """Word how many rows would settle it, where only a share of them is scored."""
    rows = rounded_up(evidence["groups"]["rows_each"] / share_scored)
    return more_rows({"rows_each": rows}, "a fall")


@finding
def next_step(new: str, old: str, schema: Schema, found: Facts) -> str:
    if found["decision"] == "worse":
        return f"Next: keep {old}, and look for what changed in the data or the training of {new}."
    if found["decision"] == "trade-off":
        are_classes = all(group["kind"] == Kind.CLASS.value for group in found["leading"])
        if are_classes and found["overall"].get("auroc", {}).get("low", 0) > 0:
            rates = f"{option('sensitivity')} or {option('specificity')}"
            return f"Next: {new} ranks the rows better, so compare the two at one {rates}."
        where = group_name(schema, found["leading"][0]) if found["leading"] else "all rows"
        return (
            f"Next: look at the new errors on {where}, and decide whether the gain is worth them."
        )
    if found["hidden"]["rows_each"]:
        return f"Next: keep {old} for now, and {more_rows(found['hidden'], 'a fall')}."
    return f"Next: use {new}, and audit it on rows from where it will be used."


@finding
def gate(model: str, schema: Schema, found: Facts) -> str:
    rules = {
        "floor": f"no group is under {100 * (found['floor'] or 0):g}% right",
        "margin": f"no group falls by more than {100 * (found['margin'] or 0):g} points",
    }
    if found["verdict"] == "pass":
        held = " and ".join(text for rule, text in rules.items() if found[rule] is not None)
        return f"{model} passes: at 95% confidence, {held}."
    group, rule = found["group"], rules[found["rule"]]
    if guess := found.get("guess"):
        role = {"split": "the split", "subject": "the subjects"}[guess["option"]]
        return (
            f"Whether {model} passes depends on whether the column {quote(guess['column'])} holds "
            f"{role}, which we can only guess."
        )
    if dropped := found.get("dropped"):
        return (
            f"These rows cannot tell whether {model} passes: the scored ones do, but "
            f"{plural(dropped, 'row')} with a label went unscored."
        )
    seen = f"there is no scored row of {group_name(schema, group)}"
    if group["n"]:
        style = ".1f" if found["rule"] == "floor" else "+.1f"
        value = with_interval(group["value"], group["low"], group["high"], style)
        what = "the accuracy" if found["rule"] == "floor" else "the change"
        seen = f"{what} on {group_name(schema, group)} is {value} (n = {group['n']:,})"
    if found["verdict"] == "fail":
        return f"{model} fails the rule that {rule}: {seen}."
    why = "which is too few to judge" if group.get("too_small") else "which may be either side"
    return (
        f"These rows cannot tell whether {model} passes the rule that {rule}: {seen}"
        f"{f', {why}' if group['n'] else ''}."
    )


@finding
def gate_step(model: str, schema: Schema, found: Facts) -> str:
    if found["verdict"] == "pass":
        return f"Next: release {model}, and audit it on rows from where it will be used."
    if found["verdict"] == "fail":
        where = group_name(schema, found["group"])
        return f"Next: do not release {model}. Look at its errors on {where}, and at their labels."
    if guess := found.get("guess"):
        name = guess["option"]
        return (
            f"Next: if it does, pass {option(name, guess['column'])}. If not, pass "
            f"{option(name, 'none')}."
        )
    if found.get("dropped"):
        return (
            "Next: give every row an answer, so that none is dropped. For a blank attribute, pass "
            f"{option('keep_blank', True)}."
        )
    return (
        f"Next: bring each group to about {found['rows_each']:,} rows. That settles it, unless a "
        f"group lies within {NEAR} points of the limit."
    )
