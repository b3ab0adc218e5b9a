"""Which runs a profile asks for, in parts that can be trained one at a time."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from gmbm_utils.engine.core.settings import (
    ALL_STAGES,
    FINE_TUNING,
    SIGLIP,
    DataSpec,
    Network,
    Option,
)
from gmbm_utils.engine.datasets import BENCHMARKS, benchmark
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.networks.siglip import Tower
from gmbm_utils.study import release, variants
from gmbm_utils.study.profiles import PROFILES, Profile
from gmbm_utils.study.results import Key
from gmbm_utils.study.search import Weights

HARDEST_Q = 0.99
DIGITS = ("fb-cmnist", "tmp-mnist")
DIGITS_AT_HARDEST = "fb-cmnist", HARDEST_Q
PHOTOS = ("celeba", "celeba-tuned", "coco")  # the paper's, with CelebA split in two ways
OUR_PHOTOS = ("utkface", "celeba-blond")
FIRST_LOOK = ("erm", "bc-bb", "badd", "gmbm")  # every profile's notebooks train these
HEADLINE = (*FIRST_LOOK, "gmbm-plus")
# Beside BAdd, those that the paper's claims are about. A new baseline belongs in `gmbm compare`.
PAPERS_BASELINES = ("bc-bb", "end", "flac", "fairkl")
ON_TMP_MNIST = ("erm", "logit-adjustment", "gmbm", "plus-short", "gmbm-plus")
# Epochs are made equal by cutting GMBM+ short, which costs far less than lengthening its rivals.
ABOUT_PLUS = tuple(name for name in variants.PLUS_STUDY if not name.endswith(("long", "ceiling")))
ON_FROZEN_PHOTOS = (
    "erm",
    "erm-sampler",
    *PAPERS_BASELINES,
    "badd",
    "abil",
    "gmbm",
    "group-dro",
    "logit-adjustment",
)
LINEAR_HEADS = ("erm-linear", "dfr", "auto")
WITHOUT_LABELS = ("lff", "xrm", "unlabelled")
_RIVALS_ON_DIGITS = ("erm-plain", "lff", "xrm")  # of `unlabelled`
ON_BENCHMARKS = (
    "erm", "lff", "jtt", "unlabelled", "bc-bb", "gmbm", "gmbm-sampler", "plus-short", "gmbm-plus",
)  # fmt: skip
FIELD_PHOTOS = ("waterbirds", "urbancars")
ON_FIELD_PHOTOS = ("erm", "jtt", "unlabelled", "group-dro", "gmbm", "dfr", "auto")
PUBLISHED_PHOTOS = ("utkface-race", "isic-trap")
ON_PUBLISHED_PHOTOS = ("erm-linear", "dfr", "gmbm", "auto", "unlabelled")
CONTROL = "utkface-race-tuned"
TUNED_UTKFACE = (CONTROL, "utkface-tuned")
MAIN = ("erm", "badd", "gmbm")
ON_TUNED_PHOTOS = ("erm", "logit-adjustment", "badd", "abil", "gmbm", "abil-per-value")
ON_CELEBA = (
    *ON_TUNED_PHOTOS, *variants.RELEASE_ENCODERS, "gmbm-lambda-0",
    *PAPERS_BASELINES, *variants.WEIGHTINGS,
)  # fmt: skip
COCO_BASELINES = ("end", "flac", "fairkl")  # Table 5 has no BC+BB
ON_COCO = (*MAIN, "abil", "logit-adjustment", *COCO_BASELINES, *variants.WEIGHTINGS)
WEDGES = {k: f"shortcuts-{k}" for k in (2, 4, 6)}
ON_WEDGES = ("erm", "logit-adjustment", "abil-mean", "abil", "abil-sharpened", "gmbm")
# The grid that chose BC+BB's weight had as many trials, on the same rows.
SEARCH_TRIALS, SEARCH_RULE = 6, "mean-balanced"
SEARCHED = {
    method: variants.searched_name(method, SEARCH_TRIALS, SEARCH_RULE)
    for method in ("gmbm", "badd", "bc-bb")
}
ON_STREAMS = (*variants.ON_A_STREAM, "gating")
STREAM_QS = (0.99, 0.1)  # the new colours are a shortcut, or say nothing
BIASED_MNIST_QS = (0.995, 0.999)
PARTS = (
    "abil", "gsft", "baselines", "ablations", "plus", "celeba", "coco", "latent",
    "photographs", "unlabelled", "words", "benchmarks", "tuned", "search", "gating",
    "bridge", "release", "explanations",
)  # fmt: skip
_EMBEDDING_SIZE = 168
_MAIN_SEEDS, _SEEDS_WHEN_CLOSE = 10, 5
MAIN_ON_DIGITS = (*MAIN, "abil", "bc-bb", "logit-adjustment", "gmbm-mean", "gmbm-lambda-0")
# On FB-CMNIST at q = 0.99, each of these lies within a few points of one that it is judged against.
_CLOSE = (
    *variants.WEIGHTINGS, *variants.ABIL_READINGS, *variants.GSFT_READINGS,
    *variants.GSFT_ON_ERM, *variants.SWEEPS,
)  # fmt: skip
_ONE_SEED = ("gmbm-release-printed", *variants.ENCODER_TRIALS)


@dataclass(frozen=True)
class Experiment:
    """A run under the name that it has in `results.csv`."""

    key: Key
    spec: RunSpec
    title: str = ""
    search: Mapping[str, Any] | None = field(default=None, hash=False)  # what chose its settings


def stored_q(dataset: str, q: float = HARDEST_Q) -> float | None:
    """The q under which a benchmark's results stand. Photographs have none."""
    return q if dataset in BENCHMARKS and BENCHMARKS[dataset].has_q else None


