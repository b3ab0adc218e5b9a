"""What the image-text model scores from the classes' phrases alone, to stand beside `words`."""

import json

from gmbm_utils.core.workspace import Workspace
from gmbm_utils.datasets import load_dataset
from gmbm_utils.framework import tagging
from gmbm_utils.metrics import Outcomes
from gmbm_utils.models.image_text import ImageText
from gmbm_utils.training.runs import Run

IMAGES = 400  # of the test set, since that model is slow


def measure(run: Run, workspace: Workspace) -> dict[str, float]:
    dataset, options = load_dataset(run.spec.data, workspace), run.spec.options
    assert dataset.images.files
    rows = dataset.test.take(tagging.sample_of(dataset.images.files, dataset.test.rows, IMAGES))
    model = ImageText(
        workspace.cache, options["text_model"], run.spec.network.is_exact(is_scored=True)
    )
    vectors = tagging.seen_by(model, dataset.images.files, rows.rows)
    answers = tagging.scores(model, vectors, json.loads(options["classes"])).argmax(1)
    scores = Outcomes(rows.labels, answers, rows.biases, len(dataset.schema.classes)).summary()
    names = ("accuracy", "group_mean", "worst_group")
    return {f"zero_shot:{name}": scores[name] for name in names} | {"zero_shot:n": len(rows)}
