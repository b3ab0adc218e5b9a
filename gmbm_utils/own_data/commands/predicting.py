"""`gmbm predict`."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn

from gmbm_utils.core.console import Progress, show_progress
from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import refuse_existing, write_text
from gmbm_utils.core.images import attempt_in_chunks, unreadable
from gmbm_utils.core.table import to_csv
from gmbm_utils.core.words import option
from gmbm_utils.own_data.export.model_folder import CONFIG, WEIGHTS, Model, load_model
from gmbm_utils.own_data.export.output_folder import refuse_input
from gmbm_utils.own_data.inputs import said
from gmbm_utils.own_data.inputs.features import given_embeddings
from gmbm_utils.own_data.inputs.image_paths import images_among
from gmbm_utils.own_data.inputs.options import check_types
from gmbm_utils.own_data.inputs.survey import partly_read

_log = logging.getLogger(__name__)


def predict(
    model: str | Path,
    images: str | Path | Iterable[str | Path] | np.ndarray,
    out: str | Path | None = None,
    *,
    overwrite: bool = False,
    skip_unreadable: bool = False,
    backbone: nn.Module | None = None,
) -> pd.DataFrame:
    """Classify image files, or every image under a folder. No bias label is needed.

    A model that was fitted on embeddings takes an array or a .npy file of them.
    """
    check_types(locals())
    show_progress()
    given = [images] if isinstance(images, str | Path) else images
    if not (isinstance(given, np.ndarray) and given.ndim == 2):
        given = list(given)
    if out is not None:
        refuse_existing(Path(out), overwrite)
        refuse_input(Path(out), [*given, Path(model, WEIGHTS), Path(model, CONFIG)])
    network = load_model(model, backbone)
    if network.reads_images:
        names, logits = _from_images(network, given, skip_unreadable)
    else:
        names, logits = _from_embeddings(network, given)
    labels = network.config["labels"]
    probabilities = network.decision.probabilities(logits).astype(np.float32)
    table = pd.DataFrame(probabilities, columns=[f"probability_{label}" for label in labels])
    table.insert(0, "prediction", [labels[code] for code in network.decision.classes(logits)])
    table.insert(0, "image", pd.Series(names, dtype=object))
    if out is not None:
        write_text(Path(out), to_csv(table))
    return table


def _from_images(
    network: Model, given: Iterable[str | Path], skip_unreadable: bool
) -> tuple[list[str], np.ndarray]:
    paths, notes = images_among(given)
    names: list[str] = []
    faults: list[str] = []
    progress = Progress("Predicting", len(paths))

    def chunks() -> Iterator[np.ndarray]:
        remaining = iter(paths)
        for decoded in attempt_in_chunks(network.read, paths):
            whole = []
            for item, path in zip(decoded, remaining, strict=False):
                if isinstance(item, str):
                    faults.append(item)
                else:
                    whole.append(item)
                    names.append(str(path).encode(errors="backslashreplace").decode())
            if whole and (skip_unreadable or not faults):
                yield np.stack(whole)
            progress.advance(len(decoded))

    logits = list(network.logits(chunks()))
    if faults and not (skip_unreadable and names):
        raise unreadable(
            faults, len(paths), f"Replace them, or pass {option('skip_unreadable', True)}"
        )
    if faults:
        notes.append(said.unreadable_skipped(faults))
    for note in notes + partly_read(paths):
        _log.warning("%s", note)
    return names, np.concatenate(logits)


def _from_embeddings(
    network: Model, given: list[str | Path] | np.ndarray
) -> tuple[list[str], np.ndarray]:
    width = network.config["width"]
    if isinstance(given, list) and [Path(str(item)).suffix for item in given] != [".npy"]:
        raise InputError(f"This model reads embeddings of {width} values. Give it one .npy file.")
    vectors = given_embeddings(given[0] if isinstance(given, list) else given)
    if vectors.shape[1] != width:
        raise InputError(
            f"These embeddings have {vectors.shape[1]} values, but the model was fitted on "
            f"{width}. Make them with the same backbone."
        )
    rows = [str(number) for number in range(1, len(vectors) + 1)]
    return rows, np.concatenate(list(network.logits([vectors])))
