"""The named profiles: how much to run. Only the standard library is needed to read them."""

from dataclasses import dataclass
from typing import Literal

from gmbm_utils.engine.core.settings import ALL_STAGES, FINE_TUNING, Network, Recipe

ProfileName = Literal["quick", "full", "paper", "tiny"]
RELEASE_WEIGHTS = "timm/resnet18.tv_in1k"  # torchvision's IMAGENET1K_V1


@dataclass(frozen=True)
class Profile:
    """How much to run, and with which networks and schedules."""

    name: str
    qs: tuple[float, ...] = (0.9, 0.95, 0.99)
    seeds: int = 3  # from three on, digits at q = 0.99 get more: see `plan.seeds_of`
    extras: bool = True  # our controls and additions, and all but three methods on photographs
    digit_network: Network = Network()
    digit_recipe: Recipe = Recipe()
    digit_limit: int | None = None
    tuning_epochs: int = 3
    photo_weights: str = ""  # empty: the hub model
    # The next three are for a ResNet whose dataset leaves them open, as a user's may.
    photo_stages: int = 0
    photo_recipe: Recipe = Recipe(12, 1e-3, weight_decay=1e-3, sampler=False, augment="mirror")
    photo_size: int = 128
    fine_tuning_epochs: int = FINE_TUNING.epochs  # where a dataset has every layer learn
    celeba: str = "celeba-tuned"  # the paper's tables: three folds, as our sample has few rare men
    photo_limit: int | None = None
    # Above a backbone that embeds, which stays frozen in every profile.
    embedding_recipe: Recipe = Recipe(12, 1e-3, weight_decay=1e-3, sampler=False, augment="none")
    precision: str = "auto"
    stand_in: bool = False  # scikit-learn's digits, and the ResNet for every photograph
    as_released: bool = False  # the paper's three datasets get the set-ups of `release.py`


RELEASE_DIGIT_RECIPE = Recipe(80, 1e-3, "constant", augment="release")
RELEASE_PHOTO_RECIPE = Recipe(20, 1e-3, "steps", 64, sampler=False, augment="mirror", threads=0)

PROFILES = {
    "quick": Profile(
        "quick",
        qs=(0.99,),
        seeds=1,
        extras=False,
        digit_recipe=Recipe(epochs=2),
        tuning_epochs=1,
        photo_size=96,
        fine_tuning_epochs=2,
        photo_limit=1000,
    ),
    "full": Profile("full"),
    "paper": Profile(
        "paper",
        digit_network=Network("release"),
        digit_recipe=RELEASE_DIGIT_RECIPE,
        tuning_epochs=10,
        photo_stages=ALL_STAGES,
        photo_recipe=RELEASE_PHOTO_RECIPE,
        photo_weights=RELEASE_WEIGHTS,
        photo_size=224,
        fine_tuning_epochs=20,
        celeba="celeba",
        as_released=True,
    ),
    # For the tests: stand-in digits and a few steps. Its numbers mean nothing.
    "tiny": Profile(
        "tiny",
        qs=(0.99,),
        seeds=1,
        digit_recipe=Recipe(epochs=1),
        digit_limit=400,
        tuning_epochs=1,
        photo_recipe=Recipe(1, 1e-3, sampler=False, augment="mirror"),
        photo_size=32,
        fine_tuning_epochs=1,
        photo_limit=100,
        stand_in=True,
    ),
}
