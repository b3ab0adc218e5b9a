"""A finished run's saved predictions, ready to score."""

import numpy as np

from gmbm_utils.metrics import Outcomes
from gmbm_utils.training.runs import Run


def outcomes(run: Run, rows: np.ndarray | None = None, max_order: int | None = None) -> Outcomes:
    """The run's saved test predictions, or some rows of them, ready to score."""
    labels, predictions, biases = (
        run[name] if rows is None else run[name][rows]
        for name in ("labels", "predictions", "biases")
    )
    training = run["train_labels"], run["train_biases"]
    return Outcomes(labels, predictions, biases, len(run.schema.classes), *training, max_order)
