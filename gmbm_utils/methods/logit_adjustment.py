"""Group logit adjustment: the prior explains the shortcuts, so the network need not."""

from torch import Tensor, nn

from gmbm_utils.framework.base import Context, Method
from gmbm_utils.framework.priors import log_prior
from gmbm_utils.framework.registry import register_method
from gmbm_utils.losses import adjusted_cross_entropy
from gmbm_utils.models.feed import Batch


@register_method("logit-adjustment", "Logit adjustment")
class LogitAdjustment(Method):
    version = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        prior = log_prior(context.dataset.train, self.classes, context.spec.recipe.sampler)
        self.prior = nn.Buffer(prior, persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.classifier(batch.inputs)
        return {"loss": adjusted_cross_entropy(logits, self.prior[batch.index], batch.labels)}
