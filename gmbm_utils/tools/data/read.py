"""`read_data`: the one way from any source to `Data`."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Schema, Split
from gmbm_utils.engine.core.notes import note, quote
from gmbm_utils.errors import InputError, option
from gmbm_utils.tools.data import blanks, classes, sources, splitting, subjects
from gmbm_utils.tools.data.attributes import encode_attribute
from gmbm_utils.tools.data.categories import Coded
from gmbm_utils.tools.data.cells import Cells, counts
from gmbm_utils.tools.data.coverage import Coverage
from gmbm_utils.tools.data.data import Data
from gmbm_utils.tools.data.joining import join
from gmbm_utils.tools.data.request import NONE, Reading, Roles
from gmbm_utils.tools.data.splitting import TEST, TRAIN
from gmbm_utils.tools.data.tables import read_table

if TYPE_CHECKING:
    from gmbm_utils.tools.data.held import Watch


@dataclass(frozen=True)
class Answers:
    """A second table with models' predictions. `columns` gives the name of each among the roles."""

    table: Any
    left: str
    right: str
    columns: dict[str, str]


def read_data(
    source: Any,
    roles: Roles,
    reading: Reading,
    *,
    every_column: bool = False,
    watch: "Watch | None" = None,
    keeps_pictures: bool = True,
    only_scored: bool = False,
    answers: Answers | None = None,
    train: Any = None,
) -> Data:
    """Read a table, a folder, paths or a dataset. No image file is opened yet.

    A dataset is read once: `watch` sees its pictures, which go to the cache if it `keeps_pictures`.
    `only_scored` leaves the test rows of a split. `train` is a second table, of training rows.
    """
    own = replace(roles, predictions=(), scores=(), id=answers.left) if answers else roles
    if held := sources.hold(source, own):
        cells = held.cells(reading.normalised, watch, keeps_pictures and bool(roles.image))
    else:
        cells = sources.stored_cells(source, own, reading, every_column, only_scored)
    whole, asked = cells, roles
    free = [name for name in cells.frame if name not in roles.columns]
    guesses: dict[str, list[str]] = {}
    if roles.split is None:
        guesses["split"] = splitting.possible_splits(cells, free, only_scored)
        roles = replace(roles, split=splitting.guess_split(cells, guesses["split"]))
    reading.check(roles)
    cells.notes.extend(_unused_weights(free))
    if only_scored:
        cells = _part(cells, roles, reading, TEST)
    owed = cells.frame.index
    if only_scored and roles.split != NONE and roles.split not in (reading.fill or ()):
        owed = owed.union(whole.frame.index[whole.frame[roles.split] == ""])
    if answers:
        cells = _join_answers(cells, answers, reading)
    cells = _with_names(cells, roles)
    shown, tables = [_with_names(whole, own)], [cells]
    if train is not None:
        every, training = _training_table(train, roles, reading)
        shown.append(every)
        tables.append(training)
    if reading.separator:  # a blank cell then lists no label
        for column in roles.classes:
            cells = cells.renamed(column, {"": reading.separator})
    cells = blanks.settle_blanks(cells, roles, reading)
    parts = None
    if not only_scored and roles.split != NONE:
        parts = splitting.parts_of(cells, str(roles.split), reading.test)
    if roles.subjects is None:
        free = [name for name in free if name != roles.split]
        found, guesses["subject"] = subjects.guess_subjects(
            cells, free, roles.label, parts, not only_scored
        )
        roles = replace(roles, subjects=found)
        cells = blanks.blank_out(cells, Roles(subjects=found), reading)
    cells.notes.extend(blanks.idle_entries(tables, roles, reading))
    tables[0] = cells
    if train is not None:
        tables[1] = blanks.settle_blanks(tables[1], Roles(None, roles.label, roles.biases), reading)
        cells.notes.extend(tables[1].notes)
    people = subjects.subject_numbers(cells, roles, was_named=asked.subjects is not None)
    if reading.separator:
        tables[0] = classes.by_label(cells, roles.classes, reading.separator)
        rows = cells.frame.index.get_indexer(tables[0].frame.index)
        people = rows if people is None else people[rows]
    places = np.searchsorted(whole.frame.index, tables[0].frame.index)
    data = _encode(tables, roles, reading, parts, len(whole.frame), places)
    coverage = Coverage(cells, shown, owed.to_numpy(), roles, reading)
    return replace(data, subjects=people, held=held, coverage=coverage, guesses=guesses)


