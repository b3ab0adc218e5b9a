"""The photographs on which every layer learns: their control, and our tables beside the paper's."""

from dataclasses import replace

import pandas as pd

from gmbm_utils.engine.core.table import Table
from gmbm_utils.engine.datasets import benchmark
from gmbm_utils.study import plan, variants
from gmbm_utils.study.plan import CONTROL
from gmbm_utils.study.report.grid import Line, grid, provenance
from gmbm_utils.study.report.lines import ATTRIBUTES, Pair, lead_rows, method_rows
from gmbm_utils.study.report.stored import Place, stored_comparison
from gmbm_utils.study.report.verdicts import HOLDS, NOT_RUN, UNJUDGED, Finding, fact
from gmbm_utils.study.results import Results

CAUTIONS = {
    "celeba-tuned": "CelebA is at 64 pixels, and each seed tests on another third of it, so only "
    "its leads compare with the paper's.",
    "coco": "COCO is at 64 pixels, and our copy has centre crops with derived training labels, so "
    "only its leads compare with the paper's.",
}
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
    pair, published = Pair("badd", "erm", CONTROL), benchmark(CONTROL).published
    if (lead := pair.difference(results)) is None or published is None:
        return Finding(UNJUDGED, f"BAdd's lead on Biased UTKFace: {pair.lack(results)}.")
    score = pair.scores(results)[0].mean()
    return fact(
        score >= _LEAST_SCORE and lead.gain >= _LEAST_LEAD,
        f"On Biased UTKFace, BAdd must reach {_LEAST_SCORE} and lead ERM by {_LEAST_LEAD}. It has "
        f"{score:.1f}, where {published.at(None)['BAdd']} is published, and leads by {lead.show()} "
        f"over {lead.seeds} seeds.",
    )


def controlled(results: Results, finding: Finding) -> Finding:
    """Withhold a verdict on photographs, unless the control has passed."""
    if finding.verdict == NOT_RUN or (found := control(results)).verdict == HOLDS:
        return finding
    return Finding(UNJUDGED, found.evidence)


def other_faces(results: Results) -> Table:
    places = [Place(name, None) for name in plan.TUNED_UTKFACE]
    table = stored_comparison(results, plan.ON_TUNED_PHOTOS, places)
    return replace(
        table,
        caption=f"Other faces, with every layer of a ResNet-18 fine-tuned. {table.caption}",
        notes=(f"The control: {control(results).evidence} {_ENCODERS}", *table.notes[1:]),
    )


def beside_table_4(results: Results) -> Table:
    scores = {"unbiased": "Unbiased", "accuracy": "Accuracy"}
    amplification = {"sba": "SBA", "maba_release_base": "MABA"}
    address = {"dataset": plan.celeba_of(results.profile)}
    columns = [
        Line(title, address | {"metric": metric, "style": style})
        for metrics, style in ((scores, ".1f"), (amplification, ".2f"))
        for metric, title in metrics.items()
    ]
    paper_only = (*plan.PAPERS_BASELINES, *variants.WEIGHTINGS)
    rows = method_rows(name for name in plan.ON_CELEBA if name not in paper_only)
    caption = "Our controls on the task of Table 4, and what each cure costs in plain accuracy."
    return grid(results, caption, "Method", rows, columns, notes=[_ENCODERS])


def celeba_leads(results: Results) -> Table:
    faces = plan.celeba_of(results.profile)
    metrics = {title: f"unbiased:{name}" for name, title in ATTRIBUTES[faces].items()}
    metrics["Their mean"] = "unbiased"
    columns = [Line(title, {"dataset": faces, "metric": x}) for title, x in metrics.items()]
    rows = lead_rows(results, _PAIRS, columns)
    note = (
        f"From the {results.profile} profile. {provenance(results, faces)} The 95% intervals allow "
        "for the luck of training, and for which images were drawn."
    )
    caption = "Leads in unbiased accuracy on CelebA."
    return Table(caption, pd.DataFrame(rows, columns=["Lead", *metrics]), (note,))


def beside_table_5(results: Results) -> Table:
    moved = {"method": "erm", "rule": "moved_threshold:"}
    rows = method_rows(["erm", "logit-adjustment", "badd", "abil", "gmbm"], rule="")
    rows.insert(1, Line("ERM, threshold moved", moved))
    metrics = {
        "Unbiased": "unbiased",
        "Unbiased, the release's images": "strict:unbiased",
        "Accuracy": "accuracy",
    }
    columns = [
        Line(title, {"dataset": "coco", "metric": "{rule}" + x}) for title, x in metrics.items()
    ]
    count = results.values("coco", None, "erm", "strict:images")
    images = f"{count.max():,.0f}" if count.count() else "some"
    note = (
        f"The release keeps an image only if every caption is gendered, which leaves {images} of "
        "these. The moved threshold allows for the classes' sizes, and reads no attribute."
    )
    caption = "Our controls on the task of Table 5 (%)."
    return grid(results, caption, "Method", rows, columns, notes=[note, CAUTIONS["coco"]])
