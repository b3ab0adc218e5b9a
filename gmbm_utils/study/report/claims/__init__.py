"""The paper's claims, each quoted, with our evidence and a computed verdict."""

from dataclasses import replace

import pandas as pd

from gmbm_utils.engine.core.table import Table
from gmbm_utils.study.plan import HEADLINE, PHOTOS
from gmbm_utils.study.report import verdicts
from gmbm_utils.study.report.claims import digits, photos, reasoning
from gmbm_utils.study.report.claims.evidence import Claims, Evidence
from gmbm_utils.study.report.grid import provenance
from gmbm_utils.study.report.our_tables import beside_committed
from gmbm_utils.study.report.setup import DIFFERENCES, settings_table
from gmbm_utils.study.results import Results

_KINDS = {"Mathematics": "Algebra", "The paper against itself": "Misprints"}
_VERDICTS = [
    verdicts.HOLDS,
    verdicts.FAILS,
    verdicts.INCONCLUSIVE,
    verdicts.UNJUDGED,
    verdicts.NOT_RUN,
]


def claim_tables(results: Results) -> dict[str, Table]:
    e = Evidence(results)

    def on_digits(claims: Claims) -> Claims:
        return ((claim, e.capped("fb-cmnist", finding)) for claim, finding in claims)

    sections = {
        "Accuracy on FB-CMNIST": on_digits(digits.accuracy(e)),
        "What each stage adds": on_digits(digits.stages(e)),
        "Bias amplification": on_digits(digits.amplification(e)),
        "Latent space": on_digits(digits.latent_space(e)),
        "CelebA and COCO": photos.photographs(e),
        "Mathematics": reasoning.mathematics(),
        "The paper against itself": iter([*reasoning.consistency(), *photos.misprints(e)]),
    }
    columns = ["Claim", "Verdict", "Evidence"]
    return {
        title: Table(
            title,
            pd.DataFrame([(c, f.verdict, f.evidence) for c, f in claims], columns=columns),
            () if title in _KINDS else (f"From the {results.profile} profile.",),
        )
        for title, claims in sections.items()
    }


def tally(results: Results) -> Table:
    counts = pd.concat(
        table.frame.assign(Kind=_KINDS.get(title, "Experiments"))
        for title, table in claim_tables(results).items()
    )
    frame = pd.crosstab(counts["Kind"], counts["Verdict"])
    frame = frame.reindex(["Experiments", *_KINDS.values()], columns=_VERDICTS, fill_value=0)
    caption = "The verdicts by kind. A misprint is not a failed experiment."
    return Table(caption, frame.rename(columns=str.capitalize).reset_index())


def gives_verdicts(results: Results) -> bool:
    return results.profile not in ("quick", "tiny")


def _section(table: Table) -> str:
    _, body = replace(table, notes=()).to_markdown().split("\n\n", 1)
    return f"## {table.caption}\n\n{body}"


def claims_page(results: Results, committed: Results | None = None) -> str:
    """A short profile gives no verdicts: it shows its numbers, then the `committed` verdicts."""
    if committed is not None and not gives_verdicts(results):
        return (
            f"# The {results.profile} profile gives no verdicts\n\nOne short run cannot settle a "
            "claim. Here are its numbers beside the committed ones, on which the verdicts below "
            f"rest.\n\n{beside_committed(results, committed, HEADLINE).to_markdown()}\n"
            + claims_page(committed)
        )
    data = " ".join(provenance(results, name) for name in ("fb-cmnist", *PHOTOS))
    parts = [
        "# The paper's claims, judged",
        tally(results).to_markdown(),
        f"Measured with the {results.profile} profile. {data} Evidence such as `+2.0 [+1.1, +2.9]` "
        "is a gain with its 95% interval. Where a claim names no size, the threshold is ours and "
        "is stated. [The rule](#the-rule) and [our set-up](#our-set-up) are below.",
        *map(_section, claim_tables(results).values()),
        "## The rule",
        verdicts.RULE,
        "## Our set-up",
        DIFFERENCES,
        settings_table(results).to_markdown(),
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"