def setup(
    profile: Profile, dataset: str, q: float | None, seed: int, backbone: str | None = None
) -> Setup:
    source = benchmark(dataset)
    network = Network(backbone or source.backbone)
    # On digits the seed also redraws the colours: at q = 0.99, which few digits conflict matters.
    data = DataSpec(dataset, q if source.has_q else None, seed if source.seeded else 0)
    if not network.pretrained:
        data = replace(
            data, limit=profile.digit_limit, stand_in=profile.stand_in, size=source.size or 28
        )
        network = profile.digit_network if network == Network() else network
        recipe = profile.digit_recipe
    elif network.embeds and (not profile.stand_in or source.tuned_stages is not None):
        size = Tower.named(network.name).size if network.is_image_text else source.size
        data = replace(data, limit=profile.photo_limit, size=size or _EMBEDDING_SIZE)
        network = replace(network, precision=profile.precision)
        recipe = profile.embedding_recipe
    else:
        size = profile.photo_size if network.embeds else source.size or profile.photo_size
        data = replace(data, limit=profile.photo_limit, size=size)
        is_usual = network.embeds or network.name == "resnet18"
        name, weights = ("resnet18", profile.photo_weights) if is_usual else (network.name, "")
        stages = profile.photo_stages if source.tuned_stages is None else source.tuned_stages
        network = Network(name, weights, stages)
        recipe = profile.photo_recipe
        if source.tuned_stages == ALL_STAGES:
            recipe = replace(FINE_TUNING, epochs=profile.fine_tuning_epochs)
    if source.recipe:
        recipe = source.recipe(recipe, network)
    shared = Setup(RunSpec(data, "erm", network, recipe, seed), profile.tuning_epochs)
    if profile.as_released and dataset in release.SETUPS and not network.embeds:
        return release.SETUPS[dataset](shared)
    if source.tuned_stages == ALL_STAGES:
        is_one = source.is_built_in and len(source.columns) == 1  # a user may title only some
        return replace(shared.for_fine_tuning(), has_one_attribute=is_one)
    return shared


def experiment(
    profile: Profile,
    method: str,
    dataset: str,
    q: float | None,
    seed: int,
    weights: Weights,
    options: Mapping[str, Option] | None = None,
    adapt: Callable[[Setup], Setup] = lambda shared: shared,
) -> Experiment:
    """Plan one run of a method or a variant.

    `weights` holds the loss weights that a search chose in place of the defaults.
    """

    def build(shared: Setup, options: Mapping[str, Option]) -> RunSpec:
        searched = {"weight": weights[dataset, method]} if (dataset, method) in weights else {}
        return variants.build(method, adapt(shared), **{**searched, **options})

    shared = setup(profile, dataset, q, seed)
    backbone = METHODS[build(shared, {}).method].default_backbone
    backbone = variants.VARIANTS[method].backbone or backbone
    is_open = benchmark(dataset).tuned_stages is None and not shared.base.network.embeds
    is_open = is_open or (backbone == SIGLIP and not profile.stand_in)  # it works on no other
    if backbone and shared.base.network.pretrained and is_open:
        shared = setup(profile, dataset, q, seed, backbone)
    spec = build(shared, options or {})
    suffix = ""
    if options and spec != build(shared, {}):
        suffix = f"({', '.join(f'{name}={value}' for name, value in sorted(options.items()))})"
    title = f"{variants.title(method)} {suffix}".strip()
    return Experiment(Key(dataset, shared.base.data.q, method + suffix, seed), spec, title)


def seeds_when_close(profile: Profile) -> int:
    is_judged = profile.seeds >= PROFILES["full"].seeds
    return max(profile.seeds, _SEEDS_WHEN_CLOSE) if is_judged else profile.seeds


