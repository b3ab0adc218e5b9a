"""The tables that are ours and not the paper's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import pandas as pd

from gmbm_utils.engine.core.table import Table
from gmbm_utils.engine.framework.pipelines import PLUS_EPOCH_FACTOR
from gmbm_utils.study import plan, variants
from gmbm_utils.study.plan import HARDEST_Q, HEADLINE
from gmbm_utils.study.report.grid import DATASET_TITLES, Line, cell, grid, provenance, title_on
from gmbm_utils.study.report.lines import (
    ATTRIBUTES,
    Pair,
    conclusion,
    method_rows,
    q_lines,
    stored_rows,
    users_rows,
)
from gmbm_utils.study.report.setup import settings_table
from gmbm_utils.study.results import Results

LONGER = f"On digits, GMBM+ trains for {PLUS_EPOCH_FACTOR} times the epochs of the others."
TIMED = ("erm", "erm-jitter", "badd", "gmbm", "gmbm-swap", "plus-short", "unlabelled")
_WORST = Line("Worst joint group", {"metric": "worst_group"})
_ACCURACY = Line("Accuracy", {"metric": "accuracy"})
_ON_DIGITS = [
    Line("Unbiased", {"metric": "unbiased"}),
    Line("Worst background", {"metric": "worst_group:background"}),
    Line("Worst foreground", {"metric": "worst_group:foreground"}),
    Line("SBA", {"metric": "sba", "style": ".2f"}),
]
_GROUPS = [_ACCURACY, Line("Mean over groups", {"metric": "group_mean"}), _WORST]
_LEAKS = [Line("Probe: digit", {"metric": "probe:label"})] + [
    Line(f"{title}: {attribute}", {"metric": f"{metric}:{attribute}"})
    for metric, title in (("probe", "Probe"), ("flips", "Flips"))
    for attribute in ATTRIBUTES["fb-cmnist"]
]
_FOR_MALE = [
    Line("Male: unbiased", {"metric": "unbiased:Male"}),
    Line("Male: worst group", {"metric": "worst_group:Male"}),
]
_ON_PHOTOS = [*plan.ON_FROZEN_PHOTOS, "abil-per-value", "group-weights", *plan.LINEAR_HEADS]
_XRM = "Our XRM lacks its authors' choice among several twins by flip rate, which may weaken it."
_HEADS = (
    "All stand on one frozen DINOv2-small. DFR, Auto and 'ERM, linear head' fit a linear head; "
    "the others train a small network under one recipe."
)


def _on(dataset: str, columns: Iterable[Line]) -> list[Line]:
    q = plan.stored_q(dataset)
    return [Line(c.title, {"dataset": dataset, "q": q, **c.address}) for c in columns]


def _ours(
    caption: str,
    methods: Iterable[str],
    columns: Sequence[Line],
    lead_in: str = "",
    pairs: Sequence[Pair] = (),
    *notes: str,
    extended: bool = False,
) -> Callable[[Results], Table]:
    def draw(results: Results) -> Table:
        rows = method_rows(methods) + (users_rows(results, columns) if extended else [])
        whole = caption + conclusion(results, lead_in, *pairs)
        return grid(results, whole, "Method", rows, columns, None, notes)

    return draw


def _controls(caption: str, methods: Iterable[str], *pairs: Pair) -> Callable[[Results], Table]:
    caption = f"{caption}: FB-CMNIST at q = 0.99."
    return _ours(caption, list(methods), _on("fb-cmnist", _ON_DIGITS), "", pairs)


def _plus(results: Results) -> Table:
    methods = ["erm", "gmbm", "group-dro", "gmbm-plus", *plan.ABOUT_PLUS]
    pairs = [
        Pair("plus-short", rival) for rival in ("plus-short-no-swap", "erm-jitter", "gmbm-swap")
    ]
    caption = "GMBM+, its parts and fair rivals: FB-CMNIST at q = 0.99."
    note = f"{LONGER} 'Short' is at GMBM's epochs, and with no swap it is logit adjustment."
    return _ours(caption, methods, _on("fb-cmnist", _ON_DIGITS), "", pairs, note)(results)


def clock(results: Results) -> tuple[str, str]:
    """The metric that timed these runs, and its title."""
    on_gpu = not results.values("fb-cmnist", HARDEST_Q, "gmbm", "gpu_seconds").empty
    return ("gpu_seconds", "GPU-seconds") if on_gpu else ("core_seconds", "Core-seconds")


def _cost(results: Results) -> Table:
    metric, title = clock(results)
    columns = _on("fb-cmnist", [Line(title, {"metric": metric, "style": ".0f"}), _ON_DIGITS[0]])
    caption = "The time that a run took, over all its stages: FB-CMNIST at q = 0.99."
    return _ours(caption, TIMED, columns)(results)


def _column(dataset: str, title: str, metric: str) -> Line:
    (column,) = _on(dataset, [Line(f"{DATASET_TITLES[dataset]}: {title}", {"metric": metric})])
    return column


def comparison(
    results: Results,
    dataset: str = "fb-cmnist",
    methods: Iterable[str] | None = None,
    q: float = HARDEST_Q,
) -> Table:
    """Tabulate stored methods on one dataset, over the seeds that all of them have.

    Parameters
    ----------
    results : Results
        Such as a study's `results` or `committed`.
    dataset : str
        A registered dataset.
    methods : list of str, optional
        The default is all that have a result.
    q : float
        On digits, the share of each class that has its own colours.

    Returns
    -------
    Table
        Their accuracies. Rows of older code or data are marked.

    Examples
    --------
    >>> from gmbm_utils import Study
    >>> study = Study("tiny")  # a few steps, for examples. Start from "quick"
    >>> _ = study.run("lff")
    >>> comparison(study.results).frame["Method"].tolist()
    ['LfF']
    """
    at = plan.stored_q(dataset, q)
    if methods is None:
        methods = [name for name in results.titles(dataset, at) if name not in variants.SWEEPS]
    rows = stored_rows(results, dataset, at, methods)
    scores = [_ACCURACY, _ON_DIGITS[0], _WORST]
    for attribute, title in ATTRIBUTES.get(dataset, {}).items():
        scores.append(Line(f"{title} unbiased", {"metric": f"unbiased:{attribute}"}))
    columns = [Line(c.title, {"dataset": dataset, "q": at, **c.address}) for c in scores]
    caption = (
        DATASET_TITLES.get(dataset, dataset) + (f" at q = {q}" if at else "") + ", in percent."
    )
    return grid(results, caption, "Method", rows, columns, is_matched=True)


def beside_committed(
    results: Results,
    committed: Results,
    methods: Iterable[str],
    dataset: str = "fb-cmnist",
    metric: str = "unbiased",
) -> Table:
    """Tabulate this machine's scores beside the committed ones, whose set-up differs."""
    q = plan.stored_q(dataset)
    sources = {f"This run ({results.profile})": results, "Committed (full)": committed}
    if not results.data_used(dataset):  # as where its images are absent
        sources = {"Committed (full)": committed}
    rows = [
        [
            title_on(committed, dataset, q, name),
            *(cell(each, dataset, q, name, metric) for each in sources.values()),
        ]
        for name in methods
    ]
    measure = f"{metric.replace('_', '-').capitalize()} accuracy"
    caption = f"{measure} (%) on {DATASET_TITLES[dataset]}{' at q = 0.99' if q else ''}."
    notes = [f"{title}: {provenance(each, dataset)}" for title, each in sources.items()]
    if len(sources) > 1 and results.profile in ("quick", "tiny"):
        notes.append("A short run gives a first look, and no verdict.")
    return Table(caption, pd.DataFrame(rows, columns=["Method", *sources]), (" ".join(notes),))


