"""The report and its summary, with every number from the results."""

from collections import Counter
from functools import partial

import pandas as pd

from gmbm_utils.engine.core.notes import plural
from gmbm_utils.study import variants
from gmbm_utils.study.plan import HARDEST_Q, SEARCHED, celeba_of, stored_q
from gmbm_utils.study.report import as_released, explanations, published, trial
from gmbm_utils.study.report.claims import main_verdicts
from gmbm_utils.study.report.grid import NOT_RUN
from gmbm_utils.study.report.lines import Pair
from gmbm_utils.study.report.setup import RELEASE
from gmbm_utils.study.report.verdicts import FEWEST_SEEDS
from gmbm_utils.study.results import FAILED, Results


def _mean(
    results: Results,
    method: str,
    dataset: str = "fb-cmnist",
    metric: str = "unbiased",
    q: float = HARDEST_Q,
    digits: int = 1,
) -> str:
    values = results.values(dataset, stored_q(dataset, q), method, metric)
    if values.empty or values.hasnans:
        return FAILED if values.hasnans else NOT_RUN
    if len(values) < FEWEST_SEEDS:
        return f"{values.mean():.{digits}f} ({plural(len(values), 'seed')})"
    return f"{values.mean():.{digits}f}"


def _weights(results: Results, method: str) -> str:
    """Word the range of the six shortcuts' mean weights."""
    means = pd.Series(x.mean() for x in explanations.attention_weights(results, method, 6))
    return NOT_RUN if means.hasnans else f"{means.min():.2f} to {means.max():.2f}"


def _falls(results: Results, method: str) -> str:
    """Word the penalty's means in the first epoch and the last."""
    means = explanations.by_epoch(results, method).mean(axis=1)
    return NOT_RUN if means.empty else f"{means.iloc[0]:.1f} to {means.iloc[-1]:.1f}"


def _traded(results: Results) -> tuple[int, int]:
    """Count the faces that GMBM gains on ERM among the rare men, and loses among the rest."""
    changes: Counter[bool] = Counter()
    for method, sign in (("gmbm", 1), ("erm", -1)):
        for record in results.records_of(celeba_of(results.profile), None, method):
            for group, answers in record["correct"].items():
                is_rare = group.startswith("1") and group != "1-0-0"
                changes[is_rare] += sign * answers.count("1")
    return changes[True], -changes[False]


def _core_hours(results: Results) -> int:
    on_cpu = (x["history"] for x in results.records.values() if x.get("device") == "cpu")
    return round(sum(sum(history["core_seconds"]) for history in on_cpu) / 3600)


def _fill_template(name: str, results: Results) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("gmbm_utils.study.report"),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    return environment.get_template(f"{name}.md.jinja").render(
        mean=partial(_mean, results),
        weights=partial(_weights, results),
        falls=partial(_falls, results),
        traded=_traded(results),
        hours=_core_hours(results),
        lead=lambda *pair, **where: Pair(*pair, **where).shown(results),
        printed_lead=lambda *where: f"{published.lead(*where):+.1f}",
        size=lambda dataset, part: f"{(results.data_used(dataset) or {}).get(part, 0):,}",
        verdict=main_verdicts(results),
        control=trial.control(results),
        title=variants.title,
        stages=as_released.STAGES,
        published_stages=as_released.PUBLISHED,
        paper=published.TABLES,
        searched=SEARCHED,
        faces=celeba_of(results.profile),
        release=RELEASE,
    )


def summary(results: Results) -> str:
    """The findings that a newcomer should leave with, in Markdown."""
    return _fill_template("summary", results)


def report(results: Results) -> str:
    """`docs/report.md`. A test checks its words against the intervals beside them."""
    return _fill_template("report", results)
