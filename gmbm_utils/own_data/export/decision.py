"""From a model's logits to honest probabilities and, apart from those, to its answers."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logsumexp, softmax

_ROUNDING = 0.4  # the most by which a faster precision moves a logit, but for rare images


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
    """With no threshold, the answer is the class with the largest logit, as the method meant."""

    calibration: Calibration | None = None
    threshold: Threshold | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Decision":
        """Before version 3, a model has neither part."""
        calibration, threshold = config.get("calibration"), config.get("threshold")
        return cls(
            Calibration(**calibration) if calibration else None,
            Threshold(**threshold) if threshold else None,
        )

    def to_config(self) -> dict[str, Any]:
        return asdict(self)

    def _calibrated(self, logits: np.ndarray) -> np.ndarray:
        if self.calibration is None:
            return logits
        return self.calibration.scale * logits.astype(float) + self.calibration.offsets

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(self._calibrated(logits), axis=1)

    def log_odds(self, logits: np.ndarray, positive: int) -> np.ndarray:
        calibrated = self._calibrated(logits)
        return calibrated[:, positive] - logsumexp(np.delete(calibrated, positive, 1), axis=1)

    def classes(self, logits: np.ndarray) -> np.ndarray:
        if self.threshold is None:
            return logits.argmax(1)
        positive = self.threshold.positive
        others = np.where(np.arange(logits.shape[1]) == positive, -np.inf, logits).argmax(1)
        return np.where(
            self.log_odds(logits, positive) >= self.threshold.log_odds, positive, others
        )

    def close_calls(self, logits: np.ndarray) -> np.ndarray:
        """The rows whose class could be another in another precision."""
        classes = self.classes(logits)
        lowered = logits - _ROUNDING * (np.arange(logits.shape[1]) == classes[:, None])
        return np.flatnonzero(self.classes(lowered) != classes)
