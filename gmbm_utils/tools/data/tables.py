"""From a table to its cells: find the header, and pick the columns."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import pandas as pd

from gmbm_utils.engine.core.notes import note, quote, some, warning
from gmbm_utils.engine.core.table import from_spreadsheet
from gmbm_utils.errors import InputError
from gmbm_utils.tools.data import table_files
from gmbm_utils.tools.data.cells import (
    HEADER_WITHIN,
    MOST_CELL_LENGTH,
    MOST_COLUMNS,
    Cells,
    Malformed,
    Sheet,
    check_limit,
    counts,
    fold,
    from_codes,
    tidy,
)

FOUND = re.compile(r"shortcut_\d")  # the columns of `discover`
MODELS_TAG = "_model_labelled"  # after a column's name, it names what `tag` itself put there

Wanted = Callable[[str, Sequence[str]], bool]  # from a column's title and its first cells


class NoSuchColumn(InputError):
    column = ""


def read_table(
    source: str | Path | pd.DataFrame,
    columns: Sequence[str],
    also: Wanted = lambda title, cells: False,
    encoding: str | None = None,
    image: str | None = None,
) -> Cells:
    """Read `columns` from a file or a data frame, and any others that are `also` wanted."""
    if isinstance(source, pd.DataFrame):
        name, home = "The data frame", Path.cwd()
        sheets: Iterable[Sheet] = [table_files.frame_sheet(source, image)]
    else:
        name, home = str(source), Path(source).expanduser().parent
        sheets = table_files.sheets(Path(source).expanduser(), encoding, image)
    sheet, head, place = _find_header(name, sheets, columns)
    notes = list(sheet.notes)
    below = [row for row in head[place + 1 :] if any(row)]
    header = _with_row_names(head[place], below, notes)
    places, twins = _places(name, header, columns, notes)
    taken = {*places.values(), *twins}
    for i, cell in enumerate(header):
        title = from_spreadsheet(tidy(cell))
        if i not in taken and title and also(title, [row[i] for row in below if i < len(row)]):
            places[f"{title} ({i + 1})" if title in places else title] = i
    read = sorted({*places.values(), *twins})
    frame = _clean(name, sheet.body(place, len(header), read), header, notes)
    frame = _without_filler(frame, header, sheet, place, notes)
    for i, column in twins.items():
        if (differs := frame[i].astype(object) != frame[places[column]].astype(object)).any():
            raise InputError(
                f"{name} has {1 + list(twins.values()).count(column)} columns called "
                f"{quote(column)}, which differ in row {differs.idxmax()}. Rename all but one."
            )
    if frame.empty:
        raise InputError(f"{name} has no complete row below its header. Add some.")
    names = {i: column for column, i in sorted(places.items(), key=lambda item: item[1])}
    stated = {x: sheet.stated[header[i]] for i, x in names.items() if header[i] in sheet.stated}
    notes += model_labelled(columns, header)
    frame = frame[list(names)].rename(columns=names)
    return Cells(name, frame, notes, home, sheet.holds_pictures, stated)


def model_labelled(columns: Iterable[str], header: Iterable[str]) -> list[str]:
    titles = set(map(_title, header))
    tags = [x for x in columns if fold(x + MODELS_TAG) in titles or FOUND.fullmatch(fold(x))]
    text = (
        f"the values of {some(map(quote, tags), 8)} are model-labelled, so some are wrong. "
        "Wrong ones blur the groups, and a true gap can be larger than it looks here."
    )
    return [warning("model_labelled", text, columns=tags)] if tags else []


def _title(cell: str) -> str:
    return fold(from_spreadsheet(cell))


def _find_header(
    name: str, sheets: Iterable[Sheet], columns: Sequence[str]
) -> tuple[Sheet, list[list[str]], int]:
    """The first row that names all of `columns`: its sheet, that sheet's head, and its place."""
    wanted = set(map(fold, columns))
    closest: Sequence[str] = ()
    best = (0, 0)
    fault = None
    is_long = False
    for sheet in sheets:
        try:
            head = sheet.head()
        except Malformed as error:
            fault = fault or error
            continue
        is_long = is_long or len(head) > HEADER_WITHIN
        for place, row in enumerate(head[:HEADER_WITHIN]):
            check_limit(name, len(row), MOST_COLUMNS, "columns")
            closeness = len(wanted & set(map(_title, row))), sum(map(bool, row))
            if closeness[0] == len(wanted):
                return sheet, head, place
            if closeness > best:
                best, closest = closeness, row
    if fault and not best[0]:
        raise fault
    limit = (
        f" in its first {HEADER_WITHIN} rows, the limit for a header"
        if is_long and not best[0]
        else ""
    )
    if not any(closest) and not limit:
        raise InputError(f"{name} is empty. It needs a header and one row per image.")
    absent = next(column for column in columns if fold(column) not in map(_title, closest))
    present = some((tidy(cell)[:40] for cell in closest if cell), 50)
    missing = NoSuchColumn(f"{name} has no column {quote(absent)}{limit}. Choose from: {present}.")
    missing.column = absent
    raise missing


