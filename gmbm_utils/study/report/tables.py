"""The paper's Tables 1 to 9 and S1 to S10, drawn from `results.csv`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import pandas as pd

from gmbm_utils.engine.core.table import Table
from gmbm_utils.errors import check_choice
from gmbm_utils.models import WIDTH
from gmbm_utils.study import theory, variants
from gmbm_utils.study.plan import COCO_BASELINES, HARDEST_Q, MAIN, PAPERS_BASELINES, celeba_of
from gmbm_utils.study.report import published, staleness, trial
from gmbm_utils.study.report.benchmark_tables import BENCHMARK_TABLES
from gmbm_utils.study.report.grid import NOT_RUN, Line, grid
from gmbm_utils.study.report.lines import (
    Pair,
    attribute_columns,
    conclusion,
    method_rows,
    q_lines,
    users_rows,
)
from gmbm_utils.study.report.our_tables import OURS
from gmbm_utils.study.report.published import QS
from gmbm_utils.study.results import DATA_ONLY, Key, Results

_ALL = ("erm", *PAPERS_BASELINES, "badd", "gmbm")
_WEIGHTINGS = ("erm", "gmbm", *variants.WEIGHTINGS)
_TITLES = {"fb-cmnist": "FB-CMNIST", "celeba": "CelebA", "coco": "COCO"}
_MABA = {
    "base": "Base, mean",
    "base_variance": "Base, variance",
    "min_support": "Min-support, mean",
    "min_support_variance": "Min-support, variance",
    "weighted": "Weighted, mean",
}
_SAMPLER = "On digits every method has the sampler, and on photographs none has."
_AT_HARDEST = "At q = 0.99:"


def _paper(
    name: str,
    caption: str,
    corner: str,
    rows: Sequence[Line],
    columns: Sequence[Line],
    *notes: str,
    extended: bool = False,
) -> Callable[[Results], Table]:
    def draw(results: Results) -> Table:
        lead_in, pairs, digits = _CONCLUSIONS.get(name, ("", [], 1))
        pairs = [replace(pair, dataset=_stored_name(pair.dataset, results)) for pair in pairs]
        whole = (
            f"Table {name.upper()}. {caption}{conclusion(results, lead_in, *pairs, digits=digits)}"
        )
        every, across = ([_as_stored(x, results) for x in lines] for lines in (rows, columns))
        if extended:  # a user's rows stand beside GMBM's
            after = [row.key for row in rows].index("gmbm") + 1
            every[after:after] = users_rows(results, across)
        datasets = {x.address.get("dataset") for x in (*every, *across)}
        cautions = [text for dataset, text in trial.CAUTIONS.items() if dataset in datasets]
        all_notes = notes if results.profile == "paper" else (*notes, *cautions)
        return grid(results, whole, corner, every, across, published.TABLES[name], all_notes)

    return draw


def _stored_name(dataset: str, results: Results) -> str:
    return celeba_of(results.profile) if dataset == "celeba" else dataset


def _as_stored(line: Line, results: Results) -> Line:
    """Point a row or a column of CelebA's scores at the profile's split."""
    if line.address.get("dataset") != "celeba" or line.address.get("method") == DATA_ONLY:
        return line
    return replace(line, address={**line.address, "dataset": celeba_of(results.profile)})


def _against_erm(metric: str, *datasets: str) -> list[Pair]:
    return [Pair("gmbm", "erm", dataset, metric) for dataset in datasets or ["fb-cmnist"]]


# What each caption concludes: its first words, its comparisons, and their decimals.
_CONCLUSIONS = {
    "2": (_AT_HARDEST, _against_erm("sba_variance"), 2),
    "3": (_AT_HARDEST, [Pair("gmbm", rival) for rival in ("erm", "badd", "bc-bb")], 1),
    "4": ("In unbiased accuracy:", [Pair("gmbm", x, "celeba") for x in ("erm", "badd")], 1),
    "5": ("In unbiased accuracy:", [Pair("gmbm", x, "coco") for x in ("erm", "badd")], 1),
    "6": ("In base MABA at q = 0.99:", _against_erm("maba_release_base"), 1),
    "7": ("In base MABA:", _against_erm("maba_release_base", "celeba"), 2),
    "8": ("In base MABA:", _against_erm("maba_release_base", "coco"), 2),
    "9": ("", _against_erm("sba", "fb-cmnist", "celeba", "coco"), 2),
    "s1": (_AT_HARDEST, [Pair("abil", "erm"), Pair("gmbm", "abil")], 1),
    "s3": (_AT_HARDEST, [Pair("gmbm", rival) for rival in variants.WEIGHTINGS], 1),
    "s4": ("", [Pair("gmbm", rival, "celeba") for rival in variants.WEIGHTINGS], 1),
    "s6": (_AT_HARDEST, [Pair("gmbm", "abil", metric="inter_group_cosine:foreground")], 3),
    "s7": (_AT_HARDEST, [Pair("gmbm", "similarity-0.01-0.01")], 2),
    "s8": (_AT_HARDEST, [Pair("gmbm", "alternative-0.01-0.01")], 2),
}


def _maba(name: str, dataset: str, qs: Sequence[float | None]) -> Callable[[Results], Table]:
    rows = [
        Line(
            title if q is None else f"q = {q:.2f}: {title}",
            {"dataset": dataset, "q": q, "metric": f"maba_release_{variant}", "style": ".2f"},
            (q, variant),
        )
        for q in qs
        for variant, title in _MABA.items()
    ]
    caption = f"MABA on {_TITLES[dataset]}, in the release's convention."
    note = "results.csv also holds the convention printed in the paper."
    return _paper(name, caption, "Variant", rows, method_rows(MAIN), note)


def _sweep(name: str, penalty: str, caption: str) -> Callable[[Results], Table]:
    weights = variants.SWEEP_WEIGHTS[penalty]
    rows = [
        Line(f"q = {q:.2f}, β = {beta:g}", {"q": q, "beta": beta}, (q, beta))
        for q in QS
        for beta in weights
    ]
    address = {"method": penalty + "-{alpha:g}-{beta:g}", "metric": "unbiased", "style": ".2f"}
    columns = [Line(f"α = {alpha:g}", address | {"alpha": alpha}) for alpha in weights]
    note = "α weights the background, β the foreground."
    return _paper(name, caption, "Weights", rows, columns, note)


def _hyperparameters(results: Results) -> Table:
    used = {}
    if record := results.records.get(str(Key("fb-cmnist", HARDEST_Q, "gmbm", 0))):
        second, first = record["spec"], record["spec"]["parent"]
        used = {"T1": first["recipe"]["epochs"], "T2": second["recipe"]["epochs"], "d": WIDTH}
        used["rate"] = f"{first['recipe']['learning_rate']:g}, {first['recipe']['schedule']}"
        used["tuning_rate"] = second["recipe"]["learning_rate"]
        used |= {"beta": first["options"]["beta"], "lambda": second["options"]["weight"]}
    meanings = {
        "T1": "ABIL epochs",
        "T2": "GSFT epochs",
        "beta": "Weight of the bias loss, β",
        "lambda": "Weight of the gradient penalty, λ",
        "d": "Feature width",
        "rate": "ABIL's learning rate",
        "tuning_rate": "GSFT's learning rate",
    }
    rows = [
        (meaning, str(used.get(key, NOT_RUN)), str(published.TABLES["1"][key][0]))
        for key, meaning in meanings.items()
    ]
    note = (
        f"Read from the FB-CMNIST run of the {results.profile} profile. The paper's text has 80 + "
        "10 epochs."
    )
    return Table(
        "Table 1. Hyperparameters. Outside the paper profile, our first stage peaks at ten times "
        "the paper's learning rate.",
        pd.DataFrame(rows, columns=["Setting", "Used", "Published"]),
        (note,),
    )


def _metric_properties(results: Results) -> Table:
    shift = theory.metrics_under_shift()
    perfect = shift[shift["classifier"] == "perfect"].set_index("test q")
    rare = theory.rare_group_effect()
    rows = [
        (title, *published.METRIC_PROPERTIES[name])
        + tuple(f"{x:.2f}" for x in (rare[name], perfect[name].iloc[0], perfect[name].iloc[-1]))
        for name, title in theory.METRIC_TITLES.items()
    ]
    header = ["Metric", "Handles imbalance, published", "Robust to shift, published"]
    header += ["Uses training labels, published", "One rare group wrong, simulated"]
    header += ["Perfect model, no shift, simulated", "Perfect model, shifted, simulated"]
    note = (
        "Simulated labels, one seed, the release's MABA; a metric with the property scores near "
        "0. Rare group: 2 of 2,000 images are wrong. Shift: 60,000 training labels at q = 0.99, "
        "and 10,000 test labels at q = 0.99, then 0.1."
    )
    caption = (
        "Table S2. MABA's variants and SBA. Shift alone moves MABA, and a rare group moves SBA."
    )
    return Table(caption, pd.DataFrame(rows, columns=header), (note,))


def _geometry_rows() -> list[Line]:
    titles = {
        "norm_1": "Norm of bias 1", "norm_2": "Norm of bias 2", "norm": "Norm of h",
        "cosine_1": "Cosine of h and bias 1", "cosine_2": "Cosine of h and bias 2",
        "cosine_1_2": "Cosine of bias 1 and 2",
    }  # fmt: skip
    return [
        Line(f"{title}, {statistic}", {"metric": name + suffix, "style": style}, name + suffix)
        for name, title in titles.items()
        for statistic, suffix, style in (("mean", "", ".2f"), ("variance", "_variance", ".4f"))
    ]


def _shift_statistics(results: Results) -> Table:
    titles = {
        "chi2": "χ²",
        "p": "p-value",
        "kl_train_test": "KL, train → test",
        "kl_test_train": "KL, test → train",
    }
    rows = [Line(title, {"metric": name + ":{test}"}, name) for name, title in titles.items()]
    address = {"dataset": "celeba", "method": DATA_ONLY}
    columns = [
        Line("Random split", address | {"test": "original", "style": ".5g"}),
        Line("Custom test set", address | {"test": "custom", "style": ".4f"}),
    ]
    table = _paper(
        "s9",
        "CelebA's (lipstick, makeup) counts: only the custom test set is shifted.",
        "Statistic",
        rows,
        columns,
    )(results)
    record = results.records.get(str(Key("celeba", None, DATA_ONLY, 0)))
    sizes = f": {record['n_train']:,} training and {record['n_test']:,} test rows" if record else ""
    note = (
        f"From the attribute table alone{sizes}. As in the paper, the custom set is drawn from "
        "the whole table, so most of it is training data."
    )
    return replace(table, notes=(note,))


_SHIFT_ROWS = [
    Line(key.replace("-", ", "), {"metric": "delta_{test}:" + key}, key)
    for key in ("0-0-0", "0-0-any", "0-any-0", "1-0-0", "1-0-any")
] + [
    Line("Base MABA", {"metric": "shift_maba:{test}"}, "maba"),
    Line("SBA", {"metric": "shift_sba:{test}"}),
    Line("Test images", {"metric": "shift_n:{test}", "style": ".0f"}),
]
_SHIFT_COLUMNS = [
    Line(title, {"dataset": "celeba", "method": "erm", "test": test, "style": ".2f"})
    for test, title in (("original", "Whole test set"), ("custom", "Custom test set"))
]
_SBA_ROWS = [
    replace(row, title=f"FB-CMNIST, {row.title}", key=("fb-cmnist", row.key)) for row in q_lines()
] + [Line(_TITLES[name], {"dataset": name}, (name, None)) for name in ("celeba", "coco")]
_ABLATION_COLUMNS = [
    *q_lines(metric="unbiased"),
    *(column for name in ("celeba", "coco") for column in attribute_columns(name)[:2]),
    Line("SBA at q = 0.95", {"q": 0.95, "metric": "sba", "style": ".2f"}),
]
_ACCURACY = "Unbiased and bias-conflicting accuracy (%)"

TABLES: dict[str, Callable[[Results], Table]] = {
    "1": _hyperparameters,
    "2": _paper(
        "2",
        "Variance of SBA's signed terms on FB-CMNIST.",
        "Method",
        method_rows(MAIN),
        q_lines(metric="sba_variance", style=".3f"),
    ),
    "3": _paper(
        "3",
        "Unbiased accuracy (%) on FB-CMNIST.",
        "Method",
        method_rows(_ALL),
        q_lines(metric="unbiased"),
        "Every method has the sampler.",
        extended=True,
    ),
    "4": _paper(
        "4",
        f"{_ACCURACY} on CelebA.",
        "Method",
        method_rows(_ALL),
        attribute_columns("celeba"),
        extended=True,
    ),
    "5": _paper(
        "5",
        f"{_ACCURACY} on COCO.",
        "Method",
        method_rows(["erm", *COCO_BASELINES, "badd", "gmbm"]),
        attribute_columns("coco"),
        extended=True,
    ),
    "6": _maba("6", "fb-cmnist", QS),
    "7": _maba("7", "celeba", [None]),
    "8": _maba("8", "coco", [None]),
    "9": _paper(
        "9",
        "SBA, in points. Lower is better.",
        "Dataset",
        _SBA_ROWS,
        method_rows(MAIN, metric="sba", style=".2f"),
        "SBA shrinks as the test set grows, so compare it only between equal test sets.",
        _SAMPLER,
    ),
    "s1": _paper(
        "s1",
        "Ablation: accuracy (%) on FB-CMNIST, CelebA (lipstick) and COCO (sports).",
        "Method",
        method_rows(["erm", "abil", *variants.WEIGHTINGS, "gmbm"]),
        _ABLATION_COLUMNS,
        _SAMPLER,
    ),
    "s2": _metric_properties,
    "s3": _paper(
        "s3",
        "Weighting schemes: unbiased accuracy (%) on FB-CMNIST.",
        "Method",
        method_rows(_WEIGHTINGS),
        q_lines(metric="unbiased"),
    ),
    "s4": _paper(
        "s4",
        "Weighting schemes: accuracy (%) on CelebA.",
        "Method",
        method_rows(_WEIGHTINGS),
        attribute_columns("celeba"),
    ),
    "s5": _paper(
        "s5",
        "Norms and cosines during ABIL on FB-CMNIST. Proposition 2 predicts cosines near 0.",
        "Statistic",
        _geometry_rows(),
        q_lines(method="abil"),
        "Mean and variance over the epochs' training means. Bias 1 is the background.",
    ),
    "s6": _paper(
        "s6",
        "Mean cosine between test features whose foreground colours differ.",
        "Bias ratio",
        q_lines(),
        method_rows(["erm", "abil", "gmbm"], metric="inter_group_cosine:foreground", style=".2f"),
    ),
    "s7": _sweep(
        "s7", "similarity", "Fine-tuning with the similarity penalty: unbiased accuracy (%)."
    ),
    "s8": _sweep(
        "s8", "alternative", "Fine-tuning with the other gradient penalty: unbiased accuracy (%)."
    ),
    "s9": _shift_statistics,
    "s10": _paper(
        "s10",
        "ERM's MABA terms Δ on two CelebA test sets. The model is one, so "
        "any change is the shift's.",
        "Male, lipstick, makeup",
        _SHIFT_ROWS,
        _SHIFT_COLUMNS,
        "Our custom set is drawn from the test images alone.",
    ),
    **OURS,
    **BENCHMARK_TABLES,
}


def table(name: str | int, results: Results) -> Table:
    """A table by the paper's number, such as 3 or "s1", or one of ours, such as "controls"."""
    name = str(name).lower()
    check_choice("table", name, TABLES)
    results.asked.clear()
    drawn = TABLES[name](results)
    notes = (*drawn.notes, *staleness.notes(results, list(results.asked)))
    return replace(drawn, notes=notes, label=f"gmbm-{name}")
