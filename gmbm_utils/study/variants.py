"""The rows that results name: the registered methods, and fixed variants of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gmbm_utils.engine.core.notes import plural
from gmbm_utils.engine.core.settings import SIGLIP, Network, Option
from gmbm_utils.engine.core.view import View
from gmbm_utils.engine.datasets.many_shortcuts import WEDGES
from gmbm_utils.engine.datasets.multi_color_mnist import PUBLISHED_EPOCHS, WEIGHT_DECAY
from gmbm_utils.engine.framework import registry
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.errors import InputError, check_choice
from gmbm_utils.losses import LAMBDA
from gmbm_utils.study import release


@dataclass(frozen=True)
class Variant:
    title: str
    build: Callable[[Setup], RunSpec]
    backbone: str | None = None  # if not its method's own


def _as_variant(name: str) -> Variant:
    return Variant(registry.METHODS[name].title, lambda setup: setup.build(name))


REGISTERED = View(lambda: {name: _as_variant(name) for name in registry.offered()})
WEIGHTINGS = {
    "gmbm-negative": Variant(
        "GMBM, negative weighting", lambda s: s.tuned(s.abil(fusion="negative"))
    ),
    "gmbm-scaled": Variant("GMBM, scaled weighting", lambda s: s.tuned(s.abil(fusion="scaled"))),
}
_RELEASE_WEIGHT = (
    LAMBDA / 128**2
)  # the release squares a batch's mean, which shrinks its penalty so

# Readings of the paper that its text allows. Each makes one change to our GMBM.
ABIL_READINGS = {
    "gmbm-mean": Variant("GMBM, mean fusion", lambda s: s.gmbm(fusion="mean")),
    "gmbm-detached": Variant("GMBM, detached encoders", lambda s: s.gmbm(detach=True)),
    "gmbm-frozen": Variant("GMBM, frozen encoders", lambda s: s.gmbm(encoders="frozen")),
    "gmbm-shuffled": Variant(
        "GMBM, frozen and shuffled", lambda s: s.gmbm(encoders="frozen", features="shuffled")
    ),
}
GSFT_READINGS = {
    "gmbm-lambda-0": Variant("GSFT with λ = 0", lambda s: s.gmbm(weight=0.0)),
    "gmbm-lambda-release": Variant(
        "GSFT at the release's scale", lambda s: s.gmbm(weight=_RELEASE_WEIGHT)
    ),
    "gmbm-lambda-1": Variant("GSFT with λ = 1", lambda s: s.gmbm(weight=1.0)),
    "gmbm-lambda-100": Variant("GSFT with λ = 100", lambda s: s.gmbm(weight=100.0)),
    "gmbm-all-layers": Variant("GSFT on every layer", lambda s: s.gmbm(scope="all")),
    "gmbm-all-layers-0": Variant("Every layer, λ = 0", lambda s: s.gmbm(scope="all", weight=0.0)),
    "gmbm-all-layers-100": Variant(
        "Every layer, λ = 100", lambda s: s.gmbm(scope="all", weight=100.0)
    ),
    "gmbm-pruning": Variant(
        "Every layer, gradient pruned", lambda s: s.gmbm(scope="all", penalty="pruning")
    ),
}


def _on_erm(weight: float) -> Variant:
    title = f"GSFT on ERM, λ = {weight:g}"
    return Variant(title, lambda s: s.gmbm(encoders="frozen", scale=0.0, weight=weight))


GSFT_ON_ERM = {f"gsft-on-erm-{weight:g}": _on_erm(weight) for weight in (0.0, 0.01, 100.0)}


def _printed_in_full(setup: Setup) -> Setup:
    """Lengthen Algorithm 1's set-up from Table 1's 6 + 3 epochs to the text's 80 + 10."""
    epochs = min(80, setup.base.recipe.epochs * 80 // 6)
    tuning_epochs = min(10, setup.tuning_epochs * 10 // 3)
    return replace(setup.printed().with_recipe(epochs=epochs), tuning_epochs=tuning_epochs)


# From our recipe to Algorithm 1's: each change alone, then all of them.
RECIPE_STUDY = {
    "gmbm-no-sampler": Variant("GMBM, no sampler", lambda s: s.with_recipe(sampler=False).gmbm()),
    "gmbm-no-warp": Variant(
        "GMBM, no augmentation", lambda s: s.with_recipe(augment="none").gmbm()
    ),
    "gmbm-printed-rate": Variant(
        "GMBM, the paper's rate",
        lambda s: s.with_recipe(learning_rate=1e-3, schedule="constant").gmbm(),
    ),
    "gmbm-as-printed": Variant("Algorithm 1 as printed", lambda s: s.printed().gmbm(scope="all")),
    "erm-as-printed": Variant("ERM without the recipe", lambda s: s.printed().base),
    "gmbm-as-printed-long": Variant(
        "Algorithm 1 as printed, 80 + 10 epochs", lambda s: _printed_in_full(s).gmbm(scope="all")
    ),
    "abil-as-printed-long": Variant(
        "ABIL as printed, 80 epochs", lambda s: _printed_in_full(s).abil()
    ),
    "erm-as-printed-long": Variant(
        "ERM without the recipe, 80 epochs", lambda s: _printed_in_full(s).base
    ),
}
CONTROLS = ABIL_READINGS | GSFT_READINGS | GSFT_ON_ERM | RECIPE_STUDY


def _plus_short(title: str, **options: Option) -> Variant:
    return Variant(
        title, lambda s: s.build("gmbm-plus", **options).with_recipe(epochs=s.base.recipe.epochs)
    )


PLUS_STUDY = {
    "plus-short": _plus_short("GMBM+ at GMBM's epochs"),
    "plus-short-unsigned": _plus_short("GMBM+ short, unsigned swap", statistics="unsigned"),
    # With nothing swapped, every image gets the whole prior, which is logit adjustment.
    "plus-short-no-swap": Variant("GMBM+ short, no swap", lambda s: s.build("logit-adjustment")),
    "plus-short-no-prior": _plus_short("GMBM+ short, no prior", adjust=False),
    "erm-jitter": Variant(
        "ERM with colour jitter", lambda s: s.with_recipe(augment="warp-jitter").base
    ),
    "gmbm-swap": Variant("GMBM with the swap", lambda s: s.gmbm(swap_share=0.75)),
    "logit-adjustment-long": Variant(
        "Logit adjustment at GMBM+'s epochs", lambda s: s.longer().base.using("logit-adjustment")
    ),
    "gmbm-long": Variant("GMBM at GMBM+'s epochs", lambda s: s.longer().gmbm()),
    "ceiling": Variant("ERM on unbiased data", lambda s: s.longer().with_data(q=0.1).base),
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


def _diagnosis(encoders: str, features: str) -> Variant:
    title = f"ABIL, {encoders}, {features}"
    return Variant(title, lambda s: s.abil(encoders=encoders, features=features))


# Why GMBM fails on a frozen trunk: stage 1 alone, one change at a time from Algorithm 1.
DIAGNOSIS = {
    "abil-frozen": _diagnosis("frozen", "per-image"),
    "abil-frozen-shuffled": _diagnosis("frozen", "shuffled"),
    "abil-joint-per-value": _diagnosis("joint", "per-value"),
    "abil-frozen-per-value": _diagnosis("frozen", "per-value"),
}
WITH_FEW_LABELS = {
    "erm-plain": Variant("ERM, plain shuffle", lambda s: s.with_recipe(sampler=False).base),
    "erm-linear": Variant("ERM, linear head", lambda s: s.build("auto", candidates="erm")),
    "erm-siglip": Variant("ERM, linear head", lambda s: s.build("auto", candidates="erm"), SIGLIP),
    "words": Variant("Words", lambda s: s.build("words")),
    "unlabelled-uncapped": Variant(
        "Unlabelled, cap lifted", lambda s: s.build("unlabelled", price=100)
    ),
    "auto-tenth": Variant(
        "Auto, attributes on a tenth", lambda s: s.with_data(known_share=0.1).build("auto")
    ),
}


def _as_published(setup: Setup) -> Setup:
    """Lengthen a set-up to Multi-Color MNIST's published 100 epochs, in `full` and `paper`."""
    return setup.with_recipe(epochs=min(5 * setup.base.recipe.epochs, PUBLISHED_EPOCHS))


def _faint(setup: Setup) -> RunSpec:
    """ERM as the code of that benchmark's authors has it."""
    decayed = _as_published(setup).with_recipe(weight_decay=WEIGHT_DECAY)
    return replace(decayed.base, network=Network("mlp-faint"))


AT_PUBLISHED_LENGTH = {
    "erm-faint": Variant("ERM long, pixels divided by 255 twice", _faint),
    "erm-faint-no-decay": Variant(
        "The same, with no weight decay", lambda s: _faint(s).with_recipe(weight_decay=0.0)
    ),
    "erm-long": Variant("ERM long", lambda s: _as_published(s).base),
    "unlabelled-long": Variant("Unlabelled long", lambda s: _as_published(s).build("unlabelled")),
}
# The release draws digits with its sampler, which the field's recipes lack.
WITH_SAMPLER = {
    "gmbm-sampler": Variant("GMBM with the sampler", lambda s: s.with_recipe(sampler=True).gmbm())
}
# When we fine-tune, the encoders see balanced groups. The release's see the skewed rows.
RELEASE_ENCODERS = {
    "badd-skewed": Variant(
        "BAdd, the release's encoders", lambda s: s.build("badd", encoders="frozen")
    ),
    "gmbm-skewed": Variant("GMBM, the release's encoders", lambda s: s.gmbm(encoders="frozen")),
}


def _on_their_network(title: str, build: Callable[[Setup], RunSpec]) -> Variant:
    return Variant(title, lambda s: build(release.on_digits(s)))


def _on_our_network(title: str, build: Callable[[Setup], RunSpec]) -> Variant:
    return Variant(f"{title}, compact network", lambda s: build(release.on_digits(s, Network())))


def _encoder_trial(training: str, epochs: int) -> Variant:
    def build(setup: Setup) -> RunSpec:
        short = setup.with_recipe(epochs=min(20, setup.base.recipe.epochs))
        return replace(short, encoder_epochs=epochs).abil(encoders=training)

    rows = "skewed" if training == "frozen" else training
    return _on_our_network(f"Encoders on {rows} rows for {plural(epochs, 'epoch')}", build)


# The authors' digit experiment. The last two change only its second stage's penalty.
RELEASE = {
    "erm-release": _on_their_network("ERM as released", lambda s: s.base),
    "abil-release": _on_their_network("First stage as released", lambda s: s.abil()),
    "gmbm-release": _on_their_network("GMBM as released", lambda s: s.gmbm()),
    "gmbm-release-lambda-0": _on_their_network(
        "GMBM as released, λ = 0", lambda s: s.gmbm(weight=0.0)
    ),
    "gmbm-release-printed": _on_their_network(
        "GMBM as released, the printed penalty", lambda s: s.gmbm(penalty="gradient")
    ),
}
# The same recipe on our network: the step between their figure and ours.
BRIDGE = {
    "erm-bridge": _on_our_network("ERM as released", lambda s: s.base),
    "abil-bridge": _on_our_network("First stage as released", lambda s: s.abil()),
    "gmbm-bridge": _on_our_network("GMBM as released", lambda s: s.gmbm()),
    "abil-bridge-attention": _on_our_network(
        "First stage with attention", lambda s: s.abil(fusion="softmax")
    ),
    "gmbm-bridge-attention": _on_our_network(
        "GMBM with attention", lambda s: s.gmbm(fusion="softmax")
    ),
}
# The release lacks the encoders' training, so these chose it by their validation scores.
ENCODER_TRIALS = {
    f"abil-bridge-{training}-{epochs}": _encoder_trial(training, epochs)
    for training in ("frozen", "balanced")
    for epochs in (1, 3)
}
SHARPNESS = 10.0
ATTENTIONS = {
    "abil-mean": Variant("ABIL, plain mean", lambda s: s.abil(fusion="mean")),
    "abil-sharpened": Variant("ABIL, sharpened", lambda s: s.abil(sharpness=SHARPNESS)),
}


def _lasting(penalty: str, scope: str, weight: float) -> Variant:
    layers = "Every layer" if scope == "all" else "Last layers"
    title = f"{layers}, {penalty} penalty, λ = {weight:g}"
    return Variant(title, lambda s: s.gmbm(penalty=penalty, scope=scope, weight=weight))


# Of four decades, the smaller weight did best on one seed's development digits.
PENALTY_CONTROLS = {
    f"{penalty}-{scope}-{weight:g}": _lasting(penalty, scope, weight)
    for scope in ("last-norm", "all")
    for penalty in ("unit-error", "head")
    for weight in (0.001, 0.1)
} | {"head-all-0": _lasting("head", "all", 0.0)}


def _labelling(title: str, count: int, **options: Option) -> Variant:
    strongest = WEDGES[::2][:count]
    return Variant(f"ABIL, {title}", lambda s: s.with_data(attributes=strongest).abil(**options))


# The last two ask why one encoder is enough: is it the label, or the class's own gradient?
PARTLY_LABELLED = {
    "abil-two-labelled": _labelling("the two strongest labelled", 2),
    "abil-one-labelled": _labelling("the strongest labelled", 1),
    "abil-one-detached": _labelling("the same, its encoder detached", 1, detach=True),
    "abil-none-labelled": _labelling("one encoder and no label", 1, beta=0.0),
}
ON_A_STREAM = {
    "stream-untouched": Variant("Doing nothing", lambda s: s.build("gating").stages()[0]),
    "stream-tuned": Variant("Plain fine-tuning", lambda s: s.build("gating", strength=0.0)),
}
_FIXED = (
    WEIGHTINGS | CONTROLS | PLUS_STUDY | SWEEPS | DIAGNOSIS | WITH_FEW_LABELS
    | AT_PUBLISHED_LENGTH | WITH_SAMPLER | RELEASE_ENCODERS | ON_A_STREAM
    | RELEASE | BRIDGE | ENCODER_TRIALS | ATTENTIONS | PARTLY_LABELLED | PENALTY_CONTROLS
)  # fmt: skip
VARIANTS = View(lambda: REGISTERED | _FIXED)


def build(name: str, setup: Setup, **options: Option) -> RunSpec:
    """The last stage of the method or variant `name`."""
    check_choice("method", name, VARIANTS)
    if name in REGISTERED:
        return setup.build(name, **options)
    if options:
        raise InputError(
            f"{name} is a fixed variant. Give the options to the method that it varies."
        )
    return VARIANTS[name].build(setup)


def title(name: str) -> str:
    return VARIANTS[name].title if name in VARIANTS else name


def searched_name(method: str, trials: int, rule: str) -> str:
    """Name a method's runs at the settings that a search chose, for `results.csv`."""
    return f"{method}(rule={rule}, trials={trials})"
