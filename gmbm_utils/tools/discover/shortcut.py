"""What a reader needs to judge a candidate shortcut."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from gmbm_utils.engine.core.dataset import Files, Schema
from gmbm_utils.engine.core.images import read_image
from gmbm_utils.engine.networks import backbones
from gmbm_utils.engine.networks.embeddings import preprocessing_at
from gmbm_utils.metrics import cross_counts
from gmbm_utils.tools.audit import significance
from gmbm_utils.tools.discover import description, discover_text
from gmbm_utils.tools.discover import heat_maps as mapping
from gmbm_utils.tools.discover.candidates import Candidate
from gmbm_utils.tools.discover.naming import Name
from gmbm_utils.tools.discover.views import SIDES, View, Viewer
from gmbm_utils.tools.output import web

_LIKE_THE_CLASS = 0.75
_HANDFUL = 10
_CLASSES_SHOWN = 4
_PICTURES = 6
_MAPS = 4  # of each side


@dataclass(frozen=True)
class Shortcut:
    name: str
    candidate: Candidate
    schema: Schema
    counts: np.ndarray  # [classes, sides]
    accuracy: pd.DataFrame  # held out: where it agrees with the class, then where it conflicts
    resembles: str | None  # one of the table's other columns
    agreement: float  # with that column, in percent
    is_leant_on: bool = False  # whether the conflicting rows do worse than chance explains
    called: Name | None = None
    was_looked_up: bool = False  # whether a phrase was sought for it
    leaves_the_class: bool = True  # whether the class can still be told without it
    rests_on_few: bool = False  # images that plainly go against their class
    has_borderline_exceptions: bool = False  # as the class has, where a shortcut's are plain
    has_model: bool = False  # whether `accuracy` is that of the user's model

    @property
    def shares(self) -> np.ndarray:
        """Side B's share of each class."""
        return self.counts[:, 1] / self.counts.sum(1)

    @property
    def follows_the_class(self) -> bool:
        return bool(np.maximum(self.shares, 1 - self.shares).min() >= _LIKE_THE_CLASS)

    @property
    def doubts(self) -> tuple[bool, ...]:
        """The reasons for it not to come first, the gravest first."""
        return self.is_the_class, self.is_set_apart, self.rests_on_few

    @property
    def is_set_apart(self) -> bool:
        """Whether it is probably the class itself, for any reason."""
        return self.is_the_class or not self.leaves_the_class or self.has_borderline_exceptions

    @property
    def is_the_class(self) -> bool:
        """Whether the image-text model takes it for the class."""
        return bool(self.called and self.called.is_the_class)

    @property
    def title(self) -> str:
        return discover_text.title(self.called) if self.called else ""

    def sentences(self) -> list[str]:
        agrees, conflicts = self.accuracy.to_dict("records")
        lines: list[str] = [discover_text.shares(self.name, self.schema.classes, self.shares)]
        if self.called or self.was_looked_up:
            lines.append(
                discover_text.called(self.called) if self.called else discover_text.no_word_fits()
            )
        if not self.candidate.goes_with_class:
            lines.append(discover_text.goes_with_answers())
        lines.append(
            discover_text.accuracy_by_side(agrees, conflicts, self.is_leant_on, self.has_model)
        )
        if self.resembles:
            lines.append(discover_text.resembles(self.resembles, self.agreement))
        if self.candidate.kind is not None:
            lines.append(discover_text.kind_of_patch(self.candidate.is_inner))
        if self.is_set_apart and not self.is_the_class:
            lines.append(discover_text.may_be_the_class(self.leaves_the_class))
        return lines

    def side_hints(self) -> list[str]:
        return discover_text.side_hints(self.schema.classes, self.shares, self.called)


