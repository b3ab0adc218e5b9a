"""The methods and variants that results name, and the stages of training behind each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gmbm_utils.config import OPTIONS, Option, RunSpec, check_choice

PLUS_EPOCH_FACTOR = 3
# CelebA's winners in figures/full/searches.csv. The digits' winners are in `config.OPTIONS`.
_PRETRAINED_LOSS_WEIGHTS = {"bc-bb": 0.1, "end": 0.1, "flac": 1000.0, "fairkl": 0.3}


@dataclass(frozen=True)
class Setup:
    """What a table's methods share: data, network, recipe, seed and the second stage's length."""

    base: RunSpec
    tuning_epochs: int = 3
    encoder_training: Option = OPTIONS["abil"]["encoders"]
    penalty_weight: Option = OPTIONS["gsft"]["weight"]

    def with_recipe(self, **changes: object) -> "Setup":
        return replace(self, base=self.base.with_recipe(**changes))

    def with_data(self, **changes: Any) -> "Setup":
        return replace(self, base=replace(self.base, data=replace(self.base.data, **changes)))

    def encoders(self) -> RunSpec:
        epochs = self.base.recipe.epochs
        # Colours are learnt at once; attributes of photographs need the whole schedule.
        brief = epochs if self.base.data.q is None else max(1, epochs // 6)
        return self.base.using("bias-encoders").with_recipe(epochs=brief)

    def baseline(self, method: str, parent: RunSpec | None = None) -> RunSpec:
        """BC+BB, EnD, FLAC or FairKL, with the loss weight that suits this kind of network."""
        if self.base.network.pretrained:
            return self.base.using(method, parent, weight=_PRETRAINED_LOSS_WEIGHTS[method])
        return self.base.using(method, parent)

    def abil(self, **options: Option) -> RunSpec:
        options.setdefault("encoders", self.encoder_training)
        parent = self.encoders() if options["encoders"] == "frozen" else None
        return self.base.using("abil", parent, **options)

    def tuned(self, parent: RunSpec, **options: Option) -> RunSpec:
        """Stage 2, with the paper's constant learning rate of 1e-4."""
        stage = self.base.using("gsft", parent, **options)
        return stage.with_recipe(epochs=self.tuning_epochs, learning_rate=1e-4, schedule="constant")

    def gmbm(self, **options: Option) -> RunSpec:
        options.setdefault("weight", self.penalty_weight)
        return self.tuned(self.abil(), **options)

    def longer(self, factor: float = PLUS_EPOCH_FACTOR) -> "Setup":
        return self.with_recipe(epochs=max(1, round(self.base.recipe.epochs * factor)))

    def plus(self, **options: Option) -> RunSpec:
        # The extra epochs pay for the swap, which a pretrained network does not use.
        setup = self if self.base.network.pretrained else self.longer()
        return setup.base.using("gmbm-plus", None, **options)

    def printed(self) -> "Setup":
        """Algorithm 1 as printed: plain shuffling, no augmentation, Adam at 1e-3."""
        return self.with_recipe(
            sampler=False, augment="none", learning_rate=1e-3, schedule="constant"
        )


@dataclass(frozen=True)
class Variant:
    title: str
    build: Callable[[Setup], RunSpec]


