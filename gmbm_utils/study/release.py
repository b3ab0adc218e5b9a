"""The set-ups in the authors' released code. docs/methods.md sets them beside the paper's text."""

from dataclasses import replace

from gmbm_utils.engine.core.settings import Network, Recipe
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.study.profiles import RELEASE_DIGIT_RECIPE, RELEASE_PHOTO_RECIPE

DIGIT_NETWORK = Network("release")
DIGIT_TUNING_EPOCHS = 30
_PHOTO_SIZE = 224
_PHOTO_ENCODER_EPOCHS = 10  # as for COCO: CelebA's encoders are not in the release


def on_digits(setup: Setup, network: Network = DIGIT_NETWORK) -> Setup:
    """The digit experiment. A set-up that is shorter than `full`'s keeps its own length."""
    recipe, tuning_epochs = RELEASE_DIGIT_RECIPE, DIGIT_TUNING_EPOCHS
    if setup.base.recipe.epochs < Recipe().epochs:
        recipe = replace(recipe, epochs=setup.base.recipe.epochs)
        tuning_epochs = setup.tuning_epochs
    data = replace(setup.base.data, repainted_validation=True)
    return Setup(
        replace(setup.base, data=data, network=network, recipe=recipe),
        tuning_epochs,
        encoder_training="frozen",
        encoder_epochs=1,
        abil_options={"fusion": "mean", "features": "shuffled"},
        gsft_options={"penalty": "released-digits", "statistics": "moving"},
        tuning_keep="best",
    )


def on_celeba(setup: Setup) -> Setup:
    """The CelebA experiment, but keeping the last epoch where it keeps the best on the test set."""
    return Setup(
        replace(setup.with_data(size=_PHOTO_SIZE).base, recipe=RELEASE_PHOTO_RECIPE),
        tuning_epochs=20,
        encoder_training="frozen",
        penalty_weight=20.0,
        encoder_epochs=_PHOTO_ENCODER_EPOCHS,
        gsft_options={
            "penalty": "released-celeba",
            "scope": "third-stage-block",
            "statistics": "moving",
        },
        tuning_rate=1e-3,
    )


def on_coco(setup: Setup) -> Setup:
    """GMBM's COCO experiment, with the last epoch. Here ERM gets the same data and epochs."""
    base = replace(
        setup.base,
        data=replace(setup.base.data, size=_PHOTO_SIZE, strict_captions=True),
        network=replace(setup.base.network, normalises=False),
        recipe=replace(
            RELEASE_PHOTO_RECIPE, learning_rate=1e-4, schedule="quarters", augment="none"
        ),
    )
    return Setup(
        base,
        tuning_epochs=1,
        encoder_training="frozen",
        encoder_epochs=_PHOTO_ENCODER_EPOCHS,
        gsft_options={"penalty": "released-coco", "scope": "head"},
        tuning_rate=1e-5,
    )


SETUPS = {"fb-cmnist": on_digits, "celeba": on_celeba, "coco": on_coco}
