"""What the image-text model scores from the classes' phrases alone, to stand beside `words`."""

from gmbm_utils.core.workspace import Workspace
from gmbm_utils.datasets import load_dataset
from gmbm_utils.methods.words import phrases_of, zero_shot_head
from gmbm_utils.metrics import Outcomes
from gmbm_utils.models import devices
from gmbm_utils.models.feed import Feed
from gmbm_utils.models.image_text import ImageText
from gmbm_utils.training.runs import Run


def measure(run: Run, workspace: Workspace) -> dict[str, float]:
    dataset, network = load_dataset(run.spec.data, workspace), run.spec.network
    test, classes = dataset.test, dataset.schema.classes
    model = ImageText(workspace.cache, network.weights or network.name)
    vectors = Feed(dataset, network, workspace.cache, devices.pick_device()).vectors(test)
    answers = zero_shot_head(model, phrases_of(run.spec, classes))(vectors).argmax(1).numpy()
    scores = Outcomes(test.labels, answers, test.biases, len(classes)).summary()
    return {f"zero_shot:{x}": scores[x] for x in ("accuracy", "group_mean", "worst_group")}
