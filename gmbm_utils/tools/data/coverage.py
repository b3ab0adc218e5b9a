"""What the input shows and an audit does not score. A gate can promise nothing about it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gmbm_utils.metrics import UNKNOWN, group_ids
from gmbm_utils.tools.data import blanks
from gmbm_utils.tools.data.attributes import encode_attribute
from gmbm_utils.tools.data.categories import encode
from gmbm_utils.tools.data.cells import Cells
from gmbm_utils.tools.data.request import Reading, Roles


@dataclass(frozen=True)
class Coverage:
    """The rows and groups that an audit's input shows, beside those that it scored.

    `shown` has the audited table whole, and then any table of training rows.
    """

    scored: Cells
    shown: Sequence[Cells]
    owed: np.ndarray  # the numbers of the rows that are not training rows
    roles: Roles
    reading: Reading

    def dropped_rows(self) -> int:
        """Count the rows that have a label, and were left out for some other lack."""
        labels = self._blank_out(self.shown[0]).frame[self.roles.label].loc[self.owed]
        return int(((labels != "") & ~labels.index.isin(self.scored.frame.index)).sum())

    def unscored_group(self) -> dict[str, Any] | None:
        """The broadest class, value or combination that has rows, none of them scored."""
        tables = [replace(self.scored, notes=[]), *map(self._blank_out, self.shown)]
        label = str(self.roles.label)
        coded = {name: encode_attribute(tables, name, self.reading) for name in self.roles.biases}
        if not self.reading.separator:
            columns = [table.frame[label] for table in tables]
            coded = {label: encode(label, columns, [], self.reading.is_as_written(label))} | coded
        first, *others = coded
        views = [*([name] for name in coded), *([first, name] for name in others), list(coded)]
        for view in views:
            codes = np.column_stack([np.concatenate(coded[name].codes) for name in view])
            ids = group_ids(codes - UNKNOWN)
            is_scored = np.bincount(ids[: len(self.scored.frame)], minlength=ids.max() + 1) > 0
            for row in codes[~is_scored[ids] & (codes != UNKNOWN).all(1)][:1]:
                values = {x: coded[x].names[code] for x, code in zip(view, row, strict=True)}
                return {"label": values.pop(label, None), "values": values, "n": 0}
        return None

    def _blank_out(self, cells: Cells) -> Cells:
        roles = Roles(None, self.roles.label, self.roles.biases)
        return blanks.blank_out(replace(cells, notes=[]), roles, self.reading)
