"""`unlabelled`, which is ours: guess the shortcuts from images and classes, and adjust for them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.digits import draw_weights
from gmbm_utils.engine.core.dataset import Dataset, Split
from gmbm_utils.engine.core.settings import DINOV2, Option, Range
from gmbm_utils.engine.framework.base import Method
from gmbm_utils.engine.framework.heads import FOLDS
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.priors import single_shortcut_prior
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods.groups import ERM
from gmbm_utils.engine.methods.plus import swap_regions
from gmbm_utils.engine.methods.surroundings import Surroundings
from gmbm_utils.engine.methods.unlabelled_head import PRICE, Capped, UnlabelledHead
from gmbm_utils.engine.networks.classifier import Classifier
from gmbm_utils.engine.networks.feed import Batch, Feed
from gmbm_utils.errors import InputError
from gmbm_utils.losses import adjusted_cross_entropy, generalised_cross_entropy, swap_some

_SIDE = 28  # of the grid from which a weak model sees a twentieth
_WEAK_STEPS = 400
_STRONG_SHORTCUT = 0.8  # how far from chance to perfect a weak model must get
_FEWEST_CONFLICTS = 10


@register_method("unlabelled", "Unlabelled")
class Unlabelled(Method):
    """From scratch: what a model too weak to see the class gets right must be a shortcut.

    The weak models' guesses stand for the attributes in the sampler and the prior, and feature
    statistics are swapped as in GMBM+.
    """

    @dataclass(frozen=True)
    class Options(Method.Options):
        weak_models: int = 4
        swap_share: float = 0.75
        price: float = PRICE

    options: Options
    version = 1
    ranges = {"swap_share": Range(0.25, 1)}
    passed_on = ("price",)
    default_backbone = DINOV2
    reads_biases = False
    splits_over_processes = False  # donors come from the process's own share

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        network, price = setup.base.network, options.get("price", PRICE)
        if not 0 <= float(price) <= 100:  # type: ignore[arg-type]
            raise InputError(f"price is in points, from 0 to 100. It cannot be {price}.")
        if network.name == DINOV2:
            return setup.base.using(Surroundings.name, None, **options)
        if network.reads_vectors:
            return setup.base.using(UnlabelledHead.name, None, **options)
        return setup.base.using(
            TunedBlend.name if network.pretrained else cls.name, None, **options
        )

    @classmethod
    def unused(cls, spec: RunSpec) -> tuple[str, ...]:
        return ("swap_share",) if spec.network.pretrained else ("price",)

    def prepare(self, feed: Feed) -> None:
        train = self.context.dataset.train
        guesses = weak_guesses(feed, train, self.classes, self.options.weak_models)
        right = guesses == train.labels[:, None]
        chance = np.bincount(train.labels).max() / len(train)
        strong = right.mean(0) - chance >= _STRONG_SHORTCUT * (1 - chance)
        conflicts = int((~right[:, strong]).any(1).sum())
        self._guessed = replace(train, biases=guesses[:, strong])
        self.findings["adjusted"] = conflicts >= _FEWEST_CONFLICTS
        note = (
            f"A linear model on a twentieth of the pixels gets {right.mean(0).max():.1%} of the "
            "training images right. "
        )
        prior = torch.zeros(len(train), self.classes)
        if self.findings["adjusted"]:
            prior = single_shortcut_prior(self._guessed, self.classes, True)
            note += (
                f"What it sees was taken for a shortcut: the {conflicts:,} images that such models "
                "miss were drawn more often, and colour and texture were swapped between images. "
                "If those are your classes, train with the method erm."
            )
        elif strong.any():
            note += "Too few images contradict it to learn anything else, so this is plain ERM."
        else:
            note += "That is weak evidence of a shortcut, so this is plain ERM."
        self.prior = nn.Buffer(prior.to(feed.device), persistent=False)
        self._regions = swap_regions(feed)
        self.findings["notes"].append(note)

    def sampling_weights(self) -> np.ndarray | None:
        if not self.findings["adjusted"]:
            return None
        return draw_weights(self._guessed.labels, self._guessed.biases, self.classes)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        swaps = self.findings["adjusted"] and not self.context.spec.network.pretrained
        share = self.options.swap_share if swaps else 0
        features = swap_some(self.classifier.backbone, batch.inputs, share, regions=self._regions)
        return {
            "loss": adjusted_cross_entropy(
                self.logits(features), self.prior[batch.index], batch.labels
            )
        }


@register_method("unlabelled-tuned", offered=False)
class TunedBlend(Capped):
    """Networks that are fine-tuned from one start lie close, so their weights can be blended."""

    Options = Unlabelled.Options  # type: ignore[assignment]
    version = 1
    relative_cost = 3.0

    @classmethod
    def unused(cls, spec: RunSpec) -> tuple[str, ...]:
        return Unlabelled.unused(spec)

    def solve(self, feed: Feed) -> float:
        dataset = self.context.dataset
        is_spare = dataset.train.folds(FOLDS, self.context.spec.seed) == 0
        if is_spare.all():
            raise InputError("The training rows are all one subject's, so none can be held out.")
        spare = dataset.train.take(is_spare)
        twin_at = self._blends(replace(dataset, train=dataset.train.take(~is_spare)))

        def logits_at(share: float) -> Tensor:
            twin = twin_at(share)
            with torch.no_grad():
                return torch.cat([twin(inputs).float().cpu() for inputs in feed.in_order(spare)])

        share = self.affordable_share(logits_at, spare.labels)
        self.classifier = self._blends(dataset)(share).cpu()
        if share:
            self.findings["notes"].append(
                "The adjusted network learnt most from the images that a linear model on a few "
                "pixels gets wrong."
            )
        return self.held_out_loss()

    def _blends(self, dataset: Dataset) -> Callable[[float], Classifier]:
        """Make a function that blends ERM's weights with a share of the adjusted network's."""
        spec = self.context.spec
        plain = cache(lambda: self.fit(spec.using(ERM.name), dataset).classifier)
        adjusted = cache(lambda: self.fit(spec.using(Unlabelled.name, **spec.options), dataset))

        def blend(share: float) -> Classifier:
            if not share or not adjusted().findings["adjusted"]:
                return plain()
            mixed = copy.deepcopy(adjusted().classifier)
            for name, value in mixed.state_dict().items():
                if value.is_floating_point():
                    value.lerp_(plain().state_dict()[name], 1 - share)
            return mixed

        return blend


def weak_guesses(feed: Feed, train: Split, classes: int, models: int) -> np.ndarray:
    """[n, models]: the classes given by linear models that each see a twentieth of the pixels."""
    places = torch.rand(models, _SIDE**2).argsort(1)[:, : _SIDE**2 // 20]

    def seen(inputs: Tensor) -> Tensor:
        pixels = F.adaptive_avg_pool2d(inputs[:, :3], _SIDE).flatten(2).cpu()
        return pixels[:, :, places].permute(2, 0, 1, 3).flatten(2)

    values = torch.cat([seen(inputs) for inputs in feed.in_order(train)], dim=1)
    values -= values.mean(1, keepdim=True)
    values /= values.std(1, keepdim=True).clamp(min=1e-3)
    labels = torch.from_numpy(train.labels)
    weight = torch.zeros(models, values.shape[2], classes, requires_grad=True)
    bias = torch.zeros(models, 1, classes, requires_grad=True)
    optimiser = torch.optim.Adam([weight, bias], 0.02)
    for index in torch.randint(len(train), (_WEAK_STEPS, 256)):
        logits = values[:, index] @ weight + bias
        optimiser.zero_grad()
        generalised_cross_entropy(logits.flatten(0, 1), labels[index].repeat(models)).backward()
        optimiser.step()
    return (values @ weight + bias).argmax(2).T.numpy()
