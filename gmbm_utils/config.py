"""Settings: everything that decides a run, the named profiles, and where files go."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gmbm_utils.errors import InputError

Option = str | int | float | bool

# Each method's options and their defaults. The loss weights of bc-bb, end, flac and fairkl
# are the winners on digits in figures/full/searches.csv.
OPTIONS: dict[str, dict[str, Option]] = {
    "erm": {},
    "bias-encoders": {},
    "abil": {"fusion": "softmax", "encoders": "joint", "beta": 0.2},
    "badd": {},
    "gsft": {"penalty": "gradient", "weight": 0.01, "second_weight": "same", "scope": "last-norm"},
    "bc-bb": {"weight": 100.0},
    "end": {"weight": 1.0},
    "flac": {"weight": 100.0},
    "fairkl": {"weight": 10.0},
    "group-dro": {"step": 0.01},
    "logit-adjustment": {},
    "gmbm-plus": {"swap_share": 0.75, "statistics": "signed", "adjust": True},
}
_CHOICES = {
    "fusion": ("softmax", "negative", "scaled", "mean"),
    "encoders": ("joint", "frozen"),
    "penalty": ("gradient", "alternative", "similarity", "cosine"),
    "scope": ("head", "last-norm", "all"),
    "statistics": ("signed", "unsigned", "none"),
    "augment": ("warp", "mirror", "none"),
    "schedule": ("one-cycle", "steps", "constant"),
    "backbone": ("small", "release", "resnet18", "resnet34", "resnet50"),
}
ALL_STAGES = 5  # a ResNet's stem and its four stages


def check_choice(name: str, value: object, choices: Any = None) -> None:
    choices = _CHOICES[name] if choices is None else choices
    if value not in choices:
        raise InputError(f"{name} cannot be {value!r}. Choose from {', '.join(map(str, choices))}.")


def check_whole(name: str, value: object, least: int, most: int | None = None) -> None:
    whole = isinstance(value, int) and not isinstance(value, bool)
    if not (whole and isinstance(value, int) and least <= value <= (most or value)):
        span = f"from {least} to {most}" if most else f"of at least {least}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")


@dataclass(frozen=True)
class DataSpec:
    name: str
    q: float | None = None  # digits: the share of each class that has its own colours
    seed: int = 0  # digits: which samples get which colours
    limit: int | None = None  # at most this many images
    development: bool = False  # score on a tenth of the training data, not on the test set
    stand_in: bool = False  # digits: scikit-learn's, for tests
    size: int = 28
    target: str = ""  # CelebA
    attributes: tuple[str, ...] = ()  # CelebA
    official_partition: bool = False  # CelebA
    strict_captions: bool = False  # COCO

    def __post_init__(self) -> None:
        if self.q is not None and not (isinstance(self.q, int | float) and 0 <= self.q <= 1):
            raise InputError(f"q must be a number from 0 to 1, not {self.q!r}.")
        check_whole("size", self.size, 28, 1024)


@dataclass(frozen=True)
class Network:
    name: str = "small"
    weights: str = ""  # ResNets: a model hub name or a local file
    tuned_stages: int = 0  # ResNets: counted from the last

    def __post_init__(self) -> None:
        check_choice("backbone", self.name)
        check_whole("tuned stages", self.tuned_stages, 0, ALL_STAGES)
        if not self.pretrained and (self.weights or self.tuned_stages):
            raise InputError(
                f"The {self.name} backbone is not pretrained. Drop that option or use a ResNet."
            )
        if self.pretrained and not self.weights:
            object.__setattr__(self, "weights", f"timm/{self.name}.a1_in1k")

    @property
    def pretrained(self) -> bool:
        return self.name.startswith("resnet")

    @property
    def has_frozen_trunk(self) -> bool:
        return self.pretrained and self.tuned_stages < ALL_STAGES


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

    def __post_init__(self) -> None:
        check_whole("epochs", self.epochs, 1)
        check_whole("batch size", self.batch_size, 2)
        check_choice("schedule", self.schedule)
        check_choice("augment", self.augment)


@dataclass(frozen=True)
class RunSpec:
    """One stage of training, with every default filled in. A later stage names its parent."""

    data: DataSpec
    method: str = "erm"
    network: Network = Network()
    recipe: Recipe = Recipe()
    seed: int = 0
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    parent: "RunSpec | None" = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, OPTIONS)
        check_whole("seed", self.seed, 0)
        for name, value in self.options.items():
            check_choice(f"An option of {self.method}", name, OPTIONS[self.method])
            if name in _CHOICES:
                check_choice(name, value)
            elif isinstance(value, str) and value != OPTIONS[self.method][name]:
                raise InputError(
                    f"{name} cannot be the text {value!r}. Give a number, True or False."
                )
        object.__setattr__(self, "options", OPTIONS[self.method] | self.options)

    def using(self, method: str, parent: "RunSpec | None" = None, **options: Option) -> "RunSpec":
        """The same data, network, recipe and seed, under another method."""
        return replace(self, method=method, options=options, parent=parent)

    def with_recipe(self, **changes: Any) -> "RunSpec":
        return replace(self, recipe=replace(self.recipe, **changes))

    def stages(self) -> list["RunSpec"]:
        """This run's ancestors, then itself."""
        return [*(self.parent.stages() if self.parent else []), self]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "RunSpec":
        return cls(
            DataSpec(**saved["data"] | {"attributes": tuple(saved["data"]["attributes"])}),
            saved["method"],
            Network(**saved["network"]),
            Recipe(**saved["recipe"]),
            saved["seed"],
            saved["options"],
            cls.from_dict(saved["parent"]) if saved["parent"] else None,
        )


