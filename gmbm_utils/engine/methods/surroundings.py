"""`unlabelled` on DINOv2: read the subject alone, and adjust for what lies around it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.engine.core.settings import DINOV2
from gmbm_utils.engine.framework.base import Solved
from gmbm_utils.engine.framework.heads import Objective, class_mean, held_out_logits, solve_heads
from gmbm_utils.engine.framework.priors import class_prior
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.methods.unlabelled_head import UnlabelledHead
from gmbm_utils.engine.networks.classifier import Classifier, Readout
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.engine.networks.kinds import IMAGES, KINDS, Kinds
from gmbm_utils.engine.networks.patches import has_patches

_L2, _PRIOR_L2 = 0.05, 0.01
_STRENGTH = 0.8  # of the prior. A patch sees the whole picture, so its kind holds some of the class
_LEAST_KEPT = 0.5  # of a plain head's lead over chance, on held-out training rows


@register_method("surroundings", offered=False)
class Surroundings(Solved):
    """Where the pictures have no surroundings, or the class lies there, clusters stand in."""

    version = 1
    default_backbone = DINOV2
    reads_biases = False
    reads_patches = True
    holds_out = True

    def solve(self, feed: Feed) -> float:
        spec, dataset = self.context.spec, self.context.dataset
        note = self._refusal(feed) if has_patches(dataset, spec.network) else "No patch was read."
        if note:
            self.adopt(self.fit(spec.using(UnlabelledHead.name), dataset))
            self.findings["notes"].insert(0, note)
        assert self.held_out
        logits, labels = map(torch.from_numpy, self.held_out)
        return float(F.cross_entropy(logits, labels))

    def _refusal(self, feed: Feed) -> str | None:
        """Train the classifier, or say why not."""
        spec, train = self.context.spec, self.context.dataset.train
        sample = torch.cat(list(feed.patches(train.sample(IMAGES, spec.seed))))
        kinds = Kinds.found_in(sample, spec.seed)
        if not kinds:
            return "The images are too few or too small to tell the subject from its surroundings."
        if kinds.is_inner.all():
            return "The subject fills these pictures, so nothing was taken for surroundings."
        chunks = [(kinds(x), kinds.amounts(x)) for x in feed.patches(train)]
        subjects, amounts = map(torch.cat, zip(*chunks, strict=True))
        sizes = class_prior(train, self.classes)
        prior = torch.lerp(sizes, self._prior(amounts, kinds, train), _STRENGTH)
        objective = Objective(_L2, prior)
        ours = self._held_out(subjects, objective)
        plain = self._held_out(feed.vectors(train), Objective(_L2, sizes))
        kept, whole = (class_mean(logits, train.labels) for logits in (ours, plain))
        chance = 1 / len(np.unique(train.labels))
        if kept - chance < _LEAST_KEPT * (whole - chance):
            return (
                f"Without the surroundings, held-out training images fell from {whole:.0%} to "
                f"{kept:.0%} right. The class may lie there, so they were kept."
            )
        (head,) = solve_heads(subjects, train.labels, self.classes, [objective])
        readout = Readout(linear=True, pools_subject=True)
        self.classifier = Classifier(spec.network, self.classes, readout=readout)
        self.classifier.backbone[0].load_state_dict(kinds.state_dict())
        self.classifier.head.load_state_dict(vars(head))
        self.held_out = ours.numpy(), train.labels
        self.findings["adjusted"] = True
        self.findings["notes"].append(
            "The model reads the subject alone, and was adjusted for what lies around it: "
            f"{1 - kinds.weights(sample).mean():.0%} of the average picture. On held-out training "
            f"images, which share any shortcut, it gets {kept:.0%} right where a plain head gets "
            f"{whole:.0%}, as a mean over the classes."
        )
        return None

    def _prior(self, amounts: Tensor, kinds: Kinds, train: Split) -> Tensor:
        """log P(y | the amounts of the outer kinds), as a mean over the clusterings."""
        priors = []
        for outer in (amounts * (1 - kinds.is_inner)).split(KINDS, dim=1):
            (head,) = solve_heads(outer, train.labels, self.classes, [Objective(_PRIOR_L2)])
            priors.append(head(outer).log_softmax(1))
        return torch.stack(priors).mean(0)

    def _held_out(self, vectors: Tensor, objective: Objective) -> Tensor:
        train, seed = self.context.dataset.train, self.context.spec.seed
        task = vectors, train.labels, self.classes, [objective]
        return held_out_logits(*task, seed, train.units)[0]
