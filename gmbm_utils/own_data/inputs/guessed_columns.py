"""A table's split and subjects, where its columns plainly give them and the user named none."""

import re
from dataclasses import replace

from gmbm_utils.own_data.inputs import said, splitting
from gmbm_utils.own_data.inputs.image_table import Columns
from gmbm_utils.own_data.inputs.reader import UserTable, fold

_SUBJECT = re.compile(r"(subject|patient)([ _-]?id)?")
_FEWEST_SUBJECTS = 10


def with_guesses(table: UserTable, columns: Columns) -> Columns:
    """Each guess is added to the table's notes."""
    others = table.frame.drop(columns=columns.names())
    if not columns.split:
        splits = [x for x in others if splitting.is_split_column(x, others[x])]
        if splits:
            columns = replace(columns, split=min(splits, key=lambda name: fold(name) != "split"))
            table.notes.append(said.column_guessed(str(columns.split), "split"))
    if not columns.subject:
        for name in others:
            if _SUBJECT.fullmatch(fold(name)) and others[name].nunique() >= _FEWEST_SUBJECTS:
                table.notes.append(said.column_guessed(name, "subject"))
                return replace(columns, subject=name)
    return columns
