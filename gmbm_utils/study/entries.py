"""From a finished run to its entry in `results.csv`. Changing one retrains nothing."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets import BENCHMARKS, coco, load_dataset, many_shortcuts
from gmbm_utils.engine.framework.base import Solved
from gmbm_utils.engine.framework.registry import is_built_in
from gmbm_utils.engine.methods import METHODS
from gmbm_utils.engine.methods.words import phrases_of, zero_shot_head
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.engine.networks.image_text import ImageText
from gmbm_utils.engine.training.runs import Run, outcomes
from gmbm_utils.metrics import Outcomes, conditional_entropy
from gmbm_utils.study import answers, latent, plan, shift, variants
from gmbm_utils.study.plan import Experiment
from gmbm_utils.study.results import FAILED, Entry

_GEOMETRY = ("norm", "cosine", "attention")
_MOST_GROUPS_LISTED = 200
_KEPT_FROM_RECORD = (
    "n_train", "n_test", "note", "spec", "data_fingerprint",
    "code", "commit", "torch", "device", "device_name", "processes", "precision", "findings",
)  # fmt: skip
# Shares of chance's loss. A run has failed above the first, or if it is stuck above the second.
_NEAR_CHANCE, _POOR = 0.9, 2 / 3
# A loss is stuck if it ends above these shares of the first epoch's, and of the epoch before.
_OF_FIRST, _OF_PREVIOUS = 0.8, 0.95
_FEWEST_STEPS = 50  # a shorter run is only a smoke test, and is not judged


def entry(experiment: Experiment, run: Run, workspace: Workspace, with_latent: bool) -> Entry:
    key = experiment.key
    history = run.history.drop(columns="seed").round(4).reset_index().to_dict("list")
    record = {"run": run.folder.name[-16:]} | {name: run.record[name] for name in _KEPT_FROM_RECORD}
    record |= {"title": experiment.title, "history": history}
    if run.spec.recipe.keep == "best":
        record["kept_epoch"] = run.record["kept_epoch"]
    if experiment.search:
        record["search"] = experiment.search
    if METHODS[run.spec.method].reads_validation:
        record["n_validation"] = len(load_dataset(run.spec.data, workspace).validation or ())
    if earlier := {stage.spec.method: stage.record["code"] for stage in run.stages()[:-1]}:
        record["earlier_code"] = earlier
    if cause := failure(run):
        return Entry(key, {FAILED: 1}, record | {FAILED: cause})
    values = measure(run, brief=key.method in variants.SWEEPS)
    if run.spec.method in ("abil", "abil-per-value") and run.spec.network.reads_vectors:
        values |= latent.label_in_encoders(run)
    if run.spec.method == "words":
        values |= zero_shot_scores(run, workspace)
    if with_latent:
        values |= latent.measure(run, workspace)
    if key.dataset in many_shortcuts.DATASETS:
        values |= shortcut_pulls(run, workspace)
    if key.dataset == "coco":
        values |= coco_controls(run, workspace)
    elif key.dataset in plan.PHOTOS and key.method == "erm":
        values |= shift.measure(run)
    is_main = key.dataset == "fb-cmnist" and key.method in plan.MAIN_ON_DIGITS
    if is_main or key.dataset in plan.PHOTOS:
        # The digits stay the same from seed to seed, but their colours do not.
        biases = run["biases"] if key.q is None else run["biases"][:, :0]
        record["correct"] = answers.packed(run["labels"], biases, run["predictions"])
    return Entry(key, values, record)


def failure(run: Run) -> str | None:
    """Why a run did not train, if it did not. No test label is read."""
    rows = run.record["n_train"]
    steps = sum(x.recipe.epochs * max(1, rows // x.recipe.batch_size) for x in run.spec.stages())
    if steps < _FEWEST_STEPS or issubclass(METHODS[run.spec.method], Solved):
        return None
    labels = run["train_labels"]
    chance = math.log(2) * conditional_entropy(labels, np.zeros_like(labels))
    *earlier, last = run.history.get("main_loss", run.history["loss"])
    # A short run on a hard task ends high, but is still falling. One epoch shows no trend.
    is_stuck = bool(earlier) and last > max(_OF_FIRST * earlier[0], _OF_PREVIOUS * earlier[-1])
    # A user's loss may hold a penalty of any size, so its trend decides, where it has one.
    is_plain = "main_loss" in run.history or is_built_in(METHODS[run.spec.method])
    is_guessing = (is_plain or not earlier) and last > _NEAR_CHANCE * chance
    if is_guessing or (is_stuck and last > _POOR * chance):
        return f"its training loss ended at {last:.2f}, where guessing has {chance:.2f}."
    # A prior inside the loss can keep it low though the network has learnt nothing.
    return None if np.ptp(run["predictions"]) else "it gives every image the same class."


def time_used(run: Run) -> dict[str, float]:
    """`core_seconds` for the stages that a CPU trained, and `gpu_seconds` for a GPU's."""
    used: dict[str, float] = {}
    for stage in run.stages():
        on_gpu = stage.record["device"] == "cuda"
        name, clock = ("gpu_seconds", "seconds") if on_gpu else ("core_seconds", "core_seconds")
        used[name] = used.get(name, 0) + stage.history[clock].sum() * stage.record["processes"]
    return used


