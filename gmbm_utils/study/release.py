"""The set-ups in the authors' released code. docs/methods.md sets them beside the paper's text."""

from dataclasses import replace

from gmbm_utils.engine.core.settings import Network, Recipe
from gmbm_utils.engine.framework.pipelines import Setup

DIGIT_NETWORK = Network("release")
DIGIT_RECIPE = Recipe(80, 1e-3, "constant", augment="release")
DIGIT_TUNING_EPOCHS = 30


def on_digits(setup: Setup, network: Network = DIGIT_NETWORK) -> Setup:
    """The digit experiment. A set-up that is shorter than `full`'s keeps its own length."""
    recipe, tuning_epochs = DIGIT_RECIPE, DIGIT_TUNING_EPOCHS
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
