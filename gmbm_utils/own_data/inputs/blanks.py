"""Cells that are blank, or that only stand for a blank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.words import option, quoted, some
from gmbm_utils.own_data.inputs import said
from gmbm_utils.own_data.inputs.categories import number, value_key
from gmbm_utils.own_data.inputs.reader import UserTable, fold

_WRITTEN_BY_PROGRAMS = {"nan", "#n/a", "<na>", "nat"}
_OFTEN_MISSING = {"n/a", "null", "unknown", "missing", "?", "#value!", "#div/0!", "#ref!"}
_USUAL_CODES = {-1, -2, -9, -99, -999, -9999, 99, 999, 9999}


@dataclass(frozen=True)
class Blanks:
    """What the user said of blanks. A `missing` entry is VALUE, or COLUMN=VALUE."""

    drop: bool = False
    keep: bool = False  # a blank attribute is unknown for its row
    missing: Sequence[object] = ()
    fill: Mapping[str, object] = field(default_factory=dict)

    def check(self, columns: Sequence[str]) -> None:
        if strays := [name for name in self.fill if name not in columns]:
            raise InputError(
                f"{option('fill')} names {quoted(strays[0])}. Choose from: {some(columns, 20)}."
            )

    def idle(self, tables: Sequence[UserTable], categories: Sequence[str]) -> list[str]:
        """Warn of `missing` entries that find nothing, or pass over a column with that value."""
        notes: list[str] = []
        for entry in self._entries:
            holders = [
                column
                for table in tables
                for column in table.frame
                if replace(self, missing=[entry])._named(table, column, True)
            ]
            passed = [
                c for c in holders if c not in categories and not str(entry).startswith(f"{c}=")
            ]
            if not holders:
                notes.append(said.missing_not_found(entry, list(tables[0].frame)))
            elif passed == holders or (passed and number(str(entry)) is None):
                notes.append(said.missing_not_applied(entry, passed[0]))
        return notes

    def settle(
        self,
        table: UserTable,
        classes: Sequence[str],
        attributes: Sequence[str] = (),
        required: Sequence[str] = (),
    ) -> UserTable:
        """Rows with every class and `required` cell. An attribute stays blank where unknown."""
        frame, notes = table.frame.copy(), list(table.notes)
        table = replace(table, frame=frame, notes=notes)
        categories = list(dict.fromkeys([*classes, *attributes]))
        for column, value in self.fill.items():
            if column in frame and (blank := frame[column] == "").any():
                frame.loc[blank, column] = str(value)
                notes.append(said.filled(column, blank.sum(), value))
        named = {column: self._named(table, column, column in categories) for column in frame}
        for column in categories:
            self._sort_out(table, column, named[column], column in attributes)

        must_be_filled = [*classes, *required, *([] if self.keep else attributes)]
        offer = f" to drop those rows, or {option('fill')} if a blank means a value"
        if attributes and not self.keep:
            offer += (
                f". If an attribute is known on some rows only, pass {option('keep_blank', True)}"
            )
        table = table.without_blanks(must_be_filled, self.drop, offer)

        frame = table.frame
        for column, texts in named.items():
            if not (texts and (found := frame[column].isin(texts)).any()):
                continue
            if column in (*classes, *required):
                frame = frame[~found]
                table.notes.append(said.missing_rows_dropped(column, found.sum()))
            else:
                frame = frame.assign(**{column: frame[column].mask(found, "")})
        if frame.empty:
            raise InputError(f"{table.name} has no row left. Check {option('missing')}.")
        for column in attributes:
            unknown = frame[column] == ""
            if unknown.all():
                raise InputError(f"{table.name}: '{column}' is known on no row. Leave it out.")
            if unknown.any():
                table.notes.append(said.attribute_unknown(column, unknown.sum()))
        return replace(table, frame=frame)

    @property
    def _entries(self) -> Sequence[object]:
        return [self.missing] if isinstance(self.missing, str | int | float) else self.missing

    def _named(self, table: UserTable, column: str, takes_bare: bool) -> list[str]:
        """The column's texts that were named as missing. A bare VALUE serves only categories."""
        entries = [x for x in map(str, self._entries) if takes_bare or x.startswith(f"{column}=")]
        keys = {value_key(entry.removeprefix(f"{column}=")) for entry in entries}
        return (
            [text for text in table.frame[column].unique() if value_key(text) in keys]
            if keys
            else []
        )

    def _sort_out(
        self, table: UserTable, column: str, named: list[str], is_attribute: bool
    ) -> None:
        """Texts that only look missing get a warning."""
        counts = table.frame[column].value_counts().drop(named)
        codes = _codes_for_unknown(counts.index) if is_attribute else []
        for text, count in counts.items():
            if fold(text) in _WRITTEN_BY_PROGRAMS and (self.drop or self.keep):
                table.frame.loc[table.frame[column] == text, column] = ""
                table.notes.append(said.taken_as_blank(column, text, count))
            elif fold(text) in _WRITTEN_BY_PROGRAMS | _OFTEN_MISSING or text in codes:
                table.notes.append(said.looks_missing(column, text, count))


def _codes_for_unknown(texts: Sequence[str]) -> list[str]:
    """Such as -1 beside 1 to 6, or 999 beside ages."""
    values = {text: value for text in texts[:1000] if (value := number(text)) is not None}
    others = {value for value in values.values() if value not in _USUAL_CODES}
    if len(others) < 2 or min(others) < 0:
        return []
    return [text for text, value in values.items() if value < 0 or value > 2 * max(others)]
