"""`unlabelled` on DINOv2: read the subject alone, and adjust for what lies around it."""

import torch
from torch import Tensor

from gmbm_utils.engine.framework.heads import Objective, solve_heads
from gmbm_utils.engine.framework.priors import class_prior
from gmbm_utils.engine.framework.registry import register_method
from gmbm_utils.engine.methods.unlabelled_head import UnlabelledHead
from gmbm_utils.engine.networks.classifier import Readout
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.engine.networks.patches import IMAGES, KINDS, Kinds, has_patches

_L2, _PRIOR_L2 = 0.05, 0.01
_STRENGTH = 0.8  # of the prior, since surroundings always hold some of the class itself
_READOUT = Readout(linear=True, pools_subject=True, keeps_whole=True)


@register_method("surroundings", offered=False)
class Surroundings(UnlabelledHead):
    """A head that is adjusted for what lies around each picture's subject.

    Where the pictures have no surroundings, clusters stand in.
    """

    version = 2
    reads_patches = True

    def solve(self, feed: Feed) -> float:
        spec, dataset = self.context.spec, self.context.dataset
        if not has_patches(dataset, spec.network):
            return super().solve(feed)
        sample = torch.cat(list(feed.patches(dataset.train.sample(IMAGES, spec.seed))))
        kinds = Kinds.found_in(sample, spec.seed)
        if not kinds or kinds.is_inner.all():
            self.findings["notes"].append(
                "The subject fills these pictures, so nothing was taken for surroundings."
                if kinds
                else "The images are too few or small to tell the subject from its surroundings."
            )
            return super().solve(feed)
        chunks = [(kinds.subject(x), kinds.amounts(x)) for x in feed.patches(dataset.train)]
        subjects, amounts = map(torch.cat, zip(*chunks, strict=True))
        if self.blend(subjects, _L2, self._prior(amounts, kinds), _READOUT):
            self.classifier.backbone[0].load_state_dict(kinds.state_dict())
            self.findings["notes"].append(
                "The adjusted head reads the subject alone, and was adjusted for what lies around "
                f"it: {1 - kinds.weights(sample).mean():.0%} of the average picture."
            )
        return self.held_out_loss()

    def _prior(self, amounts: Tensor, kinds: Kinds) -> Tensor:
        """Log P(y | the amounts of the outer kinds), as a mean over the clusterings."""
        train, priors = self.context.dataset.train, []
        for outer in (amounts * (1 - kinds.is_inner)).split(KINDS, dim=1):
            (head,) = solve_heads(outer, train.labels, self.classes, [Objective(_PRIOR_L2)])
            priors.append(head(outer).log_softmax(1))
        return class_prior(train, self.classes).lerp(torch.stack(priors).mean(0), _STRENGTH)