def seeds_of(profile: Profile, dataset: str, q: float, method: str) -> range:
    """Give a method's seeds, which are fixed beforehand. A short profile keeps its own."""
    if method in _ONE_SEED:
        return range(1)
    if profile.seeds < PROFILES["full"].seeds:
        return range(profile.seeds)
    if method in variants.PENALTY_CONTROLS:  # on seeds that did not suggest the explanation
        return range(_SEEDS_WHEN_CLOSE, _MAIN_SEEDS)
    is_hardest = (dataset, q) == DIGITS_AT_HARDEST
    if is_hardest and method in MAIN_ON_DIGITS:
        return range(max(profile.seeds, _MAIN_SEEDS))
    is_close = dataset in WEDGES.values() or (is_hardest and method in _CLOSE)
    return range(seeds_when_close(profile) if is_close else profile.seeds)


def celeba_of(profile: str) -> str:
    """Name the split of CelebA that fills the paper's tables, in a profile of that name."""
    return PROFILES.get(profile, PROFILES["full"]).celeba


def plan(profile: Profile, weights: Weights) -> dict[str, list[Experiment]]:
    """Every experiment of the profile, by part."""

    def runs(
        methods: Iterable[str], dataset: str = "fb-cmnist", qs: Iterable[float] = (HARDEST_Q,)
    ) -> list[Experiment]:
        return [
            experiment(profile, method, dataset, q, seed, weights)
            for q in sorted(qs, reverse=True)
            for method in methods
            for seed in seeds_of(profile, dataset, q, method)
        ]

    def extra(methods: Iterable[str]) -> list[str]:
        return list(methods) if profile.extras else []

    def on_each(datasets: Iterable[str], methods: list[str]) -> list[Experiment]:
        return [run for dataset in datasets for run in runs(methods, dataset)]

    latent = runs(["erm", "abil", "gmbm"], qs=profile.qs)
    latent += runs(extra(["gmbm-plus", "gmbm-all-layers"]))
    return {
        "abil": runs(["abil", "erm"], qs=profile.qs),
        "gsft": runs(["gmbm"], qs=profile.qs),
        "baselines": runs(["badd", *PAPERS_BASELINES], qs=profile.qs),
        "ablations": runs([*variants.WEIGHTINGS, *variants.SWEEPS], qs=profile.qs)
        + runs(extra(variants.CONTROLS)),
        "plus": runs(["gmbm-plus"], qs=profile.qs)
        + runs(extra(ON_TMP_MNIST), "tmp-mnist")
        + runs(["logit-adjustment", "group-dro", *extra(ABOUT_PLUS)]),
        "celeba": runs(extra(ON_CELEBA) or MAIN, profile.celeba),
        "coco": runs(extra(ON_COCO) or MAIN, "coco"),
        "latent": latent,
        "photographs": on_each(
            OUR_PHOTOS,
            [
                *LINEAR_HEADS,
                *ON_FROZEN_PHOTOS,
                "group-weights",
                "abil-per-value",
                *extra(variants.DIAGNOSIS),
            ],
        ),
        "unlabelled": runs(["unlabelled", *extra(_RIVALS_ON_DIGITS)])
        + runs(extra(["unlabelled", "erm", *_RIVALS_ON_DIGITS]), "tmp-mnist")
        + on_each([*OUR_PHOTOS, "bar"], ["erm-linear", "erm", *WITHOUT_LABELS])
        + on_each(OUR_PHOTOS, ["auto", "auto-tenth"])
        + on_each([*OUR_PHOTOS, "bar", "isic-trap"], extra(["unlabelled-uncapped"])),
        "words": on_each(["utkface", "bar"], extra(["words", "erm-siglip"])),
        "benchmarks": runs(["erm", "unlabelled"], "multi-color-mnist")
        + runs(extra([*ON_BENCHMARKS, *variants.AT_PUBLISHED_LENGTH]), "multi-color-mnist")
        + on_each(PUBLISHED_PHOTOS, extra(ON_PUBLISHED_PHOTOS))
        + on_each(FIELD_PHOTOS, extra(ON_FIELD_PHOTOS))
        + runs(extra(ON_BENCHMARKS), "biased-mnist", BIASED_MNIST_QS),
        "tuned": on_each(TUNED_UTKFACE, extra(ON_TUNED_PHOTOS)),
        "search": [],  # its trials decide its runs
        "gating": runs(extra(ON_STREAMS), "changing-stream", STREAM_QS)
        + runs(extra(ON_STREAMS), "steady-stream"),
        "bridge": runs(extra([*variants.ENCODER_TRIALS, *variants.BRIDGE])),
        "release": runs(extra(variants.RELEASE)),
        "explanations": on_each(WEDGES.values(), extra(ON_WEDGES))
        + runs(extra(variants.PARTLY_LABELLED), WEDGES[4])
        + runs(extra(variants.PENALTY_CONTROLS)),
    }


@cache
def planned_methods() -> frozenset[str]:
    return frozenset(run.key.method for part in plan(PROFILES["tiny"], {}).values() for run in part)


@cache
def planned_datasets() -> frozenset[str]:
    return frozenset(
        run.key.dataset for part in plan(PROFILES["tiny"], {}).values() for run in part
    )
