"""`Data`: a user's rows, however they were given. Every command starts from one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gmbm_utils.engine.core.dataset import Files, Schema, Split
from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.images import Window
from gmbm_utils.engine.core.notes import quote
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.tools.data import image_paths, survey
from gmbm_utils.tools.data.cells import Cells, fold
from gmbm_utils.tools.data.coverage import Coverage
from gmbm_utils.tools.data.request import Reading, Roles
from gmbm_utils.tools.data.splitting import TRAIN
from gmbm_utils.tools.data.subjects import units

if TYPE_CHECKING:
    from gmbm_utils.tools.data.held import Held

_BY_ROW = ("places", "labels", "biases", "subjects", "parts", "looks", "vectors", "contents")


@dataclass(frozen=True)
class Data:
    """A user's rows, coded. Every array has one entry a row."""

    cells: Cells
    roles: Roles  # with the split and the subjects that were found
    reading: Reading
    source_rows: int
    places: np.ndarray  # in the source, from 0
    schema: Schema
    labels: np.ndarray
    biases: np.ndarray  # [n, k]
    subjects: np.ndarray | None = None
    parts: np.ndarray | None = None  # TRAIN, VALIDATION or TEST
    predicted: Mapping[str, np.ndarray] = field(default_factory=dict)  # coded as the labels are
    scores: Mapping[str, np.ndarray] = field(default_factory=dict)
    training: Split | None = None  # the annotations of a second table, of training rows
    held: "Held | None" = None
    coverage: Coverage | None = None
    # The columns that could be the "split" or the "subject", where none was named.
    guesses: Mapping[str, list[str]] = field(default_factory=dict)

    # `with_images` or `with_vectors` fills these in.
    contents: np.ndarray | None = None  # a digest of each row's file or vector
    looks: np.ndarray | None = None
    window: Window = None
    vectors: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.places)

    @property
    def notes(self) -> list[str]:
        """All that was said of these rows so far. Each step adds to it."""
        return self.cells.notes

    def take(self, rows: np.ndarray) -> "Data":
        arrays = {name: x[rows] for name in _BY_ROW if (x := getattr(self, name)) is not None}
        return replace(
            self,
            cells=self.cells.take(rows),
            predicted={name: codes[rows] for name, codes in self.predicted.items()},
            scores={name: values[rows] for name, values in self.scores.items()},
            **arrays,
        )

    def texts(self, column: str | None) -> pd.Series:
        return self.cells.frame[column].astype(object)

    @property
    def image_names(self) -> list[str]:
        """What outputs call each image: as it was named, or else by its place."""
        if self.cells.holds_pictures:
            return list(map(str, self.places))
        return [x.encode(errors="backslashreplace").decode() for x in self.texts(self.roles.image)]

    @cached_property
    def paths(self) -> list[Path]:
        search = image_paths.folders(self.reading.images)
        return image_paths.locate(self.texts(self.roles.image), self.cells.home, search)

    def originals(self, rows: np.ndarray) -> Iterator[Any]:
        """Some rows' images, as the user gave them."""
        if self.held:
            return self.held.pictures(self.places[rows])
        return (self.paths[row] for row in rows)

    def with_images(self, window: Window = None) -> "Data":
        """The rows whose file can be read. Deep pixels are scaled as the training rows' are."""
        looks, faults = survey.survey(self.paths, Workspace.locate().cache)
        self.notes.extend(survey.note_skipped(faults, len(self), self.reading.skip_unreadable))
        if window is None and self.parts is not None:
            window = survey.shared_window(looks[self.parts == TRAIN])
        window = window or survey.shared_window(looks)
        self.notes.extend(survey.remarks(looks, self.paths, window))
        seen = replace(self, looks=looks, contents=looks["content"], window=window)
        return seen.take(looks["content"] != b"")

    def with_vectors(self, vectors: np.ndarray, contents: np.ndarray | None = None) -> "Data":
        """Give each row a vector in place of its image.

        With one vector a row in place of its image. `contents` tell copies, if they cannot.
        """
        digests = np.array(list(map(digest, vectors)) if contents is None else contents, "S64")
        return replace(self, vectors=vectors, contents=digests)

    def files(self, size: int) -> Files:
        assert self.contents is not None
        return Files(self.paths, size, self.window, [x.decode() for x in self.contents])

    def in_content_order(self) -> "Data":
        """Sort the rows by content, so that the order in which they were given changes nothing."""
        assert self.contents is not None
        frame = self.cells.frame[self.roles.columns]
        ranks = [x.array.categories.argsort().argsort()[x.array.codes] for _, x in frame.items()]
        return self.take(np.lexsort([*reversed(ranks), self.contents]))

    @cached_property
    def links(self) -> dict[str, np.ndarray]:
        """What makes rows belong together, each as a number that they share."""
        if self.looks is None:
            copies = pd.factorize(self.contents)[0]
            names = self.cells.frame[self.roles.image].array.codes
            found = {"the same picture": units([copies, names]) if np.ptp(names) else copies}
        else:
            found = {"the same picture": survey.copies(self.looks)}
        if self.subjects is not None:
            names = " or ".join(map(quote, self.roles.subjects or ()))
            found[f"the same {names}"] = self.subjects
        return found


def free_name(frame: pd.DataFrame, name: str) -> str:
    taken = set(map(fold, frame))
    names = (name, *(f"{name}_{i}" for i in range(2, len(taken) + 3)))
    return next(x for x in names if fold(x) not in taken)


def as_table(data: Data, with_whole_paths: bool) -> pd.DataFrame:
    """Give the user's table back, to be written out.

    Whole paths let it work wherever it is written. The paths as they were given are kept.
    """
    frame, image = data.cells.frame.astype(object), str(data.roles.image)
    whole = [str(path.absolute()) for path in data.paths] if with_whole_paths else None
    if whole in (None, list(frame[image])):
        return frame
    return frame.assign(**{free_name(frame, f"{image}_as_given"): frame[image], image: whole})