def _words(results: Results) -> Table:
    scores = [("utkface", "group_mean"), ("utkface", "worst_group"), ("bar", "accuracy")]
    columns = [_column(dataset, x.replace("_", " "), x) for dataset, x in scores]
    ours = _ours(
        "With no bias label, but the classes' names: photographs on SigLIP's image tower (%).",
        ["erm-siglip", "words"],
        columns,
        "",
        [Pair("words", "erm-siglip", *score) for score in scores[1:]],
        "UTKFace's lead is in its worst group. The last row is SigLIP itself, given the same "
        "phrases. SigLIP has seen far more data than DINOv2-small, and is four times as large.",
    )(results)
    alone = [
        cell(results, dataset, None, "words", f"zero_shot:{x}").split(" (")[0]
        for dataset, x in scores
    ]
    row = pd.DataFrame([["SigLIP, zero-shot", *alone]], columns=ours.frame.columns)
    return replace(ours, frame=pd.concat([ours.frame, row], ignore_index=True))


OURS: dict[str, Callable[[Results], Table]] = {
    "headline": _ours(
        "Unbiased accuracy (%) on FB-CMNIST.",
        HEADLINE,
        q_lines(metric="unbiased"),
        "",
        (),
        LONGER,
        extended=True,
    ),
    "settings": settings_table,
    "controls": _controls(
        "Other readings of ABIL, one change each",
        ["erm", "abil", "gmbm", *variants.ABIL_READINGS],
        Pair("gmbm", "gmbm-mean"),
    ),
    "gsft": _controls(
        "Other readings of GSFT",
        ["abil", "gmbm", *variants.GSFT_READINGS, *variants.GSFT_ON_ERM],
        Pair("gmbm", "gmbm-lambda-0"),
        Pair("gmbm-all-layers", "abil"),
    ),
    "recipe": _controls(
        "From our recipe to Algorithm 1's, one change at a time and then all",
        ["gmbm", *variants.RECIPE_STUDY],
        Pair("gmbm-as-printed", "gmbm"),
    ),
    "plus": _plus,
    "cost": _cost,
    "tmp_mnist": _ours(
        "Three shortcuts that are not colours: TMP-MNIST at q = 0.99.",
        plan.ON_TMP_MNIST,
        _on("tmp-mnist", [_ON_DIGITS[0], Line("Conflicting", {"metric": "conflicting"})]),
        "",
        [Pair("plus-short", "gmbm", "tmp-mnist")],
        LONGER,
    ),
    "leaks": _ours(
        "What still reaches the features and the predictions (%): FB-CMNIST at q = 0.99. An "
        "invariant model would never flip.",
        ["erm", "abil", "gmbm", "gmbm-all-layers", "gmbm-plus"],
        _on("fb-cmnist", _LEAKS),
        "",
        (),
        "Probes are linear, fitted on half of the test features and scored on the rest; chance is "
        "10. Flips: predictions that change when one colour does, on 2,000 test digits.",
    ),
    "utkface": _ours(
        "UTKFace: gender, with race and age as shortcuts (%).",
        _ON_PHOTOS,
        _on("utkface", _GROUPS),
        "In the worst group:",
        [
            Pair("auto", "erm-linear", "utkface", "worst_group"),
            Pair("gmbm", "erm", "utkface", "worst_group"),
        ],
        _HEADS,
        extended=True,
    ),
    "celeba_blond": _ours(
        "CelebA: blond hair, with Male and Young as shortcuts (%).",
        _ON_PHOTOS,
        _on("celeba-blond", [_ACCURACY, *_FOR_MALE, _WORST]),
        "Unbiased for Male:",
        [
            Pair("auto", "erm-linear", "celeba-blond", "unbiased:Male"),
            Pair("gmbm", "erm", "celeba-blond", "unbiased:Male"),
        ],
        _HEADS,
        extended=True,
    ),
    "diagnosis": _ours(
        "Why GMBM gains little on a frozen trunk: its bias features carry the label. "
        "Stage 1 alone (%).",
        ["erm", "abil", *variants.DIAGNOSIS, "abil-per-value"],
        [
            _column("utkface", "worst group", "worst_group"),
            _column("celeba-blond", "Male unbiased", "unbiased:Male"),
            _column("utkface", "label probed", "label_in_encoders:probe"),
            _column("utkface", "label read by head", "label_in_encoders:head"),
        ],
        "In UTKFace's worst group:",
        [Pair("abil-per-value", "abil", "utkface", "worst_group")],
        "'ABIL only' has joint encoders and per-image features. The last row is frozen and "
        "per-value, times three. The last two columns are the AUROC for the label among images "
        "with equal attributes, from the bias features alone: by a linear probe, and by the run's "
        "own head. Chance is 50.",
    ),
    "unlabelled_digits": _ours(
        "Without bias labels: unbiased accuracy (%) on digits at q = 0.99.",
        ["erm-plain", *plan.WITHOUT_LABELS, "erm", "gmbm"],
        [_column(name, "unbiased", "unbiased") for name in plan.DIGITS],
        "On FB-CMNIST:",
        [Pair("unlabelled", "gmbm")],
        "The last two rows read the bias labels. All share the network and epochs. " + _XRM,
    ),
    "unlabelled_photos": _ours(
        "Without bias labels, or with few: photographs on DINOv2-small (%).",
        [
            "erm",
            "lff",
            "xrm",
            "erm-linear",
            "unlabelled",
            "unlabelled-uncapped",
            "auto-tenth",
            "auto",
        ],
        [
            _column("utkface", "group mean", "group_mean"),
            _column("utkface", "worst group", "worst_group"),
            _column("celeba-blond", "Male unbiased", "unbiased:Male"),
            _column("celeba-blond", "Male worst", "worst_group:Male"),
            _column("bar", "accuracy", "accuracy"),
            _column("bar", "class mean", "group_mean"),
        ],
        "In blond hair's worst group:",
        [Pair("unlabelled", "erm-linear", "celeba-blond", "worst_group:Male")],
        "The first three train a small network, and the rest fit a linear head. Auto reads the "
        "attributes, which BAR lacks, and the linear ERM uses them to choose its L2 weight. "
        + _XRM,
    ),
    "words": _words,
}
