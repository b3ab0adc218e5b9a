"""The fine-tuned trial on faces: its control, its verdicts and its tables."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from gmbm_utils.engine.core.table import Table
from gmbm_utils.engine.datasets.celeba import FOLDS
from gmbm_utils.study import plan, pooled, variants
from gmbm_utils.study.plan import CONTROL, TUNED_CELEBA
from gmbm_utils.study.report import published
from gmbm_utils.study.report.grid import grid
from gmbm_utils.study.report.lines import ATTRIBUTES, Pair, attribute_columns, method_rows
from gmbm_utils.study.report.stored import Place, stored_comparison
from gmbm_utils.study.report.verdicts import (
    HOLDS,
    INCONCLUSIVE,
    UNJUDGED,
    Difference,
    Finding,
    fact,
)
from gmbm_utils.study.results import Results

_LEAST_SCORE, _LEAST_LEAD = 90, 2
_PAIRS = [
    ("gmbm", "erm"), ("gmbm", "badd"), ("gmbm", "abil"), ("gmbm", "logit-adjustment"),
    ("badd", "erm"), ("logit-adjustment", "erm"), ("gmbm-skewed", "erm"),
    ("gmbm-skewed", "badd-skewed"), ("gmbm", "gmbm-skewed"), ("gmbm", "gmbm-lambda-0"),
    ("abil-per-value", "abil"),
]  # fmt: skip
_ENCODERS = (
    "BAdd and GMBM share their frozen encoders, which were trained on balanced groups. The "
    "release's are trained on the skewed rows."
)


def control(results: Results) -> Finding:
    """Whether BAdd works here as its authors report. If not, the recipe can judge nothing."""
    pair = Pair("badd", "erm", CONTROL)
    if (lead := pair.difference(results)) is None:
        return Finding(UNJUDGED, f"BAdd on Biased UTKFace: {pair.lack(results)}.")
    score = pair.scores(results)[0].mean()
    return fact(
        score >= _LEAST_SCORE and lead.gain >= _LEAST_LEAD,
        f"On Biased UTKFace, BAdd must reach {_LEAST_SCORE} and lead ERM by {_LEAST_LEAD}. It has "
        f"{score:.1f}, and leads by {lead.show()} over {lead.seeds} seeds.",
    )


def pooled_lead(
    results: Results, method: str, rival: str, attributes: Sequence[int] = (0, 1)
) -> Difference | None:
    """Compute a lead over the images of CelebA's three folds, if both methods have them all."""
    if Pair(method, rival, TUNED_CELEBA).difference(results) is None:
        return None
    ours, theirs = (
        [record["correct"] for record in results.records_of(TUNED_CELEBA, None, name)[:FOLDS]]
        for name in (method, rival)
    )
    return Difference(*pooled.lead(ours, theirs, attributes), FOLDS)


def shown_lead(
    results: Results, method: str, rival: str, attributes: Sequence[int] = (0, 1)
) -> str:
    """The pooled lead, or why there is none."""
    lead = pooled_lead(results, method, rival, attributes)
    return lead.show() if lead else Pair(method, rival, TUNED_CELEBA).lack(results)


def celeba_verdict(results: Results, rival: str, method: str = "gmbm") -> Finding:
    """Whether GMBM beats `rival` on our sample of the paper's own task."""
    if (found := control(results)).verdict != HOLDS:
        return Finding(UNJUDGED, found.evidence)
    pair = Pair(method, rival, TUNED_CELEBA)
    if (lead := pooled_lead(results, method, rival)) is None:
        return Finding(UNJUDGED, pair.lack(results))
    ours, theirs = pair.scores(results)
    gaps = (ours - theirs).dropna()
    do_agree = (gaps * lead.gain > 0).all()
    return Finding(
        lead.verdict() if do_agree else INCONCLUSIVE,
        f"pooled: {lead.show()}; by fold: {', '.join(f'{gap:+.1f}' for gap in gaps)}",
    )


def overview(results: Results) -> Table:
    places = [Place(name, None) for name in plan.TUNED_PHOTOS]
    table = stored_comparison(results, plan.ON_TUNED_PHOTOS, places)
    return replace(
        table,
        caption=f"Faces, with every layer of a ResNet-18 fine-tuned. {table.caption}",
        notes=(f"The control: {control(results).evidence} {_ENCODERS}", *table.notes[1:]),
    )


def beside_table_4(results: Results) -> Table:
    return grid(
        results,
        "The task of Table 4 with every layer fine-tuned, on our sample of CelebA (%).",
        "Method",
        method_rows([*plan.ON_TUNED_PHOTOS, *plan.ON_TUNED_CELEBA]),
        attribute_columns(TUNED_CELEBA),
        published.TABLES["4"],
        [f"Each seed tests on another third of the images. {_ENCODERS}"],
    )


def pooled_leads(results: Results) -> Table:
    titles = ATTRIBUTES[TUNED_CELEBA].values()
    columns = {title: [j] for j, title in enumerate(titles)} | {"Their mean": [0, 1]}

    rows = [
        [
            " − ".join(map(variants.title, pair)),
            *(shown_lead(results, *pair, x) for x in columns.values()),
        ]
        for pair in _PAIRS
    ]
    note = (
        f"From the {results.profile} profile. Three folds score each image of our sample once. The "
        "95% intervals allow for which images were drawn, and not for the luck of training."
    )
    caption = "Paired leads in unbiased accuracy on fine-tuned CelebA, over the pooled images."
    return Table(caption, pd.DataFrame(rows, columns=["Lead", *columns]), (note,))
