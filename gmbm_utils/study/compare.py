"""`gmbm compare`: train chosen methods on benchmarks or on a user's table, after a fair search."""

import logging
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.settings import DINOV2, RESNETS, Network, Recipe, check_whole
from gmbm_utils.engine.core.table import Table
from gmbm_utils.engine.datasets import register_dataset
from gmbm_utils.engine.training.keys import one_request
from gmbm_utils.errors import InputError, check_choice, option
from gmbm_utils.study import plan, tuning, variants
from gmbm_utils.study.report.stored import Place, stored_comparison
from gmbm_utils.study.report.verdicts import FEWEST_SEEDS
from gmbm_utils.study.study import Study, each_once
from gmbm_utils.tools.data import training_rows
from gmbm_utils.tools.data.request import Reading, Roles
from gmbm_utils.tools.fit.plan import own_recipe
from gmbm_utils.tools.networks import image_size, named_network

_log = logging.getLogger(__name__)
_REGISTER_FIRST = "Register your own first; the command takes its file with --include."


@one_request()
def compare(
    study: Study,
    methods: Iterable[str],
    datasets: Iterable[str] = (),
    *,
    trials: int | None = None,
    rule: str | None = None,
    train: bool = True,
    shard: tuple[int, int] = (0, 1),
    table: Any = None,
    image: str = "image",
    label: Any = "label",
    bias: Any = None,
    split: Any = None,
    subject: Any = None,
    backbone: Any = None,
    size: int | None = None,
    tuned_stages: int = 0,
    **reading: Any,
) -> Table:
    """Train what is missing, and tabulate each method against the first, on matched seeds.

    Each method's settings are searched first, in `trials` trials, and chosen by `rule`. A `table`
    of your own is read as `fit` reads it, with the same options.
    """
    if not isinstance(study, Study):
        raise InputError(f'compare takes a Study, such as Study("quick"), not {study!r}.')
    for name in reading:
        check_choice("An option", name, [field.name for field in fields(Reading)])
    trials = tuning.TRIALS if trials is None else trials
    check_whole("trials", trials, 0, tuning.MOST_TRIALS)
    if rule and not trials:
        raise InputError(f"The rule {rule} chooses among trials, but there are none. Drop it.")
    rule = rule or tuning.DEFAULT_RULE
    check_choice("rule", rule, tuning.RULES)
    names = each_once("methods", methods)
    for name in names:
        if name not in variants.VARIANTS:  # the fixed variants are too many to list
            check_choice("A method", name, variants.METHODS, _REGISTER_FIRST)
    if table is not None:
        roles = Roles.of(table, image, label, bias, split, subject)
        own = registered_table(table, roles, Reading(**reading), backbone, size, tuned_stages)
        datasets = [*each_once("datasets", datasets or own), own]
    elif backbone is not None or size or tuned_stages or bias is not None:
        raise InputError(
            f"A benchmark has its own columns and network. Those options go with {option('table')}."
        )
    places = list(dict.fromkeys(map(Place.named, each_once("datasets", datasets))))
    if train:
        where = [(p.dataset, plan.HARDEST_Q if p.q is None else p.q) for p in places]
        study.with_enough_seeds(FEWEST_SEEDS).complete(names, where, trials, rule, shard)
    return stored_comparison(study.results, names, places, trials, rule)


@one_request()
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