def read_images(given: Any, image: str, reading: Reading) -> Data:
    """Images alone, every one of them: files, folders, or any source's column `image`."""
    return read_data(sources.images_source(given), Roles(image, split=NONE, subjects=()), reading)


def _unused_weights(titles: list[str]) -> list[str]:
    text = "Every row counts equally: the column {} is not used to weight them."
    weights = filter(sources.is_weight, titles)
    return [note("weights_unused", text.format(quote(x)), column=x) for x in weights]


def _part(cells: Cells, roles: Roles, reading: Reading, part: int) -> Cells:
    """The rows of one part of the split, or all if there is none."""
    if roles.split in (None, NONE):
        return cells
    cells = blanks.settle_blanks(cells, Roles(split=roles.split), reading)
    is_in = splitting.parts_of(cells, str(roles.split), reading.test) == part
    name = "test" if part == TEST else "training"
    if not is_in.any():
        raise InputError(
            f"{cells.name} has no {name} row. To use all, pass {option('split', NONE)}."
        )
    text = (
        f"Of the {len(is_in):,} rows of {cells.name}, only the {is_in.sum():,} {name} rows count."
    )
    cells.notes.append(note("part_taken", text, part=name, rows=int(is_in.sum())))
    return cells.take(is_in)


def _join_answers(cells: Cells, answers: Answers, reading: Reading) -> Cells:
    guesses = read_table(
        answers.table, [answers.right, *answers.columns], encoding=reading.encoding
    )
    guesses = replace(guesses, frame=guesses.frame.rename(columns=answers.columns))
    return join(cells, guesses, answers.left, answers.right, reading.drop_blank)


def _training_table(train: Any, roles: Roles, reading: Reading) -> tuple[Cells, Cells]:
    """Read the table of `train`: all of its rows, and then its training rows."""
    roles = Roles(None, roles.label, roles.biases, NONE if roles.split == NONE else None, ())
    cells = _with_names(sources.stored_cells(train, roles, reading, False, True), roles)
    if roles.split is None:
        free = [name for name in cells.frame if name not in roles.columns]
        possible = splitting.possible_splits(cells, free, only_scored=False)
        roles = replace(roles, split=splitting.guess_split(cells, possible))
    return cells, _part(cells, roles, reading, TRAIN)


def _with_names(cells: Cells, roles: Roles) -> Cells:
    """Give numbered values the names that the source states. There, -1 stands for a blank."""
    stated = dict(cells.stated)
    if roles.label in stated:  # a model's answers are numbered as the labels are
        numbers = set(map(str, range(len(stated[roles.label])))) - set(stated[roles.label])
        for column in roles.predictions:
            if counts(cells.frame[column]).keys() - {""} <= numbers:
                stated.setdefault(column, stated[roles.label])
    for column in stated.keys() & set(cells.frame):
        names = {str(code): str(name) for code, name in enumerate(stated[column])}
        cells = cells.renamed(column, {"-1": ""} | names)
    return cells


def _encode(
    tables: list[Cells],
    roles: Roles,
    reading: Reading,
    parts: np.ndarray | None,
    source_rows: int,
    places: np.ndarray,
) -> Data:
    cells = tables[0]
    labels = Coded([np.zeros(len(places), np.int64)], ("",))
    if roles.label:
        labels = classes.encode_classes(tables, roles, reading)
    # A bin's edge may depend on training rows alone.
    binned_on = parts == TRAIN if parts is not None and TRAIN in parts else None
    attributes = [encode_attribute(tables, name, reading, binned_on) for name in roles.biases]
    rows = []
    for i, table in enumerate(tables):
        biases = np.array([each.codes[i] for each in attributes], np.int64)
        n = len(table.frame)
        rows.append(Split(np.arange(n), labels.codes[i], biases.reshape(-1, n).T))
    if len(tables) > 1:
        for name, coded in zip([roles.label, *roles.biases], [labels, *attributes], strict=True):
            if not np.isin(coded.codes[0], pd.unique(coded.codes[1])).any():
                raise InputError(
                    f"{tables[1].name}: {quote(name)} shares no value with {cells.name}. Write "
                    "both alike."
                )
    values = tuple(each.names for each in attributes)
    return Data(
        cells,
        roles,
        reading,
        source_rows,
        places,
        Schema(roles.label or "", labels.names, tuple(roles.biases), values),
        rows[0].labels,
        rows[0].biases,
        parts=parts,
        predicted=dict(zip(roles.predictions, labels.codes[len(tables) :], strict=True)),
        scores={name: classes.scores_in(cells, name) for name in roles.scores},
        training=rows[1] if len(tables) > 1 else None,
    )
