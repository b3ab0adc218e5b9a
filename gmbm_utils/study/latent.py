"""What a backbone's features still say about the biases."""

from typing import Any

import numpy as np
import torch

from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets.digits import BENCHMARKS, source_digits
from gmbm_utils.engine.networks.classifier import normalise
from gmbm_utils.engine.networks.devices import pick_device
from gmbm_utils.engine.training.runs import Run
from gmbm_utils.metrics import group_ids

_FLIP_IMAGES = 2000


def inter_group_cosine(features: np.ndarray, groups: np.ndarray) -> float:
    """The mean cosine over all pairs of features from different groups (Table S6)."""
    unit = features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12)
    sums = np.stack([unit[groups == group].sum(0) for group in np.unique(groups)])
    pairs = len(groups) ** 2 - (np.bincount(groups) ** 2).sum()
    return float(((sums.sum(0) ** 2).sum() - (sums**2).sum()) / pairs)


def _probe(features: np.ndarray, targets: np.ndarray) -> Any:
    """A linear classifier fitted on the even rows."""
    from sklearn.linear_model import RidgeClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), RidgeClassifier()).fit(features[::2], targets[::2])


def probe_accuracy(features: np.ndarray, targets: np.ndarray) -> float:
    """Fit a linear classifier on the even rows, and score it on the odd ones, in percent."""
    return 100 * float(_probe(features, targets).score(features[1::2], targets[1::2]))


@torch.no_grad()
def flip_rates(run: Run, workspace: Workspace) -> list[float]:
    """Per attribute: how often a test digit's prediction changes when only that attribute does."""
    device = pick_device()
    model, (paint, _) = run.classifier().to(device), BENCHMARKS[run.spec.data.name]
    biases = run["biases"][:_FLIP_IMAGES]
    digits = source_digits(run.spec.data, workspace).test_images[: len(biases)]

    def predict(values: np.ndarray) -> torch.Tensor:
        chunks = torch.from_numpy(paint(digits, values)).to(device).split(250)
        return torch.cat([model(normalise(chunk, run.spec.network)).argmax(1) for chunk in chunks])

    before, rates = predict(biases), []
    for j in range(biases.shape[1]):
        changed = biases.copy()
        changed[:, j] = (biases[:, j] + np.random.default_rng(j).integers(1, 10, len(biases))) % 10
        rates.append(100 * float((predict(changed) != before).float().mean()))
    return rates


def label_in_encoders(run: Run) -> dict[str, float]:
    """Whether ABIL's encoders tell two classes apart among images with the same attributes.

    Both values are an AUROC, whose chance is 50: of a linear probe on the bias features, and of
    what the run's own head reads from them.
    """
    from sklearn.metrics import roc_auc_score

    labels, features = run["labels"], run["bias_features"].astype(np.float32)
    if len(run.schema.classes) != 2 or len(np.unique(labels[::2])) != 2:
        return {}
    values = group_ids(run["biases"])[1::2]
    flat = features.reshape(len(labels), -1)
    head = run.weights()["classifier.head.weight"].numpy()
    scores = {
        "probe": _probe(flat, labels).decision_function(flat[1::2]),
        "head": features[1::2].mean(1) @ (head[1] - head[0]),
    }
    truth = labels[1::2]
    mixed = [values == v for v in np.unique(values) if len(np.unique(truth[values == v])) == 2]
    return {
        f"label_in_encoders:{name}": 100
        * float(np.mean([roc_auc_score(truth[m], x[m]) for m in mixed]))
        for name, x in scores.items()
        if mixed
    }


def measure(run: Run, workspace: Workspace) -> dict[str, float]:
    features, biases = run["features"].astype(np.float64), run["biases"]
    values = {"probe:label": probe_accuracy(features, run["labels"])}
    flips = flip_rates(run, workspace)
    for j, attribute in enumerate(run.schema.attributes):
        values[f"probe:{attribute}"] = probe_accuracy(features, biases[:, j])
        values[f"inter_group_cosine:{attribute}"] = inter_group_cosine(features, biases[:, j])
        values[f"flips:{attribute}"] = flips[j]
    return values
