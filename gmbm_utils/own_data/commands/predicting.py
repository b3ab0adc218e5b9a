"""`gmbm predict`."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from types import GeneratorType
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from gmbm_utils.core.console import Progress, show_progress
from gmbm_utils.core.dataset import Files
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import refuse_existing, write_text
from gmbm_utils.core.images import attempt_in_chunks
from gmbm_utils.core.table import to_csv
from gmbm_utils.core.words import option
from gmbm_utils.core.workspace import Workspace
from gmbm_utils.models import devices
from gmbm_utils.models import precision as precisions
from gmbm_utils.models.embeddings import Frozen
from gmbm_utils.own_data.discovery.attributes import ATTRIBUTES
from gmbm_utils.own_data.discovery.views import RULES, Rules, View, side_names
from gmbm_utils.own_data.export.model_folder import CONFIG, WEIGHTS, Model, load_model
from gmbm_utils.own_data.export.output_folder import refuse_input
from gmbm_utils.own_data.inputs import said
from gmbm_utils.own_data.inputs.features import given_embeddings, named_network
from gmbm_utils.own_data.inputs.held_data import image_files
from gmbm_utils.own_data.inputs.options import check_types
from gmbm_utils.own_data.inputs.survey import partly_read, skipped, survey

_log = logging.getLogger(__name__)


@precisions.as_option
def predict(
    model: str | Path,
    images: Any,
    out: str | Path | None = None,
    *,
    overwrite: bool = False,
    skip_unreadable: bool = False,
    backbone: nn.Module | None = None,
    precision: str | None = None,
) -> pd.DataFrame:
    """Classify image files, folders, datasets or images. No bias label is needed.

    A model that was fitted on embeddings takes an array or a .npy file of them. A folder that
    `discover` wrote gives each image's side of its shortcuts.
    """
    check_types(locals() | {"images": ()})
    show_progress()
    folder = Path(model).expanduser()
    given = [images] if isinstance(images, str | Path) else images
    given = list(given) if isinstance(given, GeneratorType) else given
    if out is not None:
        refuse_existing(Path(out), overwrite)
        inputs = [folder / name for name in (WEIGHTS, CONFIG, RULES, ATTRIBUTES)]
        refuse_input(Path(out), [*(given if isinstance(given, list | tuple) else ()), *inputs])
    if Rules.are_in(folder) and not (folder / CONFIG).exists():
        table = _sides(Rules.load(folder), given, skip_unreadable, backbone)
    elif (folder / ATTRIBUTES).exists() and not (folder / CONFIG).exists():
        raise InputError(
            f"{folder} has no {RULES}, which releases before 0.3 did not write. Run `discover` "
            f"again with {option('overwrite', True)}."
        )
    else:
        table = _classes(load_model(folder, backbone), given, skip_unreadable)
    if out is not None:
        write_text(Path(out), to_csv(table))
    return table


def _classes(network: Model, given: Any, skip_unreadable: bool) -> pd.DataFrame:
    if network.reads_images:
        paths, names, notes = image_files(given)
        frozen = None if network.is_before_version_3 else network.frozen()
        found = _logits(network, frozen, paths)
        notes += skipped([x for x in found if isinstance(x, str)], len(found), skip_unreadable)
        kept = [i for i, x in enumerate(found) if not isinstance(x, str)]
        names, logits = [names[i] for i in kept], np.stack([found[i] for i in kept])
        cache = Workspace.locate().cache
        if frozen and frozen.described(cache, devices.pick_device())[1] != precisions.FLOAT32:
            # So that every machine gives the same class.
            if len(close := network.decision.close_calls(logits)):
                with precisions.using(precisions.FLOAT32):
                    logits[close] = _logits(network, frozen, [paths[kept[i]] for i in close])
        for note in notes + partly_read(paths):
            _log.warning("%s", note)
    else:
        names, logits = _from_embeddings(network, given)
    labels = network.config["labels"]
    probabilities = network.decision.probabilities(logits).astype(np.float32)
    table = pd.DataFrame(probabilities, columns=[f"probability_{label}" for label in labels])
    table.insert(0, "prediction", [labels[code] for code in network.decision.classes(logits)])
    table.insert(0, "image", pd.Series(names, dtype=object))
    return table


def _logits(network: Model, frozen: Frozen | None, paths: list[Path]) -> list[np.ndarray | str]:
    """Each file's logits, or its fault. A frozen backbone's vectors come from the cache."""
    config, found = network.config, list[np.ndarray | str]()
    progress = Progress("Predicting", 0 if frozen else len(paths))
    chunks: Iterable[list[np.ndarray | str]]
    if frozen:
        files = Files(paths, config["size"], config["window"] and tuple(config["window"]))
        chunks = frozen.vectors(files, Workspace.locate().cache, devices.pick_device())
    else:
        chunks = attempt_in_chunks(network.read, paths)
    for chunk in chunks:
        logits: Iterator[np.ndarray] = iter(())
        if whole := [item for item in chunk if not isinstance(item, str)]:
            batches = (
                [network.from_vectors(np.stack(whole))]
                if frozen
                else network.logits([np.stack(whole)])
            )
            logits = itertools.chain.from_iterable(batches)
        found += [item if isinstance(item, str) else next(logits) for item in chunk]
        progress.advance(len(chunk))
    return found


def _sides(
    rules: Rules, given: Any, skip_unreadable: bool, backbone: nn.Module | None
) -> pd.DataFrame:
    if not rules.shortcuts:
        raise InputError("`discover` found no shortcut there, so there is nothing to apply.")
    viewer, shortcuts = rules.viewer, rules.shortcuts
    if (source := _embeddings_among(given)) is not None:
        views = {View.GIVEN: given_embeddings(source)}
        names, notes = [str(row) for row in range(1, len(views[View.GIVEN]) + 1)], list[str]()
    else:
        if backbone is not None:
            viewer = replace(viewer, network=named_network(backbone))
        paths, names, notes = image_files(given)
        seen = survey(paths, Workspace.locate().cache)
        notes += skipped(seen.faults, len(paths), skip_unreadable)
        kept = np.flatnonzero(seen.readable)
        paths, names = [paths[i] for i in kept], [names[i] for i in kept]
        if others := [name for name, rule in shortcuts.items() if rule.stand_in]:
            notes.append(said.stood_in(others, viewer.network.name))
        shortcuts = {name: rule.stand_in or rule for name, rule in shortcuts.items()}
        needed = {rule.view for rule in shortcuts.values()} - {View.GIVEN}
        views = {view: viewer.vectors(view, paths) for view in needed}
    if lacking := [name for name, rule in shortcuts.items() if rule.view not in views]:
        needs = "the images" if View.GIVEN in views else "your own embeddings, as a .npy file"
        if len(lacking) == len(rules.shortcuts):
            raise InputError(f"These shortcuts can be told only from {needs}. Give those.")
        notes.append(said.not_applied(lacking, needs))
    for note in notes:
        _log.warning("%s", note)
    sides = {
        name: side_names(rule.positions(views))
        for name, rule in shortcuts.items()
        if name not in lacking
    }
    return pd.DataFrame({"image": pd.Series(names, dtype=object), **sides})


def _embeddings_among(given: Any) -> Any:
    """The array or the one .npy file that was given, or else None."""
    if isinstance(given, list) and len(given) == 1 and str(given[0]).endswith(".npy"):
        return given[0]
    return given if getattr(given, "ndim", 0) == 2 else None


def _from_embeddings(network: Model, given: Any) -> tuple[list[str], np.ndarray]:
    width = network.config["width"]
    if (source := _embeddings_among(given)) is None:
        raise InputError(f"This model reads embeddings of {width} values. Give it one .npy file.")
    vectors = given_embeddings(source)
    if vectors.shape[1] != width:
        raise InputError(
            f"These embeddings have {vectors.shape[1]} values, but the model was fitted on "
            f"{width}. Make them with the same backbone."
        )
    rows = [str(number) for number in range(1, len(vectors) + 1)]
    return rows, np.concatenate(list(network.logits([vectors])))
