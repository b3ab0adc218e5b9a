"""The report and its summary, with every number from the results."""

from functools import partial

from gmbm_utils.engine.core.notes import plural
from gmbm_utils.study.plan import HARDEST_Q, SEARCHED, celeba_of, stored_q
from gmbm_utils.study.report import published, trial
from gmbm_utils.study.report.claims import main_verdicts
from gmbm_utils.study.report.grid import NOT_RUN
from gmbm_utils.study.report.lines import Pair
from gmbm_utils.study.report.setup import RELEASE
from gmbm_utils.study.report.verdicts import FEWEST_SEEDS, difference
from gmbm_utils.study.results import FAILED, Results


def _mean(
    results: Results,
    method: str,
    dataset: str = "fb-cmnist",
    metric: str = "unbiased",
    q: float = HARDEST_Q,
    digits: int = 1,
    with_interval: bool = False,
) -> str:
    values = results.values(dataset, stored_q(dataset, q), method, metric)
    if values.empty or values.hasnans:
        return FAILED if values.hasnans else NOT_RUN
    if len(values) < FEWEST_SEEDS:
        return f"{values.mean():.{digits}f} on {plural(len(values), 'seed')}"
    if with_interval and (found := difference(values, 0)):
        return found.show(digits).replace("+", "")
    return f"{values.mean():.{digits}f}"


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
        interval=partial(_mean, results, with_interval=True),
        lead=lambda *pair, **where: Pair(*pair, **where).shown(results),
        printed_lead=lambda *where: f"{published.lead(*where):+.1f}",
        size=lambda dataset, part: f"{(results.data_used(dataset) or {}).get(part, 0):,}",
        verdict=main_verdicts(results),
        control=trial.control(results),
        paper=published.TABLES,
        qs=published.QS,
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
