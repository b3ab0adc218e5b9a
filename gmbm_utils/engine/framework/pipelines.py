"""What the methods of one table share, and the stages of training behind each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gmbm_utils.engine.core.settings import Option
from gmbm_utils.engine.framework.registry import METHODS, checked_options
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.losses import LAMBDA

PLUS_EPOCH_FACTOR = 3


@dataclass(frozen=True)
class Setup:
    """Data, network, recipe and seed, with the second stage's length and GMBM's two settings."""

    base: RunSpec
    tuning_epochs: int = 3
    encoder_training: Option = "joint"
    penalty_weight: Option = LAMBDA
    encoder_epochs: int | None = None  # of those that are trained first; None leaves it to the data
    has_one_attribute: bool = False
    # What the two stages take in place of their defaults.
    abil_options: Mapping[str, Option] = field(default_factory=dict, hash=False)
    gsft_options: Mapping[str, Option] = field(default_factory=dict, hash=False)
    tuning_rate: float = 1e-4
    tuning_keep: str = "last"

    @property
    def frozen_encoders(self) -> Option:
        """Say how the bias encoders are trained for a method that cannot train them jointly."""
        return "frozen" if self.encoder_training == "joint" else self.encoder_training

    def build(self, method: str, /, **options: Option) -> RunSpec:
        """The last stage of a registered method."""
        checked_options(method, options)
        return METHODS[method].stages(self, **options)

    def with_recipe(self, **changes: object) -> "Setup":
        return replace(self, base=self.base.with_recipe(**changes))

    def with_data(self, **changes: Any) -> "Setup":
        return replace(self, base=replace(self.base, data=replace(self.base.data, **changes)))

    def longer(self, factor: float = PLUS_EPOCH_FACTOR) -> "Setup":
        """Copy the set-up with `factor` times the epochs."""
        return self.with_recipe(epochs=max(1, round(self.base.recipe.epochs * factor)))

    def printed(self) -> "Setup":
        """Algorithm 1's recipe as printed: plain shuffling, no augmentation, Adam at 1e-3."""
        return Setup(self.base, self.tuning_epochs).with_recipe(
            sampler=False, augment="none", learning_rate=1e-3, schedule="constant"
        )

    def for_fine_tuning(self) -> "Setup":
        """GMBM's settings where every layer of a ResNet learns.

        On the skewed rows an encoder learns the class too, and takes the backbone's work away.
        """
        half = max(1, self.base.recipe.epochs // 2)
        return replace(
            self,
            encoder_training="balanced",
            encoder_epochs=half,
            tuning_epochs=min(self.tuning_epochs, half),
        )

    def for_own_images(self) -> "Setup":
        """Choose GMBM's settings by the network. From scratch, they are the paper's.

        On a frozen trunk those do worse than ERM: joint encoders learn the label itself, and a
        weak penalty lets stage 2 undo stage 1.
        """
        if self.base.network.is_fine_tuned:
            return self.for_fine_tuning()
        if not self.base.network.has_frozen_trunk:
            return self
        return replace(self, encoder_training="frozen", penalty_weight=100.0)

    def preliminary(self, method: str) -> RunSpec:
        """Plan a first stage that only has to pick up the shortcuts."""
        epochs = self.base.recipe.epochs
        # Colours are learnt at once; attributes of photographs need the whole schedule.
        brief = epochs if self.base.data.q is None else max(1, epochs // 6)
        return self.base.using(method).with_recipe(epochs=brief)

    def tuned(self, parent: RunSpec, **options: Option) -> RunSpec:
        """Plan the second stage, at a constant learning rate."""
        options = {"weight": self.penalty_weight, **self.gsft_options, **options}
        return self.base.using("gsft", parent, **options).with_recipe(
            epochs=self.tuning_epochs,
            learning_rate=self.tuning_rate,
            schedule="constant",
            keep=self.tuning_keep,
        )

    def encoders(self, training: Option = "frozen") -> RunSpec:
        stage = self.preliminary("balanced-encoders" if training == "balanced" else "bias-encoders")
        return stage.with_recipe(epochs=self.encoder_epochs or stage.recipe.epochs)

    def baseline(self, method: str, parent: RunSpec | None = None) -> RunSpec:
        return replace(self.build(method), parent=parent)

    def abil(self, **options: Option) -> RunSpec:
        return self.build("abil", **options)

    def gmbm(self, **options: Option) -> RunSpec:
        return self.build("gmbm", **options)
