"""What `tag` found, as sentences and as a page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gmbm_utils.core.dataset import UNKNOWN, Files
from gmbm_utils.core.words import Level, counted, level_of, option, quoted, some, worded
from gmbm_utils.framework.tagging import NEARLY_ALL
from gmbm_utils.tools.output import web

_TITLE = "Model-labelled tags"
_PICTURES = 8
_SURE = 0.8


@dataclass(frozen=True)
class Attribute:
    name: str
    values: list[str]
    chances: np.ndarray  # [n, values]
    person: np.ndarray  # the codes that a person wrote, and UNKNOWN elsewhere

    @property
    def is_own(self) -> np.ndarray:
        return self.person != UNKNOWN

    @property
    def codes(self) -> np.ndarray:
        return np.where(self.is_own, self.person, self.chances.argmax(1))

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.values))


@worded(Level.FINDING)
def model_labelled(model: str) -> str:
    return f"These tags are model-labelled, by {model}, and some will be wrong."


@worded(Level.FINDING)
def tagged(attribute: Attribute) -> str:
    counts = some(
        (f"{n:,} {quoted(x)}" for x, n in zip(attribute.values, attribute.counts, strict=True)), 10
    )
    unsure = ((attribute.chances.max(1) < _SURE) & ~attribute.is_own).sum()
    own = (
        f" Kept {counted(attribute.is_own.sum(), 'cell')} that you wrote."
        if attribute.is_own.any()
        else ""
    )
    return f"{quoted(attribute.name)}: {counts}. Close calls: {unsure:,}.{own}"


@worded(Level.WARNING)
def nearly_all(name: str, value: str, share: float) -> str:
    return (
        f"nearly every image ({share:.0%}) gets {quoted(value)}, so {quoted(name)} can show "
        "little. Either the images are alike in this, or the phrases do not fit them: try others."
    )


@worded()
def was_spread(sample: int, images: int, backbone: str) -> str:
    return (
        f"The text model saw {sample:,} of the {images:,} images, and a head on {backbone} spread "
        f"its tags to the rest. To show it more, raise {option('sample')}."
    )


@worded(Level.FINDING)
def next_step(page: Path | None) -> str:
    return (
        f"Next: look at the least sure images{f' in {page}' if page else ''}. Correct any wrong "
        f"cells and tag that table into a new file, then name the column with {option('bias')} in "
        "`audit` or `fit`."
    )


def findings(attributes: Sequence[Attribute], model: str) -> list[str]:
    lines: list[str] = [model_labelled(model), *map(tagged, attributes)]
    for each in attributes:
        if (share := each.counts.max() / len(each.codes)) >= NEARLY_ALL:
            lines.append(nearly_all(each.name, each.values[each.counts.argmax()], share))
    return lines


def to_html(
    attributes: Sequence[Attribute],
    lines: Sequence[str],
    notes: Sequence[str],
    files: Files,
    rows: Sequence[int],
) -> str:
    def pictures(places: np.ndarray) -> list[dict[str, str]]:
        found = web.thumbnails([files.paths[i] for i in places], files.window, web.LARGE)
        return [
            {"name": f"Row {rows[i]}: {files.paths[i].name}", "row": str(rows[i]), **each}
            for i, each in zip(places, found, strict=True)
        ]

    def value(attribute: Attribute, code: int) -> dict[str, Any]:
        places = np.flatnonzero((attribute.codes == code) & ~attribute.is_own)
        doubts = np.delete(attribute.chances[places], code, 1).sum(1)
        ranked = places[np.argsort(doubts, kind="stable")]
        surest = ranked[: min(_PICTURES, (len(ranked) + 1) // 2)]
        return {
            "phrase": attribute.values[code],
            "n": attribute.counts[code],
            "Surest": pictures(surest),
            "Least sure": pictures(ranked[len(surest) :][::-1][:_PICTURES]),
        }

    warnings = [x for x in (*lines, *notes) if level_of(x) is Level.WARNING]
    return web.render(
        "tags",
        title=_TITLE,
        findings=[x for x in lines if x not in warnings],
        warnings=warnings,
        notes=notes,
        attributes={x.name: [value(x, i) for i in range(len(x.values))] for x in attributes},
        next_step=next_step(None),
    )


def page(html: str, table_digest: str) -> str:
    return web.page(_TITLE, f"{html}<!-- {table_digest} -->")


def is_ours(path: Path) -> bool:
    with path.open("rb") as stream:
        return f"<title>{_TITLE}</title>".encode() in stream.read(400)
