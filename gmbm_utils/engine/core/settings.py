"""Settings: the data, the network and the recipe of a run."""

import math
import os
import re
from dataclasses import dataclass
from typing import Literal, get_args

from gmbm_utils.errors import InputError, check_choice, option

Option = str | int | float | bool

RESNETS = ("resnet18", "resnet34", "resnet50")
# The second reads pixels divided by 255 twice, as the code released with Multi-Color MNIST does.
MLPS = ("mlp", "mlp-faint")
DINOV2 = "facebook/dinov2-small"
SIGLIP = "google/siglip-base-patch16-224"
GIVEN_EMBEDDINGS = "embeddings"  # the backbone of a user who has features already
Augment = Literal["warp", "warp-jitter", "mirror", "crop", "release", "none"]
AUGMENTS = get_args(Augment)
_SCHEDULES = ("one-cycle", "steps", "quarters", "constant")
_BACKBONES = ("small", "release", *MLPS, *RESNETS, DINOV2, "timm/NAME")
# Of embeddings. With auto, what is scored or predicted is float32, and the rest may be fast.
Precision = Literal["auto", "float32", "fast"]
PRECISIONS = get_args(Precision)
ALL_STAGES = 5  # a ResNet's stem and its four stages


def check_whole(name: str, value: object, least: int, most: int | None = None) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, int)
        or not least <= value <= (most or value)
    ):
        span = f"from {least} to {most}" if most else f"of at least {least}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")


def chosen_precision(given: str | None) -> str:
    """Take the precision from its argument, or else from GMBM_PRECISION."""
    precision = given or os.environ.get("GMBM_PRECISION") or "auto"
    check_choice(option("precision") if given else "GMBM_PRECISION", precision, PRECISIONS)
    return precision


@dataclass(frozen=True)
class Range:
    """The numbers that a search may try for a method's option.

    Parameters
    ----------
    low, high : float
        Its ends.
    log : bool
        Give each decade as many trials.

    Examples
    --------
    >>> Range(0.01, 100, log=True).at(0.5)
    1.0
    """

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        if not -math.inf < self.low < self.high < math.inf or (self.log and self.low <= 0):
            raise InputError(f"{self} must rise from low to high, and with log start above 0.")

    def at(self, share: float) -> float:
        """The number that lies `share` of the way through it."""
        if self.log:
            return self.low * (self.high / self.low) ** share
        return self.low + share * (self.high - self.low)


@dataclass(frozen=True)
class DataSpec:
    """Which dataset a run gets, and how it is drawn and sized."""

    name: str
    q: float | None = None  # digits: the share of each class that has its own colours
    seed: int = 0  # digits: which samples get which colours
    limit: int | None = None  # at most this many images
    # Score on validation rows, not on the test set: the loader's own if it makes any, and else,
    # or if "skewed", a tenth of the training rows as they are.
    development: bool | Literal["skewed"] = False
    stand_in: bool = False  # digits: scikit-learn's, for tests
    size: int = 28
    target: str = ""  # CelebA
    attributes: tuple[str, ...] = ()  # CelebA
    official_partition: bool = False  # CelebA
    strict_captions: bool = False  # COCO
    known_share: float = 1.0  # the share of training rows whose attributes are shown
    # Digits: a tenth of the training digits, painted again at q = 0.1, are the validation rows.
    repainted_validation: bool = False

    def __post_init__(self) -> None:
        if self.q is not None and not (isinstance(self.q, int | float) and 0 <= self.q <= 1):
            raise InputError(f"q must be a number from 0 to 1, not {self.q!r}.")
        check_whole("size", self.size, 28, 1024)


@dataclass(frozen=True)
class Network:
    """Which network a run gets, and how much of it trains."""

    name: str = "small"
    weights: str = ""  # pretrained networks: a model hub name or a local file
    tuned_stages: int = 0  # ResNets: counted from the last
    width: int = 0  # of the embeddings, where the name does not tell it
    precision: str = "auto"
    normalises: bool = True  # if not, a pretrained ResNet reads pixels from 0 to 1

    def __post_init__(self) -> None:
        if not self.embeds:
            check_choice("backbone", self.name, _BACKBONES)
        check_whole("tuned stages", self.tuned_stages, 0, ALL_STAGES)
        if not self.pretrained and (self.weights or self.tuned_stages):
            raise InputError(
                f"The {self.name} backbone is not pretrained. Drop that option or use a ResNet."
            )
        if self.embeds and self.tuned_stages:
            raise InputError(f"{self.name} stays frozen. To tune stages, use {RESNETS[0]}.")
        if self.name in RESNETS and not self.weights:
            # The recipe for fine-tuning was published with torchvision's ResNet-18.
            tag = "tv" if self.is_fine_tuned and self.name == RESNETS[0] else "a1"
            object.__setattr__(self, "weights", f"timm/{self.name}.{tag}_in1k")

    def is_exact(self, is_scored: bool) -> bool:
        """Whether a row's embedding must be float32."""
        return self.precision == "float32" or (is_scored and self.precision == "auto")

    @property
    def embeds(self) -> bool:
        """Whether training reads one cached vector an image, and never the pixels."""
        is_of_a_family = self.is_image_text or self.name.startswith(("timm/", "custom/"))
        return is_of_a_family or self.name in (DINOV2, GIVEN_EMBEDDINGS)

    @property
    def is_image_text(self) -> bool:
        return self.name == SIGLIP or bool(re.fullmatch(r"siglip/(\d+-){6}\w+", self.name))

    @property
    def pretrained(self) -> bool:
        return self.embeds or self.name in RESNETS

    @property
    def is_fine_tuned(self) -> bool:
        """Whether every layer of a pretrained ResNet learns."""
        return self.tuned_stages == ALL_STAGES

    @property
    def has_frozen_trunk(self) -> bool:
        return self.pretrained and not self.is_fine_tuned

    @property
    def reads_vectors(self) -> bool:
        """Whether the whole trunk is frozen, so that a linear head can stand on it."""
        return self.pretrained and self.tuned_stages == 0


@dataclass(frozen=True)
class Recipe:
    """How to optimise. Methods in one table share one recipe."""

    epochs: int = 6
    learning_rate: float = 1e-2
    schedule: str = "one-cycle"
    batch_size: int = 128
    weight_decay: float = 0.0
    sampler: bool = True
    augment: str = "warp"
    # The thread count changes how sums round, so it is a setting. 0 means every core.
    threads: int = 1
    keep: Literal["last", "best"] = "last"  # which epoch; the best is judged on validation rows

    def __post_init__(self) -> None:
        check_whole("epochs", self.epochs, 1)
        check_whole("batch size", self.batch_size, 2)
        check_choice("schedule", self.schedule, _SCHEDULES)
        check_choice("augment", self.augment, AUGMENTS)
        check_choice("keep", self.keep, ("last", "best"))


# Where every layer of a ResNet learns: BAdd's published recipe, with fewer epochs and milder crops.
FINE_TUNING = Recipe(6, 1e-3, "steps", sampler=False, augment="crop")
FINE_TUNING_SIZE = 64