def describe(
    name: str,
    candidate: Candidate,
    schema: Schema,
    labels: np.ndarray,
    correct: np.ndarray,
    others: pd.DataFrame,
    units: np.ndarray | None = None,
    among: int = 1,
    conflicts: np.ndarray | None = None,
) -> Shortcut:
    """Measure how a candidate goes with the class and with the errors.

    `among` counts the candidates, which its conclusion allows for.
    """
    sides = candidate.sides
    counts = cross_counts(labels, sides, (len(schema.classes), 2))
    conflicts = description.conflicting(sides, labels) if conflicts is None else conflicts
    if not candidate.goes_with_class:  # the model's answers chose each class's side, of two
        among *= 2 ** min(len(schema.classes), 500)
    accuracy = pd.DataFrame(
        description.over_classes(
            correct[rows], labels[rows], None if units is None else units[rows]
        )
        for rows in (~conflicts, conflicts)
    )
    critical = significance.critical_value(significance.DIFFERENCES, among)
    is_leant_on = description.z_of_loss(correct, conflicts, labels, units, critical) >= critical
    resemblance = description.closest(sides, labels, others)
    found = Shortcut(name, candidate, schema, counts, accuracy, *resemblance, is_leant_on)
    return replace(found, rests_on_few=bool((conflicts & candidate.is_deep).sum() < _HANDFUL))


def gallery(
    shortcut: Shortcut, labels: np.ndarray, files: Files, seed: int
) -> list[dict[str, Any]]:
    """For the classes at either extreme, images drawn at random from each side's clearer half."""
    rng = np.random.default_rng(seed)
    order = np.argsort(-shortcut.shares, kind="stable")
    if len(order) > _CLASSES_SHOWN:
        order = np.r_[order[: _CLASSES_SHOWN // 2], order[-_CLASSES_SHOWN // 2 :]]
    position, sides = shortcut.candidate.position, shortcut.candidate.sides

    def pictures(label: int, side: int) -> list[dict[str, str]]:
        rows = np.flatnonzero((labels == label) & (sides == side))
        clearer = rows[np.argsort(-np.abs(position[rows]))][: max(_PICTURES, len(rows) // 2)]
        paths = [files.paths[row] for row in rng.permutation(clearer)[:_PICTURES]]
        found = web.thumbnails(paths, files.window, web.LARGE)
        return [{"name": path.name, **each} for path, each in zip(paths, found, strict=True)]

    return [
        {
            "label": shortcut.schema.classes[label],
            "sides": [
                {"n": shortcut.counts[label, side], "pictures": pictures(label, side)}
                for side in range(2)
            ],
        }
        for label in order
    ]


def heat_maps(
    shortcuts: Sequence[Shortcut],
    views: Mapping[View, np.ndarray],
    labels: np.ndarray,
    viewer: Viewer,
    paths: Sequence[Path],
) -> Iterator[list[dict[str, str]]]:
    """Draw a few clear images of either side of each shortcut, under their heat maps."""
    network = viewer.network
    module = backbones.load(network, viewer.size) if network.embeds and shortcuts else None
    for shortcut in shortcuts:
        candidate = shortcut.candidate
        view, weight, sides = list(views)[candidate.view], candidate.weight, candidate.sides
        if view is View.MEASURED and shortcut.called and shortcut.called.is_measured:
            yield []
            continue
        ranked = np.argsort(candidate.position)
        # Typical ones, since the most extreme images are often odd in some other way.
        rows = np.concatenate(
            [
                each[len(each) // 3 :][:_MAPS]
                for each in (ranked[::-1][: sides.sum()], ranked[: (1 - sides).sum()])
            ]
        )
        maps = None
        if viewer.kinds and candidate.kind is not None:
            cosines = viewer.kinds.cosines(
                torch.cat(list(viewer.patches([paths[i] for i in rows])))
            )
            maps = mapping.of_kind(cosines[..., candidate.kind].numpy())
        elif module and view is not View.THUMBNAIL:
            steps = preprocessing_at(network, viewer.size)
            pixels = np.stack(
                [read_image(paths[i], viewer.size, viewer.window, steps.resample) for i in rows]
            )
            own = weight if view is View.BACKBONE else None
            weight = mapping.direction(views[View.BACKBONE], sides, labels) if own is None else own
            maps = mapping.of_backbone(module, steps, pixels, weight, sides[rows])
        if maps is None:
            small = views.get(View.THUMBNAIL)
            small = viewer.vectors(View.THUMBNAIL, paths) if small is None else small
            maps = mapping.of_thumbnails(small, mapping.direction(small, sides, labels), sides)[
                rows
            ]
        yield [
            {
                "name": f"Side {SIDES[sides[i]]}: {paths[i].name}",
                "side": SIDES[sides[i]],
                "source": web.overlaid(paths[i], viewer.window, heat),
            }
            for i, heat in zip(rows, mapping.as_shares(maps), strict=True)
        ]
