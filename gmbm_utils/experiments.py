"""Which runs a profile asks for, in parts that can be trained one at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from gmbm_utils import catalogue
from gmbm_utils.catalogue import Setup
from gmbm_utils.config import DataSpec, Network, Profile, RunSpec
from gmbm_utils.results import Key

HARDEST_Q = 0.99
DIGITS, PHOTOS = ("fb-cmnist", "tmp-mnist"), ("celeba", "coco")
HEADLINE = ("erm", "badd", "gmbm", "gmbm-plus")
BASELINES = ("bc-bb", "end", "flac", "fairkl")
ON_TMP_MNIST = ("erm", "logit-adjustment", "gmbm", "plus-short", "gmbm-long", "gmbm-plus")
PARTS = ("abil", "gsft", "baselines", "ablations", "plus", "celeba", "coco", "latent")
# Each baseline's loss weight, from about its authors' setting until the score levels off.
SEARCH_GRID = {
    "bc-bb": (0.01, 0.1, 1.0, 10.0, 100.0),
    "end": (0.1, 1.0, 10.0, 100.0),
    "flac": (10.0, 100.0, 1000.0, 10000.0),
    "fairkl": (0.3, 1.0, 3.0, 10.0, 30.0),
}
# What gets every seed at q = 0.99, beside the headline methods: GMBM's closest rivals, the controls
# that share its first stage and, where the two are close, GMBM+ at its epochs.
_ALSO_REPEATED = {
    "fb-cmnist": ("bc-bb", "logit-adjustment", "gmbm-lambda-0", "gmbm-lambda-1", "gmbm-lambda-100"),
    "tmp-mnist": ("plus-short",),
}

Weights = Mapping[tuple[str, str], float]  # loss weights, by dataset and method


@dataclass(frozen=True)
class Experiment:
    """A run under the name that it has in `results.csv`."""

    key: Key
    spec: RunSpec


def setup(profile: Profile, dataset: str, q: float | None, seed: int) -> Setup:
    if dataset in DIGITS:
        # The seed also redraws the colours: at q = 0.99, which few digits conflict matters.
        data = DataSpec(dataset, q, seed, profile.digit_limit, stand_in=profile.name == "tiny")
        network, recipe = profile.digit_network, profile.digit_recipe
    else:
        data = DataSpec(dataset, limit=profile.photo_limit, size=profile.photo_size)
        network = Network("resnet18", profile.photo_weights, profile.photo_stages)
        recipe = profile.photo_recipe
        if dataset == "coco" and not network.has_frozen_trunk:
            recipe = replace(recipe, learning_rate=1e-4)  # as in the release
        elif dataset == "coco":
            # val2017 alone gives few steps, too few for a head on unit features to leave chance.
            recipe = replace(recipe, batch_size=32, learning_rate=1e-2)
    return Setup(RunSpec(data, "erm", network, recipe, seed), profile.tuning_epochs)


def experiment(
    profile: Profile,
    method: str,
    dataset: str,
    q: float | None,
    seed: int,
    weights: Weights,
) -> Experiment:
    """`weights` holds the loss weights that a search chose in place of the defaults."""
    q = q if dataset in DIGITS else None
    spec = catalogue.build(method, setup(profile, dataset, q, seed))
    if (dataset, method) in weights:
        spec = replace(spec, options={"weight": weights[dataset, method]})
    return Experiment(Key(dataset, q, method, seed), spec)


def plan(profile: Profile, weights: Weights) -> dict[str, list[Experiment]]:
    """Every experiment of the profile, by part."""

    def runs(
        methods: Iterable[str], dataset: str = "fb-cmnist", qs: Iterable[float] = (HARDEST_Q,)
    ) -> list[Experiment]:
        def seeds(method: str, q: float) -> int:
            also = _ALSO_REPEATED.get(dataset, ()) if q == HARDEST_Q else ()
            return profile.seeds if method in (*HEADLINE, "abil", *also) else 1

        return [
            experiment(profile, method, dataset, q, seed, weights)
            for q in sorted(qs, reverse=True)
            for method in methods
            for seed in range(seeds(method, q))
        ]

    def extra(methods: Iterable[str]) -> list[str]:
        return list(methods) if profile.extras else []

    on_photos = [*catalogue.METHODS, *catalogue.WEIGHTINGS]
    tuned_trunk = [] if profile.photo_stages else extra(catalogue.TUNED_TRUNK)
    latent = runs(["erm", "abil", "gmbm"], qs=profile.qs)
    latent += runs(["gmbm-plus", *extra(["gmbm-all-layers"])])
    return {
        "abil": runs(["abil", "erm"], qs=profile.qs),
        "gsft": runs(["gmbm"], qs=profile.qs),
        "baselines": runs(["badd", *BASELINES], qs=profile.qs),
        "ablations": runs([*catalogue.WEIGHTINGS, *catalogue.SWEEPS], qs=profile.qs)
        + runs(extra(catalogue.CONTROLS)),
        "plus": runs(["gmbm-plus"], qs=profile.qs)
        + runs(extra(ON_TMP_MNIST), "tmp-mnist")
        + runs(["logit-adjustment", "group-dro", *extra(catalogue.PLUS_STUDY)]),
        "celeba": runs([*on_photos, *tuned_trunk], "celeba"),
        "coco": runs(on_photos, "coco"),
        "latent": latent,
    }


def search_plan(profile: Profile, dataset: str) -> dict[tuple[str, float], RunSpec]:
    """Runs on the development split, one per baseline and weight. Digits have q = 0.99."""
    trial = setup(profile, dataset, HARDEST_Q, 0).with_data(development=True)
    if not trial.base.network.has_frozen_trunk:  # above one, a whole run takes seconds
        trial = trial.longer(1 / 3)
    return {
        (method, weight): replace(catalogue.build(method, trial), options={"weight": weight})
        for method, weights in SEARCH_GRID.items()
        for weight in weights
    }
