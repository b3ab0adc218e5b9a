"""From a model's logits to honest probabilities and, apart from those, to its answers."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from scipy.special import expit
from torch import Tensor

_NEVER = -1e30  # a logit that no class has


@dataclass(frozen=True)
class Calibration:
    """Probabilities are softmax(scale × logits + offsets), for classes with these `shares`."""

    scale: float
    offsets: list[float]
    shares: list[float]
    rows: int  # that it was fitted on


@dataclass(frozen=True)
class Threshold:
    """The `positive` class is the answer from these calibrated `log_odds` on."""

    positive: int
    log_odds: float
    rate: str
    share: float

    @property
    def probability(self) -> float:
        return float(expit(self.log_odds))


@dataclass(frozen=True)
class Decision:
    """How a model's logits become probabilities and an answer.

    With no threshold, the answer is the class with the largest logit, as the method meant.
    """

    calibration: Calibration | None = None
    threshold: Threshold | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Decision":
        """Read it from a model's config.json.

        Before version 3, a model has neither part.
        """
        calibration, threshold = config.get("calibration"), config.get("threshold")
        return cls(
            Calibration(**calibration) if calibration else None,
            Threshold(**threshold) if threshold else None,
        )

    def to_config(self) -> dict[str, Any]:
        return asdict(self)

    def classes(self, calibrated: Tensor) -> Tensor:
        """The one rule from calibrated logits to an answer, which need not be the likeliest."""
        own = calibrated
        if self.calibration:
            own = calibrated - calibrated.new_tensor(self.calibration.offsets)
        if self.threshold is None:
            return own.argmax(1)
        positive = self.threshold.positive
        others = own.masked_fill(_is_class(own, positive), _NEVER).argmax(1)
        return others.masked_fill(
            log_odds(calibrated, positive) >= self.threshold.log_odds, positive
        )


def log_odds(logits: Tensor, positive: int) -> Tensor:
    others = logits.masked_fill(_is_class(logits, positive), _NEVER)
    return logits[:, positive] - others.logsumexp(1)


def _is_class(logits: Tensor, number: int) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == number
