"""A user's table as a benchmark, read and split as `fit` would."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.settings import DINOV2, RESNETS, Network, Recipe
from gmbm_utils.engine.datasets import register_dataset
from gmbm_utils.tools.data import training_rows
from gmbm_utils.tools.data.request import Reading, Roles
from gmbm_utils.tools.fit.plan import own_recipe
from gmbm_utils.tools.networks import image_size, named_network

_log = logging.getLogger(__name__)


def registered_table(
    table: Any, roles: Roles, reading: Reading, backbone: Any, size: int | None, tuned_stages: int
) -> str:
    """Its name as a dataset, which changes with its rows and its network."""
    usual = RESNETS[0] if tuned_stages else DINOV2
    network = named_network(usual if backbone is None else backbone, tuned_stages=tuned_stages)
    size = image_size(network, size)
    data = training_rows.usable_rows(table, roles, reading)
    data = training_rows.split_up(data, seed=0, is_blind=False)
    dataset = training_rows.as_dataset(data, size)
    for line in [*data.notes, *training_rows.notes_on(dataset)]:
        _log.info("%s", line)

    def recipe(usual: Recipe, network: Network) -> Recipe:
        return replace(own_recipe(network, len(dataset.train)), threads=1)

    name = f"table-{digest(dataset.fingerprint, network.name, size, tuned_stages)[:8]}"
    title = Path(data.cells.name).name
    register = register_dataset(
        name, title, backbone=network.name, size=size, tuned_stages=tuned_stages, recipe=recipe
    )
    register(lambda spec, workspace: dataset)
    return name
