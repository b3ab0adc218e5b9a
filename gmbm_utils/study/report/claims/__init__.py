"""The paper's claims, each quoted, with our evidence and a computed verdict."""

from itertools import chain

import pandas as pd

from gmbm_utils.engine.core.table import Table
from gmbm_utils.study.plan import HEADLINE, celeba_of
from gmbm_utils.study.report import verdicts
from gmbm_utils.study.report.claims import digits, photos, reasoning
from gmbm_utils.study.report.claims.evidence import Claim, Claims, Evidence
from gmbm_utils.study.report.grid import provenance
from gmbm_utils.study.report.our_tables import beside_committed
from gmbm_utils.study.report.setup import DIFFERENCES, settings_table
from gmbm_utils.study.report.verdicts import Finding
from gmbm_utils.study.results import Results

_KINDS = {"Mathematics": "Algebra", "The paper against itself": "Misprints"}
_VERDICTS = [
    verdicts.HOLDS,
    verdicts.FAILS,
    verdicts.INCONCLUSIVE,
    verdicts.UNJUDGED,
    verdicts.NOT_RUN,
]


def _judge_all(results: Results) -> dict[str, list[tuple[Claim, Finding]]]:
    e = Evidence(results)

    def on_digits(claims: Claims) -> list[tuple[Claim, Finding]]:
        return [(claim, e.capped(finding)) for claim, finding in claims]

    return {
        "Accuracy on FB-CMNIST": on_digits(digits.accuracy(e)),
        "What each stage adds": on_digits(digits.stages(e)),
        "Bias amplification": on_digits(digits.amplification(e)),
        "Latent space": on_digits(digits.latent_space(e)),
        "CelebA and COCO": list(photos.photographs(e)),
        "Mathematics": list(reasoning.mathematics()),
        "The paper against itself": [*reasoning.consistency(), *photos.misprints(e)],
    }


def _table(title: str, claims: list[tuple[Claim, Finding]], *notes: str) -> Table:
    rows = [(str(claim), found.verdict, found.evidence) for claim, found in claims]
    return Table(title, pd.DataFrame(rows, columns=["Claim", "Verdict", "Evidence"]), notes)


def claim_tables(results: Results) -> dict[str, Table]:
    source = f"From the {results.profile} profile."
    return {
        title: _table(title, claims) if title in _KINDS else _table(title, claims, source)
        for title, claims in _judge_all(results).items()
    }


def main_verdicts(results: Results) -> dict[str, str]:
    """Judge the claims that the report tells of, by their names."""
    every = chain(*_judge_all(results).values())
    return {claim.main: found.verdict for claim, found in every if claim.main}


def tally(results: Results) -> Table:
    counts = pd.concat(
        table.frame.assign(Kind=_KINDS.get(title, "Experiments"))
        for title, table in claim_tables(results).items()
    )
    frame = pd.crosstab(counts["Kind"], counts["Verdict"])
    frame = frame.reindex(["Experiments", *_KINDS.values()], columns=_VERDICTS, fill_value=0)
    caption = "All verdicts, by kind. A misprint is not a failed experiment."
    return Table(caption, frame.rename(columns=str.capitalize).reset_index())


def gives_verdicts(results: Results) -> bool:
    return results.profile not in ("quick", "tiny")


def _section(title: str, claims: list[tuple[Claim, Finding]]) -> str:
    _, body = _table(title, claims).to_markdown().split("\n\n", 1)
    return f"## {title}\n\n{body}"


def claims_page(results: Results, committed: Results | None = None) -> str:
    """A short profile gives no verdicts: it shows its numbers, then the `committed` verdicts."""
    if committed is not None and not gives_verdicts(results):
        return (
            f"# The {results.profile} profile gives no verdicts\n\nOne short run cannot settle a "
            "claim. Here are its numbers beside the committed ones, on which the verdicts below "
            f"rest.\n\n{beside_committed(results, committed, HEADLINE).to_markdown()}\n"
            + claims_page(committed)
        )
    datasets = "fb-cmnist", celeba_of(results.profile), "coco"
    data = " ".join(provenance(results, name) for name in datasets)
    judged = _judge_all(results)
    parts = [
        "# The paper's claims, judged",
        "Evidence such as `+2.0 [+1.1, +2.9]` is a gain with its 95% interval. Where a claim names "
        "no size, the threshold is ours and is stated. [The rule](#the-rule) and "
        "[our set-up](#our-set-up) are below.",
        _section("The main claims", [x for x in chain(*judged.values()) if x[0].main]),
        f"Measured with the {results.profile} profile. {data}",
        tally(results).to_markdown(),
        *(_section(title, [x for x in each if not x[0].main]) for title, each in judged.items()),
        "## The rule",
        verdicts.RULE,
        "## Our set-up",
        DIFFERENCES,
        settings_table(results).to_markdown(),
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"
