"""`gmbm compare`: train chosen methods on benchmarks or on a user's table, after a fair search."""

import logging
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Unpack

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
from gmbm_utils.tools.arguments import describe_reading
from gmbm_utils.tools.data import training_rows
from gmbm_utils.tools.data.request import Reading, ReadingOptions, Roles
from gmbm_utils.tools.fit.plan import own_recipe, stages_to_tune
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
    rule: tuning.RuleName | None = None,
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
    tuned_stages: int | None = None,
    **reading: Unpack[ReadingOptions],
) -> Table:
    """Train methods on the same data after equal searches, and tabulate them for a paper.

    Parameters
    ----------
    study : Study
        It sets the networks, the recipe and the seeds. There are three, unless it names
        another number.
    methods : list of str
        Each is set against the first, on matched seeds.
    datasets : list of str
        Registered datasets. Give a shortcut's strength after a colon: "biased-mnist:0.999".
    trials : int, optional
        Of each method's search. The default is 8, and 0 skips it.
    rule : str
        Which trial wins, on validation rows: "mean-skewed" (the default), "worst-skewed",
        "mean-balanced", "worst-balanced" or "no-labels".
    train : bool
        If not, tabulate only what is stored.
    shard : (int, int)
        Train only one of so many shares, for a job array.
    table : path, DataFrame or dataset, optional
        Your own images as one more dataset, read and split as in `fit`.
    image, label, bias, split, subject : optional
        Its columns, as in `fit`.
    backbone, size, tuned_stages : optional
        Its network, which every method shares. The default is a frozen DINOv2 or, with "gmbm"
        among the methods, a ResNet-18 that trains whole, as in `fit`.
    **reading
        The options that say how a table is read.

    Returns
    -------
    Table
        The scores, each method's lead with its 95% interval, and any published figures.

    Examples
    --------
    >>> from gmbm_utils import Study
    >>> study = Study("tiny")  # a few steps, for examples. Start from "quick"
    >>> table = compare(study, ["erm", "lff"], ["multi-color-mnist"], trials=0)
    >>> table.frame["Method"][1]
    'LfF'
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
            check_choice("A method", name, variants.REGISTERED, _REGISTER_FIRST)
    if table is not None:
        roles = Roles.of(table, image, label, bias, split, subject)
        stages = stages_to_tune(tuned_stages, names, backbone)
        own = registered_table(table, roles, Reading(**reading), backbone, size, stages)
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


describe_reading(compare)


def registered_table(
    table: Any, roles: Roles, reading: Reading, backbone: Any, size: int | None, tuned_stages: int
) -> str:
    """Register a user's table as a dataset, under a name made of its rows and its network."""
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
