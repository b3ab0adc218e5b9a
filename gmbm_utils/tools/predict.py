"""`gmbm predict`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from gmbm_utils.engine.core.files import output_file, refuse_input, write_text
from gmbm_utils.engine.core.notes import note, some, warning
from gmbm_utils.engine.core.settings import Precision, chosen_precision
from gmbm_utils.engine.core.table import to_csv
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.arguments import command
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.read import read_images
from gmbm_utils.tools.data.request import Reading, as_list
from gmbm_utils.tools.data.survey import note_skipped
from gmbm_utils.tools.data.vectors import given_embeddings
from gmbm_utils.tools.discover.attributes import ATTRIBUTES
from gmbm_utils.tools.discover.views import RULES, Rules, View, side_names
from gmbm_utils.tools.model.folder import CONFIG, WEIGHTS, load_model, model_folder
from gmbm_utils.tools.model.model import Model
from gmbm_utils.tools.networks import named_network
from gmbm_utils.tools.output.ownership import current, is_our_table, record_written

_log = logging.getLogger(__name__)


@command
def predict(
    model: str | Path,
    images: Any,
    out: str | Path | None = None,
    *,
    image: str = "image",
    overwrite: bool = False,
    backbone: nn.Module | None = None,
    precision: Precision | None = None,
    encoding: str | None = None,
    skip_unreadable: bool = False,
    normalised: Sequence[Any] | None = None,
) -> pd.DataFrame:
    """Classify images with a model that `fit` wrote.

    Parameters
    ----------
    model : path
        Its folder, or a shipped model's name. A folder that `discover` wrote gives each image's
        side of its shortcuts.
    images : paths, table, dataset or images
        Files, folders, or anything that `fit` reads. A model that was fitted on embeddings
        takes an array or a .npy file of them.
    out : path, optional
        A .csv file for the result.
    image : str
        The column of the images.
    overwrite : bool
        Replace our earlier output. A file that we did not write, or that you edited, is never
        replaced.
    backbone : torch.nn.Module, optional
        For a model that was fitted on your own module, that module again.
    precision : {"auto", "float32", "fast"}, optional
        The default is float32. "fast" allows bfloat16 or int8.
    encoding : str, optional
        A table's code page.
    skip_unreadable : bool
        Go on without missing or damaged images, and count them.
    normalised : (mean, std), optional
        How a dataset's tensors were normalised, if it does not say.

    Returns
    -------
    DataFrame
        Each image's `prediction`, and a column `probability_<label>` for each class.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from gmbm_utils import fit
    >>> table = pd.DataFrame({"image": range(80), "label": [0, 1] * 40, "site": list("aabb") * 20})
    >>> vectors = np.random.default_rng(0).normal(size=(80, 4)) + 9 * table[["label"]].to_numpy()
    >>> fitted = fit(table, bias="site", embeddings=vectors, method="dfr", out="model")
    >>> predict("model", vectors[:2])["prediction"].tolist()
    ['0', '1']
    """
    folder, arithmetic = model_folder(model), chosen_precision(precision)
    named = as_list(images) if isinstance(images, str | Path | list | tuple) else []
    inputs = [*named, *(folder / name for name in (WEIGHTS, CONFIG, RULES, ATTRIBUTES))]
    path = None if out is None else output_file(out, overwrite, inputs, ".csv")
    cache = Workspace.locate().cache
    stored = _load(folder, backbone)
    source: Data | np.ndarray
    if len(named) == 1 and str(named[0]).endswith(".npy"):
        source = given_embeddings(named[0])
    elif getattr(images, "ndim", 0) == 2 and not isinstance(images, pd.DataFrame):
        source = given_embeddings(images)
    else:
        reading = Reading(encoding, skip_unreadable=skip_unreadable, normalised=normalised)
        source = read_images(images, image, reading)
        if path:
            refuse_input(path, source.paths)
    if path and path.exists() and not is_our_table(path, cache):
        raise InputError(
            f"{path} is not as gmbm wrote it, so it is never replaced. Choose another name."
        )
    if isinstance(stored, Rules):
        table = _sides(stored, source, backbone, arithmetic)
    else:
        table = _classes(stored, source, is_exact=arithmetic != "fast")
    for line in source.notes if isinstance(source, Data) else ():
        _log.warning("%s", line)
    if path:
        write_text(path, to_csv(table))
        record_written(path, cache)
    return table


def _load(folder: Path, backbone: nn.Module | None) -> Model | Rules:
    if not current(folder, CONFIG).exists():
        if Rules.are_in(folder):
            return Rules.load(folder)
        if (folder / ATTRIBUTES).exists():
            raise InputError(
                f"{folder} has no {RULES}, which releases before 0.3 did not write. Run `discover` "
                f"again with {option('overwrite', True)}."
            )
    return load_model(folder, backbone)


def _names(source: Data | np.ndarray) -> pd.Series:
    rows = source.image_names if isinstance(source, Data) else map(str, range(1, len(source) + 1))
    return pd.Series(list(rows), dtype=object)


def _classes(model: Model, source: Data | np.ndarray, is_exact: bool) -> pd.DataFrame:
    width = model.config["width"]
    if model.reads_images != isinstance(source, Data):
        needs = "images" if model.reads_images else f"embeddings of {width} values, as a .npy file"
        raise InputError(f"This model reads {needs}. Give it those.")
    if isinstance(source, Data):
        source = source.with_images(model.window)
        files = replace(source.files(model.config["size"]), window=model.window)
        logits, faults = model.logits_of(files, is_exact)
        skip = source.reading.skip_unreadable
        source.notes.extend(note_skipped(list(faults.values()), len(source), skip))
        source = source.take(~np.isin(np.arange(len(source)), list(faults)))
    elif source.shape[1] != width:
        raise InputError(
            f"These embeddings have {source.shape[1]} values, but the model was fitted on {width}. "
            "Make them with the same backbone."
        )
    else:
        logits, _ = model.logits_of(source)
    titles = [f"probability_{name}" for name in model.classes]
    table = pd.DataFrame(logits.softmax(1).numpy(), columns=titles)
    table.insert(0, "prediction", [model.classes[code] for code in model.decide(logits)])
    table.insert(0, "image", _names(source))
    return table


def _sides(
    rules: Rules, source: Data | np.ndarray, backbone: nn.Module | None, precision: str
) -> pd.DataFrame:
    if not rules.shortcuts:
        raise InputError("`discover` found no shortcut there, so there is nothing to apply.")
    shortcuts = rules.shortcuts
    if isinstance(source, np.ndarray):
        views = {View.GIVEN: source}
    else:
        network = rules.viewer.network if backbone is None else named_network(backbone)
        viewer = replace(rules.viewer, network=replace(network, precision=precision))
        source = source.with_images(viewer.window)
        if others := [name for name, rule in shortcuts.items() if rule.stand_in]:
            text = (
                f"{some(others, 8)} came from your model's features, so here a head on "
                f"{network.name} stands in for them, and will differ on some images."
            )
            source.notes.append(note("stood_in", text, names=others, backbone=network.name))
        shortcuts = {name: rule.stand_in or rule for name, rule in shortcuts.items()}
        needed = {rule.view for rule in shortcuts.values()} - {View.GIVEN}
        views = {view: viewer.vectors(view, source.paths) for view in needed}
    if lacking := [name for name, rule in shortcuts.items() if rule.view not in views]:
        needs = "the images" if View.GIVEN in views else "your own embeddings, as a .npy file"
        if len(lacking) == len(rules.shortcuts):
            raise InputError(f"These shortcuts can be told only from {needs}. Give those.")
        text = f"{some(lacking, 8)} can be told only from {needs}, so that column is left out."
        _log.warning("%s", warning("not_applied", text))
    sides = {
        name: side_names(rule.positions(views))
        for name, rule in shortcuts.items()
        if name not in lacking
    }
    return pd.DataFrame({"image": _names(source), **sides})