def own_scores(run: Run) -> Mapping[str, float]:
    """Compute the scores that the run's benchmark defines for itself."""
    source = BENCHMARKS.get(run.spec.data.name)
    if source is None or source.scores is None:
        return {}
    labels = run["train_labels"]
    train = Split(np.arange(len(labels)), labels, run["train_biases"])
    test = Split(run["rows"], run["labels"], run["biases"])
    return source.scores(train, test, run["predictions"] == test.labels)


def measure(run: Run, brief: bool = False) -> dict[str, float]:
    """Every metric of a run. A name such as `unbiased:sports` belongs to one attribute."""
    scored = outcomes(run)
    values = scored.summary()
    values |= own_scores(run)
    if run.spec.recipe.keep == "best":
        last = Outcomes(
            run["labels"], run["last_epoch_predictions"], run["biases"], len(run.schema.classes)
        )
        values["last_epoch:unbiased"] = last.summary()["unbiased"]
    if len(run.schema.classes) == 2 and np.ptp(run["labels"]):
        from sklearn.metrics import roc_auc_score  # a second to import, and few runs need it

        values["auroc"] = 100 * roc_auc_score(run["labels"], np.diff(run["logits"]).ravel())
    if not brief:
        for j, attribute in enumerate(run.schema.attributes):
            values |= {f"{name}:{attribute}": x for name, x in scored.attribute(j).items()}
        for convention in ("paper", "release") if run.schema.attributes else ():
            values |= {
                f"maba_{convention}_{name}": x for name, x in scored.maba(convention).items()
            }
        values |= time_used(run)
    if run.spec.method == "abil":
        # Table S5: the mean and variance, over epochs, of each epoch's training mean.
        for name, series in run.history.items():
            if name.startswith(_GEOMETRY):
                values |= {name: series.mean(), f"{name}_variance": series.var(ddof=0)}
                values[f"{name}_last"] = series.iloc[-1]
    groups = scored.cells(range(scored.biases.shape[1]))
    if not brief and run.spec.data.q is None and len(groups) <= _MOST_GROUPS_LISTED:
        for cell in groups.to_dict("records"):
            codes = [cell[name] for name in cell if name.startswith(("label", "value"))]
            values[f"group_size:{'-'.join(map(str, codes))}"] = cell["n"]
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}


def shortcut_pulls(run: Run, workspace: Workspace) -> dict[str, float]:
    """Measure each wedge's pull on the answers, whether or not the method had its labels."""
    whole = load_dataset(replace(run.spec.data, attributes=()), workspace)
    found = many_shortcuts.pulls(whole.test, run["predictions"])
    return {f"pull:{name}": x for name, x in zip(whole.schema.attributes, found, strict=True)}


def coco_controls(run: Run, workspace: Workspace) -> dict[str, float]:
    """Score the same model on the release's test images, and with a class-balanced threshold."""
    is_strict = coco.by_strict_captions(load_dataset(run.spec.data, workspace), workspace)
    log_counts = np.log(np.bincount(run["train_labels"], minlength=2).clip(min=1))
    rules = {"": run["predictions"], "moved_threshold:": (run["logits"] - log_counts).argmax(1)}
    values = {"strict:images": float(is_strict.sum())}
    for rule, predictions in rules.items():
        for subset, rows in (("", np.ones_like(is_strict)), ("strict:", is_strict)):
            if rows.any():
                scored = Outcomes(run["labels"][rows], predictions[rows], run["biases"][rows], 2)
                scores = scored.summary()
                values |= {rule + subset + x: scores[x] for x in ("accuracy", "unbiased")}
    return values


def zero_shot_scores(run: Run, workspace: Workspace) -> dict[str, float]:
    dataset, network = load_dataset(run.spec.data, workspace), run.spec.network
    test, classes = dataset.test, dataset.schema.classes
    model = ImageText(workspace.cache, network.weights or network.name)
    vectors = Feed(dataset, network, workspace.cache, devices.pick_device()).vectors(test)
    answers = zero_shot_head(model, phrases_of(run.spec, classes))(vectors).argmax(1).numpy()
    scores = Outcomes(test.labels, answers, test.biases, len(classes)).summary()
    return {f"zero_shot:{x}": scores[x] for x in ("accuracy", "group_mean", "worst_group")}