def _with_row_names(header: list[str], rows: list[list[str]], notes: list[str]) -> list[str]:
    """Add a title for R's row names, a first cell for which the header has none."""
    is_longer = all(len(row) == len(header) + 1 for row in rows) and any(
        row[-1].strip() for row in rows
    )
    if not (is_longer and len({row[0] for row in rows}) == len(rows) > 1):
        return header
    text = "Each row has one cell more than the header, so the first was taken for its name."
    notes.append(note("row_names", text))
    return ["", *header]


def _places(
    name: str, header: Sequence[str], columns: Sequence[str], notes: list[str]
) -> tuple[dict[str, int], dict[int, str]]:
    """Each column's first place, and any further places under the same title."""
    places: dict[str, int] = {}
    twins: dict[int, str] = {}
    for column in dict.fromkeys(columns):
        exact = [i for i, cell in enumerate(header) if cell == column]
        alike = [i for i, cell in enumerate(header) if _title(cell) == fold(column)]
        first, *others = exact or alike
        if first in places.values():
            raise InputError(
                f"{name} has one column {quote(header[first])}, but it is named for two roles."
            )
        if not exact:
            text = f"Took the column {quote(header[first])} as {quote(column)}."
            notes.append(note("column_taken", text, found=header[first], wanted=column))
        places[column] = first
        twins |= dict.fromkeys(others, column)
    return places, twins


def _clean(name: str, frame: pd.DataFrame, header: Sequence[str], notes: list[str]) -> pd.DataFrame:
    """Remove stray spaces, and the apostrophes that keep a spreadsheet from running a cell."""
    for place, column in frame.items():
        texts = column.array.categories.tolist()
        check_limit(name, max(map(len, texts)), MOST_CELL_LENGTH, "characters in a cell")
        if not re.search(r"[\s']", "".join(texts)):
            continue
        clean = [from_spreadsheet(text.strip()) for text in texts]
        if padded := sum(text != text.strip() for text in counts(column)):
            text = f"Removed stray spaces around {padded} values of {quote(header[place])}."
            notes.append(note("spaces_removed", text, column=header[place], values=padded))
        frame[place] = from_codes(column.array.codes, clean)
    return frame


def _without_filler(
    frame: pd.DataFrame, header: Sequence[str], sheet: Sheet, place: int, notes: list[str]
) -> pd.DataFrame:
    """Drop empty rows, and the header where it stands again, as in joined files."""
    is_header = pd.DataFrame({i: frame[i] == header[i].strip() for i in frame}).all(axis=1)
    if is_header.any():
        rows = list(frame.index[is_header])
        text = f"Skipped the repeated header in row {some(rows)}."
        notes.append(note("header_repeated", text, rows=rows))
        frame = frame[~is_header]
    if (is_blank := (frame == "").all(axis=1)).any():
        whole = sheet.body(place, len(header), list(range(len(header)))).loc[frame.index[is_blank]]
        is_empty = whole.astype(object).map(str.strip).eq("").all(axis=1)
        frame = frame.drop(whole.index[is_empty])
    return frame
