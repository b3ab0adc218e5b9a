"""A model's probabilities and threshold, fitted on rows that it was not trained on."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from gmbm_utils.tools.audit.scores import Target
from gmbm_utils.tools.model.decision import Calibration, Decision, Threshold, log_odds

_LOG_SCALES = (-7.0, 3.0)
_OFFSET_PRIOR = 0.01  # only to keep an offset finite where a class has no held-out row


@dataclass(frozen=True)
class Goal:
    """What the user asked of the probabilities and the answers."""

    positive: int | None = None
    prevalence: float | None = None
    target: Target | None = None

    def decision(self, logits: np.ndarray, labels: np.ndarray, shares: np.ndarray) -> Decision:
        """Fit the calibration, and any threshold.

        From held-out rows. `shares` are the classes' among the training rows.
        """
        calibration = calibrated(logits, labels, shares)
        if self.positive is None:
            return Decision(calibration)
        if self.prevalence is not None:
            wanted = shares * (1 - self.prevalence) / (1 - shares[self.positive])
            wanted[self.positive] = self.prevalence
            offsets = calibration.offsets + np.log(wanted / shares)  # Bayes' rule
            calibration = replace(calibration, offsets=offsets.tolist(), shares=wanted.tolist())
        if self.target is None:
            return Decision(calibration)
        self.target.check(labels == self.positive)
        adjusted = calibration.scale * logits.astype(float) + calibration.offsets
        odds = log_odds(torch.from_numpy(adjusted), self.positive).numpy()
        cut = self.target.threshold(labels == self.positive, odds)
        # Halfway to the next row, so that rounding on another machine cannot move a row across.
        cut = (cut + odds[odds < cut].max(initial=cut - 1)) / 2
        return Decision(
            calibration, Threshold(self.positive, float(cut), self.target.rate, self.target.share)
        )


def calibrated(logits: np.ndarray, labels: np.ndarray, shares: np.ndarray) -> Calibration:
    """One temperature, and an offset for each class, that make the rows most likely."""
    centred = logits.astype(float) - logits.mean(1, keepdims=True)
    weights = (
        len(labels) * (shares / np.bincount(labels, minlength=len(shares)).clip(min=1))[labels]
    )
    truth = labels[:, None] == np.arange(len(shares))

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        log_scale, offsets = values[0], values[1:]
        scaled = np.exp(log_scale) * centred
        log_chances = log_softmax(scaled + offsets, axis=1)
        errors = weights[:, None] * (np.exp(log_chances) - truth)
        # The prior on the scale keeps a few rows that are all right from giving certainty.
        prior = (log_scale**2 + _OFFSET_PRIOR * offsets @ offsets) / 2
        slopes = np.r_[(errors * scaled).sum() + log_scale, errors.sum(0) + _OFFSET_PRIOR * offsets]
        return prior - weights @ log_chances[truth], slopes

    limits = [_LOG_SCALES, *[(None, None)] * len(shares)]
    best = minimize(loss, np.zeros(1 + len(shares)), jac=True, method="L-BFGS-B", bounds=limits).x
    return Calibration(float(np.exp(best[0])), best[1:].tolist(), shares.tolist(), len(labels))
