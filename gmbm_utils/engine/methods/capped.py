"""A cap on what debiasing may cost, where no label says which features are shortcuts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gmbm_utils.engine.framework.base import Method, Solved
from gmbm_utils.engine.framework.heads import class_mean

PRICE = 2.0  # points of the mean over classes
_SHARES = np.linspace(0, 1, 21)


class Capped(Solved):
    """ERM's model, blended with an adjusted one as far as the price allows.

    The training rows cannot tell a shortcut from fair evidence. They can tell what it costs to
    do without it.
    """

    @dataclass(frozen=True)
    class Options(Method.Options):
        price: float = PRICE

    options: Options
    reads_biases = False
    holds_out = True

    def affordable_share(self, logits_at: Callable[[float], Tensor], labels: np.ndarray) -> float:
        """The adjusted model's share, from the blends' logits on held-out training rows."""
        blends = [logits_at(share) for share in _SHARES.tolist()]
        scores = 100 * np.array([class_mean(logits, labels) for logits in blends])
        prices = scores[0] - scores
        cap = self.options.price
        chosen = 0
        if cap and not torch.equal(blends[0], blends[-1]):
            chosen = int(np.cumprod(prices <= cap).sum()) - 1
        self.held_out = blends[chosen].numpy(), labels
        self.findings |= {
            "adjusted": chosen > 0,
            "price": {
                "cap": cap,
                "share": float(_SHARES[chosen]),
                "paid": float(prices[chosen]),
                "whole": float(prices.max()),
            },
        }
        return float(_SHARES[chosen])

    def held_out_loss(self) -> float:
        assert self.held_out
        logits, labels = map(torch.from_numpy, self.held_out)
        return float(F.cross_entropy(logits, labels))