@dataclass(frozen=True)
class Profile:
    """How much to run, and with which networks and schedules."""

    name: str
    qs: tuple[float, ...] = (0.9, 0.95, 0.99)
    seeds: int = 3  # for the headline methods; the rest get one
    extras: bool = True  # our controls, the study of GMBM+, TMP-MNIST and the tuned trunk
    digit_network: Network = Network()
    digit_recipe: Recipe = Recipe()
    digit_limit: int | None = None
    tuning_epochs: int = 3
    photo_weights: str = ""  # empty: the hub model
    photo_stages: int = 0
    photo_recipe: Recipe = Recipe(12, 1e-3, weight_decay=1e-3, augment="mirror")
    photo_size: int = 128
    photo_limit: int | None = None


_PAPER_RECIPE = Recipe(80, 1e-3, "steps", weight_decay=1e-4, threads=0)
PROFILES = {
    "quick": Profile(
        "quick",
        qs=(0.99,),
        seeds=1,
        extras=False,
        digit_recipe=Recipe(epochs=2),
        tuning_epochs=1,
        photo_size=96,
        photo_limit=1500,
    ),
    "full": Profile("full"),
    "paper": Profile(
        "paper",
        digit_network=Network("release"),
        digit_recipe=_PAPER_RECIPE,
        tuning_epochs=10,
        photo_stages=ALL_STAGES,
        photo_recipe=replace(_PAPER_RECIPE, epochs=20, augment="mirror"),
        photo_size=224,
    ),
    # For the tests: stand-in digits and a few steps. Its numbers mean nothing.
    "tiny": Profile(
        "tiny",
        qs=(0.99,),
        seeds=1,
        digit_recipe=Recipe(epochs=1),
        digit_limit=400,
        tuning_epochs=1,
        photo_recipe=Recipe(1, 1e-3, augment="mirror"),
        photo_size=32,
        photo_limit=100,
    ),
}


@dataclass(frozen=True)
class Workspace:
    data: Path  # datasets; may be read-only
    store: Path  # runs and caches
    figures: Path

    @property
    def cache(self) -> Path:
        return self.store / "cache"

    @property
    def runs(self) -> Path:
        return self.store / "runs"

    @classmethod
    def locate(cls, data: str | Path | None = None) -> "Workspace":
        """Outputs go under `GMBM_HOME`, else the checkout, else the current folder."""
        checkout = Path(__file__).resolve().parents[1]
        default = checkout if (checkout / "run_all.sh").exists() else Path.cwd()
        home = Path(os.environ.get("GMBM_HOME") or default).resolve()
        named = data or os.environ.get("GMBM_DATA")
        folder = Path(named or home / "data").expanduser().resolve()
        if named and not folder.is_dir():
            raise InputError(
                f"The data folder {folder} does not exist. Check --data and GMBM_DATA."
            )
        return cls(folder, home / "data", home / "figures")