# Methods that users can choose by name.
METHODS = {
    "erm": Variant("ERM", lambda s: s.base),
    "bc-bb": Variant("BC+BB", lambda s: s.baseline("bc-bb")),
    "end": Variant("EnD", lambda s: s.baseline("end")),
    "flac": Variant("FLAC", lambda s: s.baseline("flac", s.encoders())),
    "fairkl": Variant("FairKL", lambda s: s.baseline("fairkl")),
    "badd": Variant("BAdd", lambda s: s.tuned(s.base.using("badd", s.encoders()), weight=0.0)),
    "abil": Variant("ABIL only", lambda s: s.abil()),
    "gmbm": Variant("GMBM", lambda s: s.gmbm()),
    "group-dro": Variant("GroupDRO", lambda s: s.base.using("group-dro")),
    "logit-adjustment": Variant("Logit adjustment", lambda s: s.base.using("logit-adjustment")),
    "gmbm-plus": Variant("GMBM+", lambda s: s.plus()),
}
WEIGHTINGS = {
    "gmbm-negative": Variant(
        "GMBM, negative weighting", lambda s: s.tuned(s.abil(fusion="negative"))
    ),
    "gmbm-scaled": Variant("GMBM, scaled weighting", lambda s: s.tuned(s.abil(fusion="scaled"))),
}
CONTROLS = {
    "gmbm-lambda-0": Variant("GSFT with λ = 0", lambda s: s.gmbm(weight=0.0)),
    "gmbm-lambda-1": Variant("GSFT with λ = 1", lambda s: s.gmbm(weight=1.0)),
    "gmbm-lambda-100": Variant("GSFT with λ = 100", lambda s: s.gmbm(weight=100.0)),
    "gmbm-all-layers": Variant("GSFT on every layer", lambda s: s.gmbm(scope="all")),
    "gmbm-frozen": Variant("GMBM, frozen encoders", lambda s: s.tuned(s.abil(encoders="frozen"))),
    "erm-as-printed": Variant("ERM without the recipe", lambda s: s.printed().base),
    "gmbm-as-printed": Variant("GMBM without the recipe", lambda s: s.printed().gmbm()),
}
PLUS_STUDY = {
    "plus-short": Variant("GMBM+ at GMBM's epochs", lambda s: s.base.using("gmbm-plus")),
    "plus-short-unsigned": Variant(
        "The same, unsigned swap", lambda s: s.base.using("gmbm-plus", statistics="unsigned")
    ),
    "plus-short-no-swap": Variant(
        "The same, no swap", lambda s: s.base.using("gmbm-plus", statistics="none")
    ),
    "plus-short-no-prior": Variant(
        "The same, no prior", lambda s: s.base.using("gmbm-plus", adjust=False)
    ),
    "logit-adjustment-long": Variant(
        "Logit adjustment at GMBM+'s epochs", lambda s: s.longer().base.using("logit-adjustment")
    ),
    "gmbm-long": Variant("GMBM at GMBM+'s epochs", lambda s: s.longer().gmbm()),
    "ceiling": Variant("ERM on unbiased data", lambda s: s.longer().with_data(q=0.1).base),
}


def _last_stage(setup: Setup) -> Setup:
    # Smaller images and two epochs keep real fine-tuning to minutes on a CPU.
    data = replace(setup.base.data, size=min(96, setup.base.data.size))
    base = replace(setup.base, data=data, network=replace(setup.base.network, tuned_stages=1))
    # Under Adam, weight decay would wear the pretrained weights down.
    changes = {"weight_decay": 0.0, "batch_size": 64, "learning_rate": 2e-3}
    return replace(setup, base=base.with_recipe(epochs=min(2, base.recipe.epochs), **changes))


TUNED_TRUNK = {
    "erm-last-stage": Variant("ERM, last stage tuned", lambda s: _last_stage(s).base),
    "gmbm-last-stage": Variant("GMBM, last stage tuned", lambda s: _last_stage(s).gmbm()),
}

# Tables S7 and S8: the weights of the first attribute (alpha) and of the second (beta).
SWEEP_WEIGHTS = {"similarity": (0.0, 0.01, 1.0), "alternative": (0.001, 0.01, 0.1)}


def _sweep_cell(penalty: str, alpha: float, beta: float) -> Variant:
    title = f"{penalty.capitalize()} penalty, α = {alpha:g}, β = {beta:g}"
    return Variant(title, lambda s: s.gmbm(penalty=penalty, weight=alpha, second_weight=beta))


SWEEPS = {
    f"{penalty}-{alpha:g}-{beta:g}": _sweep_cell(penalty, alpha, beta)
    for penalty, weights in SWEEP_WEIGHTS.items()
    for alpha in weights
    for beta in weights
}
VARIANTS = METHODS | WEIGHTINGS | CONTROLS | PLUS_STUDY | TUNED_TRUNK | SWEEPS


def build(name: str, setup: Setup) -> RunSpec:
    """The last stage of the method or variant `name`."""
    check_choice("method", name, VARIANTS)
    return VARIANTS[name].build(setup)


def title(name: str) -> str:
    return VARIANTS[name].title if name in VARIANTS else name
