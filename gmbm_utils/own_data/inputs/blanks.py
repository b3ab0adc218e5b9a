"""Cells that are blank, or that only stand for a blank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gmbm_utils.core.errors import InputError
from gmbm_utils.own_data.inputs.categories import value_key
from gmbm_utils.own_data.inputs.reader import UserTable, fold

_WRITTEN_BY_PROGRAMS = {"nan", "#n/a", "<na>", "nat"}
_OFTEN_MISSING = {"n/a", "null", "unknown", "missing", "?", "#value!", "#div/0!", "#ref!"}


@dataclass(frozen=True)
class Blanks:
    """What the user said of blanks. A `missing` entry is VALUE, or COLUMN=VALUE."""

    drop: bool = False
    keep: bool = False  # a blank attribute is unknown for its row
    missing: Sequence[object] = ()
    fill: Mapping[str, object] = field(default_factory=dict)

    def check(self, columns: Sequence[str]) -> None:
        if strays := [name for name in self.fill if name not in columns]:
            raise InputError(f"--fill names '{strays[0]}'. Choose from: {', '.join(columns)}.")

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
                notes.append(f"Filled {blank.sum():,} blank cells of '{column}' with '{value}'.")
        named = {column: self._sort_out(table, column) for column in categories}

        must_be_filled = [*classes, *required, *([] if self.keep else attributes)]
        offer = " to drop those rows, or --fill COLUMN=VALUE if a blank means a value"
        if attributes and not self.keep:
            offer += ". If an attribute is known on some rows only, pass --keep-blank"
        table = table.without_blanks(must_be_filled, self.drop, offer)

        frame = table.frame
        for column, texts in named.items():
            if not (found := frame[column].isin(texts)).any():
                continue
            if column in classes:
                frame = frame[~found]
                table.notes.append(f"Dropped {found.sum():,} rows whose '{column}' is missing.")
            else:
                frame = frame.assign(**{column: frame[column].mask(found, "")})
        for column in attributes:
            unknown = frame[column] == ""
            if unknown.all():
                raise InputError(f"{table.name}: '{column}' is known on no row. Leave it out.")
            if unknown.any():
                table.notes.append(
                    f"'{column}' is unknown on {unknown.sum():,} rows, which its groups leave out."
                )
        if frame.empty:
            raise InputError(f"{table.name} has no row left. Check --missing.")
        return replace(table, frame=frame)

    def _sort_out(self, table: UserTable, column: str) -> list[str]:
        """The texts that were named as missing. Those that only look so get a warning."""
        given = [self.missing] if isinstance(self.missing, str | int | float) else self.missing
        keys = {value_key(str(entry).removeprefix(f"{column}=")) for entry in given}
        counts = table.frame[column].value_counts()
        named = [text for text in counts.index if keys and value_key(text) in keys]
        for text, count in counts.drop(named).items():
            if fold(text) in _WRITTEN_BY_PROGRAMS and (self.drop or self.keep):
                table.frame.loc[table.frame[column] == text, column] = ""
                table.notes.append(f"Took '{text}' in '{column}' as blank ({count:,} rows).")
            elif fold(text) in _WRITTEN_BY_PROGRAMS | _OFTEN_MISSING:
                table.notes.append(
                    f"Warning: '{text}' in '{column}' ({count:,} rows) looks like a missing "
                    f"value, but is scored as written. Pass --missing '{text}' to leave it out."
                )
        return named
