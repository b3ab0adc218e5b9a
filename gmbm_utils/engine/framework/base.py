"""What every method is: a module that turns a batch into named losses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.digits import draw_weights
from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.core.settings import Option, Range
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks.classifier import Classifier, Readout, bias_encoders
from gmbm_utils.engine.networks.feed import Batch, Feed, Rows
from gmbm_utils.errors import InputError
from gmbm_utils.models import BiasEncoders, BiasHeads


@dataclass(frozen=True)
class Context:
    """What a method is built from: its run, its data and its parent's weights."""

    spec: RunSpec
    dataset: Dataset
    parent_weights: dict[str, Tensor] | None = None
    parent_key: str = ""
    # Trains another method on some rows of the same images, in memory, through the same loop.
    fit: Callable[[RunSpec, Dataset], "Method"] | None = None


def stored_view(spec: RunSpec) -> str | None:
    """Name the augmentation under which frozen encoders' features are stored, if they are.

    A crop may cut an attribute out of view, so under `crop` they read whole images.
    """
    if spec.recipe.augment == "none" and spec.network.is_fine_tuned:
        return "none"
    return {"crop": "none", "release": "release"}.get(spec.recipe.augment)


class Method(nn.Module):
    """The base class of a training method. By itself it is plain cross-entropy.

    Override `forward`, which turns a `Batch` into a dict of scalars. "loss" is minimised, and
    the others go into the run's history. For more, override `stages`, `prepare`,
    `sampling_weights` or `draw`.

    Parameters
    ----------
    context : Context
        The run's `spec` and `dataset`. The trainer gives it.

    Attributes
    ----------
    classifier : torch.nn.Module
        The `backbone` and linear `head` that are trained and kept.
    options : Options
        The values of your nested dataclass `Options`.
    ranges : dict
        By option, the `Range` or the list that a search tries.
    reads_biases : bool
        Set it to False, and the method is never shown the attributes.
    reads_validation : bool
        Set it to True, to get a table's validation rows from `fit`.
    splits_over_processes : bool
        Set it to False if the loss compares the images of a batch.

    Examples
    --------
    >>> import torch.nn.functional as F
    >>> from gmbm_utils import Method, Study, register_method
    >>> @register_method("smoothed", title="Label smoothing")
    ... class Smoothed(Method):
    ...     def forward(self, batch):
    ...         logits = self.classifier(batch.inputs)
    ...         return {"loss": F.cross_entropy(logits, batch.labels, label_smoothing=0.1)}
    >>> "loss" in Study("tiny").run("smoothed").history
    True
    """

    @dataclass(frozen=True)
    class Options:
        """Typed settings with their defaults. They are part of a run's key."""

    name: ClassVar[str]  # these three are set by `register_method`
    title: ClassVar[str]
    offered: ClassVar[bool]

    # Of a built-in method: raise it whenever its runs would come out otherwise. The pins tell.
    version: ClassVar[int]
    # What a search tries for each option: a range of numbers, or a list of choices.
    ranges: ClassVar[dict[str, Range | list[Option]]] = {}
    pretrained_defaults: ClassVar[dict[str, Option]] = {}  # where a pretrained network needs others
    passed_on: ClassVar[tuple[str, ...]] = ()  # options that only its other stages read
    default_backbone: ClassVar[str | None] = None  # on photographs, if not the usual one
    relative_cost: ClassVar[float] = 1.3  # beside ERM's; only for guessing the time left
    reads_biases: ClassVar[bool] = True  # if not, it is never shown them
    reads_validation: ClassVar[bool] = False  # if not, `fit` gives it no validation rows
    reads_patches: ClassVar[bool] = False
    holds_out: ClassVar[bool] = False  # whether it sets `held_out`, which spares `fit` some runs
    splits_over_processes: ClassVar[bool] = True  # a batch's loss is the mean of its shares' losses
    unit_features = False  # whether the head reads h / |h|

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        """The last stage of training, which names those before it as its parents."""
        if setup.base.network.pretrained:
            options = cls.pretrained_defaults | options
        return setup.base.using(cls.name, None, **options)

    @classmethod
    def unused(cls, spec: RunSpec) -> tuple[str, ...]:
        """Name the options, its own and the recipe's, that have no effect in this run."""
        return ()

    @classmethod
    def cost(cls, spec: RunSpec) -> float:
        """Guess the time of a step, as a multiple of ERM's."""
        return cls.relative_cost

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self.options = self.Options(**context.spec.options)
        self.classes = len(context.dataset.schema.classes)
        self.classifier = Classifier(context.spec.network, self.classes, readout=self.readout())
        self.encoders: BiasEncoders | None = None
        self.findings: dict[str, Any] = {"notes": []}  # stored with the run, and shown by `fit`
        # Some training rows' logits from models that never saw them, and their labels, if known.
        self.held_out: tuple[np.ndarray, np.ndarray] | None = None
        self._frozen: list[nn.Module] = []
        self.stored_bias_features: Rows | None = None

    def readout(self) -> Readout:
        return Readout(self.unit_features)

    def prepare(self, feed: Feed) -> None:
        """Look at the training images before the first step. It runs again on resuming."""

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = self.classifier.backbone(batch.inputs)
        loss = F.cross_entropy(self.logits(features), batch.labels)
        return {"loss": loss, "norm": features.detach().float().norm(dim=1).mean()}

    def sampling_weights(self) -> np.ndarray | None:
        """Each training image's weight in a draw with replacement. None means a plain shuffle."""
        train = self.context.dataset.train
        if not self.context.spec.recipe.sampler or not train.biases.size:
            return None
        return draw_weights(train.labels, train.biases, self.classes)

    def draw(self, feed: Feed, index: Tensor) -> Batch:
        """Make the augmented batch of some training rows."""
        return feed.batch(index, self.context.spec.recipe.augment)

    def logits(self, features: Tensor) -> Tensor:
        """The prediction from a backbone feature alone."""
        return self.classifier.logits(features)

    def train(self, mode: bool = True) -> "Method":
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def freeze(self, module: nn.Module) -> None:
        """Stop gradients, dropout and batch-norm updates in `module`."""
        self._frozen.append(module.requires_grad_(False))

    def new_encoders(self) -> BiasEncoders:
        """Make a bias encoder for each attribute, with features as wide as the backbone's."""
        attributes = len(self.context.dataset.schema.attributes)
        encoders = bias_encoders(self.context.spec.network, attributes)
        self.freeze(encoders.shared)
        return encoders

    def new_bias_heads(self) -> BiasHeads:
        return BiasHeads(
            self.classifier.head.in_features, self.context.dataset.schema.cardinalities
        )

    def inherit(self, name: str, module: nn.Module) -> None:
        """Load the parent run's submodule `name` into `module`."""
        weights = (self.context.parent_weights or {}).items()
        state = {k.removeprefix(f"{name}."): v for k, v in weights if k.startswith(f"{name}.")}
        if not state:
            raise InputError(f"{self.context.spec.method} needs a parent run that trained {name}.")
        module.load_state_dict(state)

    def store_bias_features(self, feed: Feed) -> None:
        """Run frozen encoders once for each image, where the recipe lets them sit out the steps."""
        if (view := stored_view(self.context.spec)) and self.encoders in self._frozen:
            self.stored_bias_features = feed.encoded(self.encoders, view)
            self._rows_of = feed.rows_of

    def bias_features(self, batch: Batch) -> Tensor:
        """Compute the bias features [n, k, d] of a batch."""
        assert self.encoders is not None
        if self.stored_bias_features is None:
            return self.encoders(batch.inputs)
        return self.stored_bias_features[self._rows_of(batch.index)].float()

    def inherited_encoders(self) -> BiasEncoders:
        """Load the parent run's bias encoders, and freeze them."""
        encoders = self.new_encoders()
        self.inherit("encoders", encoders)
        self.freeze(encoders)
        return encoders


class Solved(Method):
    """A method that is fitted in one go, with no steps."""

    @classmethod
    def unused(cls, spec: RunSpec) -> tuple[str, ...]:
        return ("epochs", "learning_rate", "augment") if spec.network.reads_vectors else ()

    @classmethod
    def heads(cls, spec: RunSpec, classes: int) -> float:
        """Guess how many linear heads it solves, for the estimate of its time."""
        return 6

    def solve(self, feed: Feed) -> float:
        """Set `self.classifier`, and return the training loss."""
        raise NotImplementedError

    def fit(self, spec: RunSpec, dataset: Dataset) -> Method:
        assert self.context.fit is not None
        return self.context.fit(spec, dataset)

    def adopt(self, other: Method) -> None:
        """Become a method that was fitted in this one's place."""
        self.classifier = other.classifier.cpu()
        self.held_out = other.held_out
        self.findings = other.findings
