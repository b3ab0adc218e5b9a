"""What `tag` found, as sentences and as a page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from gmbm_utils.engine.core.notes import Level, as_note, level_of, quote, some
from gmbm_utils.engine.framework.tagging import NEARLY_ALL
from gmbm_utils.errors import option
from gmbm_utils.tools import review
from gmbm_utils.tools.output import web
from gmbm_utils.tools.review import Column

_TITLE = "Model-labelled tags"
_SURE = 0.8


@as_note(Level.FINDING)
def model_labelled(model: str) -> str:
    return f"These tags are model-labelled, by {model}."


@as_note(Level.FINDING)
def tagged(column: Column) -> str:
    sizes = np.bincount(column.codes, minlength=len(column.values))
    counts = some((f"{n:,} {quote(x)}" for x, n in zip(column.values, sizes, strict=True)), 10)
    unsure = ((softmax(column.logits, axis=1).max(1) < _SURE) & ~column.is_marked).sum()
    text = f"{quote(column.name)}: {counts}. Close calls: {unsure:,}."
    if column.is_marked.any():  # `review.marks_kept` then says what is known
        return text
    return f"{text} Unchecked: any share may be wrong, until you confirm the page's sample."


@as_note(Level.WARNING)
def fit_no_image(name: str, phrases: Sequence[str]) -> str:
    return (
        f"no image clearly shows {some(map(quote, phrases), 10)}, so where {quote(name)} says "
        "so, it is only the least bad fit. Try other words."
    )


@as_note(Level.WARNING)
def nearly_all(name: str, value: str, share: float) -> str:
    return (
        f"nearly every image ({share:.0%}) gets {quote(value)}, so {quote(name)} can show "
        "little. Either the images are alike in this, or the phrases do not fit them: try others."
    )


@as_note()
def was_spread(sample: int, images: int, backbone: str) -> str:
    return (
        f"The text model saw {sample:,} of the {images:,} images, and a head on {backbone} spread "
        f"its tags to the rest. To show it more, raise {option('sample')}."
    )


@as_note(Level.FINDING)
def next_step(page: Path | None) -> str:
    return (
        f"Next: check the pictures{f' in {page}' if page else ''}, and give any corrections as "
        f"{option('marks')}. Then name the column with {option('bias')} in `audit` or `fit`."
    )


def findings(columns: Sequence[Column], unfit: Mapping[str, list[str]], model: str) -> list[str]:
    lines: list[str] = [model_labelled(model), *map(tagged, columns)]
    lines += [review.marks_kept(each) for each in columns if each.is_marked.any()]
    lines += [fit_no_image(name, phrases) for name, phrases in unfit.items() if phrases]
    for each in columns:
        counts = np.bincount(each.codes)
        if (share := counts.max() / len(each.codes)) >= NEARLY_ALL:
            lines.append(nearly_all(each.name, each.values[int(counts.argmax())], share))
    return lines


def to_html(
    blocks: Sequence[dict[str, Any]],
    saving: Mapping[str, str],
    lines: Sequence[str],
    notes: Sequence[str],
) -> str:
    warnings = [x for x in (*lines, *notes) if level_of(x) is Level.WARNING]
    return web.render(
        "tags",
        title=_TITLE,
        findings=[x for x in lines if x not in warnings],
        warnings=warnings,
        notes=notes,
        blocks=blocks,
        saving=saving,
        next_step=next_step(None),
    )


def page(html: str, table_digest: str) -> str:
    return web.page(_TITLE, f"{html}<!-- {table_digest} -->")


def is_ours(path: Path) -> bool:
    with path.open("rb") as stream:
        return f"<title>{_TITLE}</title>".encode() in stream.read(400)
