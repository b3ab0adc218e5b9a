"""Cross-risk minimisation (Pezeshki et al., 2023): GroupDRO on groups found with no bias labels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.engine.core.dataset import leaders
from gmbm_utils.engine.core.settings import Option
from gmbm_utils.engine.framework.base import Context, Method
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods.groups import GroupDRO
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.classifier import Classifier, Readout
from gmbm_utils.engine.networks.feed import Batch, Feed
from gmbm_utils.losses import flip_probability


def new_twins(context: Context) -> nn.ModuleList:
    """Two classifiers whose heads start at zero. On a frozen trunk they are linear."""
    network = context.spec.network
    readout = Readout(linear=network.reads_vectors)
    twins = [
        Classifier(network, len(context.dataset.schema.classes), readout=readout) for _ in range(2)
    ]
    for twin in twins:
        nn.init.zeros_(twin.head.weight)
        nn.init.zeros_(twin.head.bias)
    return nn.ModuleList(twins)


def environments(predictions: Tensor, labels: Tensor) -> Tensor:
    """1 where either twin's prediction [2, n] differs from the original label."""
    return (predictions != labels).any(0).long()


@register_method("xrm-twins", offered=False)
class Twins(Method):
    """Each twin learns from its half of the images, whose labels drift to the other's guesses."""

    version = 1
    relative_cost = 2.0
    reads_biases = False
    splits_over_processes = False  # the classes' sizes are those of a process's own share

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.freeze(self.classifier)
        self.twins = new_twins(context)
        self.working = nn.Buffer(torch.tensor(context.dataset.train.labels))
        first = leaders(context.dataset.train.units, len(self.working))
        self.owners = nn.Buffer(torch.randint(2, self.working.shape)[first])

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        first, second = (twin(batch.inputs) for twin in self.twins)
        first_owns = self.owners[batch.index, None] == 0
        working = self.working[batch.index]
        losses = F.cross_entropy(first.where(first_owns, second), working, reduction="none")
        sizes = losses.new_zeros(self.classes).index_add(0, working, torch.ones_like(losses))
        confidence, guess = second.where(first_owns, first).detach().softmax(1).max(1)
        flips = torch.rand_like(confidence) < flip_probability(confidence, self.classes)
        devices.assign(self.working, batch.index, guess.where(flips, working))
        flipped = (working != batch.labels).float().mean()
        return {"loss": (losses / sizes[working]).sum(), "flipped": flipped}


@register_method("xrm", "XRM")
class XRM(GroupDRO):
    version = 1
    reads_biases = False

    @classmethod
    def stages(cls, setup: Setup, **options: Option) -> RunSpec:
        return setup.base.using(cls.name, setup.preliminary(Twins.name), **options)

    @torch.no_grad()
    def prepare(self, feed: Feed) -> None:
        train = self.context.dataset.train
        twins = new_twins(self.context).to(feed.device).eval()
        self.inherit("twins", twins)
        chunks = [torch.stack([twin(x).argmax(1) for twin in twins]) for x in feed.in_order(train)]
        found = environments(torch.cat(chunks, dim=1).cpu(), torch.from_numpy(train.labels)).numpy()
        self.use_attributes(found[:, None])
        self.findings["notes"].append(
            f"XRM's twins get {found.mean():.1%} of the training images wrong."
        )
