"""The candidates in some rows, judged, named and ranked; and the page that shows them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from gmbm_utils.engine.core.dataset import Files, Schema, Split
from gmbm_utils.engine.core.notes import Level, Note, level_of
from gmbm_utils.engine.framework.heads import Objective, solve_heads
from gmbm_utils.engine.framework.priors import group_weights
from gmbm_utils.metrics import refine_groups
from gmbm_utils.tools.audit import significance
from gmbm_utils.tools.discover import answers, candidates, description, discover_text, naming
from gmbm_utils.tools.discover.answers import Answers
from gmbm_utils.tools.discover.candidates import Candidate
from gmbm_utils.tools.discover.naming import Lexicon, Name
from gmbm_utils.tools.discover.shortcut import Shortcut, describe, gallery, heat_maps
from gmbm_utils.tools.discover.views import SIDES, Rule, View, Viewer
from gmbm_utils.tools.output import web

_CIRCULAR = 0.9  # a correlation with the model's answers, within the classes
_FEWEST_ERRORS = 10
_STAND_IN_L2 = 0.1
_BORDERLINE = 0.6  # of the share of other images that lie plainly on their side
_LEAST_LEFT = 0.15  # of the way from chance to perfect


@dataclass(frozen=True)
class DiscoveryReport:
    """Ranks, names and describes the candidates.

    Every array has one entry for each row that is learnt from.
    """

    schema: Schema
    labels: np.ndarray
    units: np.ndarray | None
    views: Mapping[View, np.ndarray]  # those that are searched in every direction come first
    viewer: Viewer
    paths: Sequence[Path]  # none, if there are embeddings alone
    others: pd.DataFrame  # the table's other columns
    seed: int = 0
    answers: Answers | None = None
    model: str = ""  # what to call the one that gave the answers
    lexicon: Lexicon | None = None

    def _candidates(self) -> list[Candidate]:
        searched, proposed = [], []
        for number, (view, vectors) in enumerate(self.views.items()):
            if view is View.MEASURED:
                proposed += candidates.along(vectors, np.eye(vectors.shape[1]), self.labels, number)
            elif view is View.KINDS and self.viewer.kinds:
                is_inner = self.viewer.kinds.is_inner.bool().numpy()
                proposed += candidates.of_kinds(vectors, is_inner, number)
            elif view is View.WORDS and self.lexicon:
                proposed += candidates.along(vectors, self.lexicon.axes, self.labels, number)
            else:
                searched.append(torch.from_numpy(vectors))
        guesses = self.answers.guesses if self.answers else None
        return candidates.candidates(
            *(searched, self.labels, self.seed, self.units, guesses, proposed),
            self._rank if self.answers else None,
        )

    def _conflicts(self, candidate: Candidate) -> np.ndarray:
        guesses = None if candidate.goes_with_class or not self.answers else self.answers.guesses
        return description.conflicting(candidate.sides, self.labels, guesses)

    def _rank(self, found: list[Candidate]) -> list[Candidate]:
        """Order the candidates by what the model loses.

        Its own features hold many splits that only echo its answers. So only one is kept, and it
        comes last unless another view shows much the same.
        """
        assert self.answers and self.answers.guesses is not None
        answers = [self.answers.guesses == label for label in np.unique(self.answers.guesses)]
        general = [each.sides for each in found if self._view(each) is not View.GIVEN]

        def overlap(candidate: Candidate, others: Iterable[np.ndarray]) -> float:
            return max(
                (candidates.overlap(candidate.sides, x, self.labels) for x in others), default=0
            )

        found = sorted(found, key=self._merit, reverse=True)
        if len(self.views) == 1:
            return found
        own = [x for x in found if self._view(x) is View.GIVEN and overlap(x, answers) < _CIRCULAR]
        best = next((x for x in own if overlap(x, general) >= candidates.MOST_OVERLAP), None)
        kept = [x for x in found if x is best or self._view(x) is not View.GIVEN]
        return kept if best else kept + own[:1]

    def _merit(self, candidate: Candidate) -> float:
        """How surely the model loses where it conflicts. With few errors, its margins tell."""
        assert self.answers
        correct = self.answers.correct
        has_errors = (~correct).sum() >= _FEWEST_ERRORS
        lead = correct if has_errors or self.answers.margins is None else self.answers.margins
        both = np.column_stack([self._conflicts(candidate), lead]).astype(float)
        both = candidates.within_classes(both, self.labels)
        return float(-both[:, 0] @ both[:, 1] / np.linalg.norm(both, axis=0).prod().clip(min=1e-9))

    def _without_echoes(self, found: list[Shortcut]) -> list[Shortcut]:
        """Drop a split if better ones explain the errors where it conflicts."""
        assert self.answers
        kept, strata = [], self.labels
        critical = significance.critical_value(significance.DIFFERENCES, len(found))
        for each in found:
            conflicts = self._conflicts(each.candidate)
            if each.is_leant_on and not each.is_the_class:
                whole, left = (
                    description.z_of_loss(self.answers.correct, conflicts, x, self.units, critical)
                    for x in (self.labels, strata)
                )
                if left < min(max(critical, 0.6 * whole), whole):
                    continue
                strata = refine_groups(strata, conflicts.astype(int))
            kept.append(each)
        return kept

    @property
    def _looked_at(self) -> int:
        """Count the splits that a test must allow for.

        A model's errors pick the candidates, so its conclusions allow for every split tried.
        """
        return candidates.SPLITS_OF_A_VIEW * len(self.views) if self.answers else 1

    def _view(self, candidate: Candidate) -> View:
        return list(self.views)[candidate.view]

    def _name(self, sides: np.ndarray) -> Name | None:
        phrase = measured = None
        if self.lexicon:
            phrase = self.lexicon.name(self.views[View.WORDS], sides, self.labels)
        if View.MEASURED in self.views:
            measured = naming.by_property(self.views[View.MEASURED], sides, self.labels)
        return naming.better(phrase, measured)

    @cached_property
    def _correct(self) -> np.ndarray:
        vectors = next(iter(self.views.values()))
        judged = self.answers or answers.of_plain_head(vectors, self.labels, self.seed, self.units)
        return judged.correct

    def _shortcut(self, split: Candidate, among: int) -> Shortcut:
        facts = self.schema, self.labels, self._correct, self.others, self.units
        found = describe("", split, *facts, max(among, self._looked_at), self._conflicts(split))
        found = replace(found, called=self._name(split.sides), was_looked_up=bool(self.lexicon))
        found = replace(found, has_model=bool(self.answers))
        conflicts = self._conflicts(split)
        if not self._may_be_the_class(found) or conflicts.all() or not conflicts.any():
            return found
        plain, usual = (split.is_deep[rows].mean() for rows in (conflicts, ~conflicts))
        return replace(found, has_borderline_exceptions=bool(plain < _BORDERLINE * usual))

    def corrected(self, shortcut: Shortcut, position: np.ndarray) -> Shortcut:
        """Describe a shortcut again, with the split that a person's marks have made of it."""
        moved = self._shortcut(replace(shortcut.candidate, position=position), len(self.shortcuts))
        return replace(moved, name=shortcut.name, leaves_the_class=shortcut.leaves_the_class)

    @cached_property
    def shortcuts(self) -> list[Shortcut]:
        if not (splits := self._candidates()):
            return []
        found = [self._shortcut(each, len(splits)) for each in splits]
        left = [self._class_left(each) for each in found]
        if min(left) < _LEAST_LEFT:  # wrong labels lower every candidate's, so only one is blamed
            blamed = int(np.argmin(left))
            found[blamed] = replace(found[blamed], leaves_the_class=False)
        if self.answers:
            # What may be the class explains every error, so it must not hide the others.
            found = self._without_echoes(sorted(found, key=lambda x: not x.leaves_the_class))
            found.sort(key=lambda x: not x.is_leant_on)
        best = sorted(found[: candidates.MOST_CANDIDATES], key=lambda x: x.doubts)
        return [replace(each, name=f"shortcut_{i}") for i, each in enumerate(best, 1)]

    def _may_be_the_class(self, shortcut: Shortcut) -> bool:
        """Whether a candidate could be the class itself.

        What is measured, or lies around the subject, is not the class however close to it.
        """
        is_measured = bool(shortcut.called and shortcut.called.is_measured)
        return shortcut.follows_the_class and not (
            is_measured or self._lies_around(shortcut.candidate)
        )

    def _class_left(self, shortcut: Shortcut) -> float:
        if not self._may_be_the_class(shortcut):
            return 1.0
        found = shortcut.candidate
        rows = Split(np.arange(len(self.labels)), self.labels, found.sides[:, None], self.units)
        vectors = next(iter(self.views.values()))
        return description.class_left(vectors, rows, found.is_deep, self.seed)

    def _lies_around(self, candidate: Candidate) -> bool:
        """Whether the kind of patch that is most like it is an outer one."""
        if not self.viewer.kinds:
            return False
        amounts = self.views[View.KINDS].T
        likeness = [candidates.overlap(candidate.position, x, self.labels) for x in amounts]
        return not self.viewer.kinds.is_inner[np.argmax(likeness)]

    def rules(self) -> dict[str, Rule]:
        return {each.name: self._rule(each.candidate) for each in self.shortcuts}

    def _rule(self, candidate: Candidate) -> Rule:
        view, stand_in = self._view(candidate), None
        if view is View.GIVEN and View.BACKBONE in self.views:
            # New images come without the user's features. Rare groups count as much as others.
            rows = Split(np.arange(len(self.labels)), self.labels, candidate.sides[:, None])
            objective = Objective(_STAND_IN_L2, weights=group_weights(rows))
            (head,) = solve_heads(
                torch.from_numpy(self.views[View.BACKBONE]), candidate.sides, 2, [objective]
            )
            stand_in = Rule(
                View.BACKBONE, head.weight.diff(dim=0)[0].tolist(), float(head.bias.diff())
            )
        return Rule(view, np.asarray(candidate.weight).tolist(), candidate.offset, stand_in)

    def verdict(self, found: Sequence[Shortcut]) -> list[Note]:
        network = self.viewer.network
        seen_by = network.name if network.pretrained else "raw pixels"
        seen_by = seen_by if View.BACKBONE in self.views else "your embeddings"
        if not found:
            least = candidates.least_difference(self.labels)
            return [discover_text.nothing_found(len(self.labels), least, seen_by)]
        open_ones = [each for each in found if not each.is_set_apart]
        apart = [each.name for each in found if each.is_set_apart]
        lines = [discover_text.found([each.name for each in open_ones], apart, len(self.labels))]
        if self.model:
            lines.append(
                discover_text.leant_on(self.model, [x.name for x in open_ones if x.is_leant_on])
            )
        return lines

    def maps(self, found: Sequence[Shortcut]) -> dict[str, list[dict[str, str]]]:
        found = found if self.paths else []
        maps = heat_maps(found, self.views, self.labels, self.viewer, self.paths)
        return {each.name: pictures for each, pictures in zip(found, maps, strict=True)}

    def to_html(self, found: Sequence[Shortcut], notes: Sequence[str], **parts: Any) -> str:
        files = Files(self.paths, self.viewer.size, self.viewer.window)
        galleries = [gallery(x, self.labels, files, self.seed) if self.paths else [] for x in found]
        return web.render(
            "discovery",
            target=self.schema.target,
            shortcuts=list(zip(found, galleries, strict=True)),
            sides=SIDES,
            notes=notes,
            warnings=[note for note in notes if level_of(note) is Level.WARNING],
            **parts,
        )
