"""`auto`, which is ours: train the cheap methods, and keep the one whose worst groups do best."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F

from gmbm_utils.engine.core.dataset import Split
from gmbm_utils.engine.core.progress import Progress
from gmbm_utils.engine.core.settings import DINOV2
from gmbm_utils.engine.framework.base import Method, Solved
from gmbm_utils.engine.framework.heads import FOLDS, Head, Objective, linear_classifier, solve_heads
from gmbm_utils.engine.framework.pipelines import Setup
from gmbm_utils.engine.framework.priors import group_weights, joint_posterior
from gmbm_utils.engine.framework.registry import METHODS, register_method
from gmbm_utils.engine.framework.selection import GroupScorer, margins
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.methods.dfr import DFR, reweighted_head
from gmbm_utils.engine.methods.groups import ERM, GroupWeights, LogitAdjustment
from gmbm_utils.engine.networks.classifier import Classifier
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.errors import InputError

DROPPED = "one fold, behind"
_ON_VECTORS = ("erm", "group-weights", "logit-adjustment", "dfr", "gmbm")
_ON_PIXELS = ("erm", "group-weights", "logit-adjustment", "gmbm", "gmbm-plus")
_L2 = (0.3, 0.1, 0.03, 0.01, 0.003, 0.001)  # strongest first, since a tie goes to the earlier
# A head that can fit its few conflicting rows by heart needs more than the whole prior.
_PRIOR_STRENGTHS = (1.0, 1.2, 1.4)
_TIE = 0.25  # points
_DFR_ROWS = 800
_MOST_ROWS_FOR_GMBM = 2000  # on vectors, it takes half the time and has led on no benchmark
_MANY_CLASSES = 50  # past which every head is slow, so few are tried
# On this many rows, scores this close cannot be told apart. The gap shrinks with their root.
_CLOSE_ON, _CLOSE = 400, 4.0
_ENOUGH_TO_KEEP_ERM = 30  # rows in the smallest group


@dataclass(frozen=True)
class _Candidate:
    kind: type[Method]
    l2: float | None = None  # set for the heads that are solved together
    strength: float = 0.0

    def setting(self) -> str:
        parts = [self.l2 and f"L2 {self.l2:g}", self.strength and f"prior × {self.strength:g}"]
        return ", ".join(part for part in parts if part)

    @property
    def is_head(self) -> bool:
        return bool(self.l2) or self.kind is DFR


_Logits = dict[_Candidate, np.ndarray]


def _grid(classes: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The L2 weights and the prior's strengths."""
    return ((0.1, 0.01), (1.0,)) if classes > _MANY_CLASSES else (_L2, _PRIOR_STRENGTHS)


def _scores(logits: _Logits, rows: Split) -> dict[_Candidate, float]:
    scorer = GroupScorer(rows)
    return {each: scorer.score(margins(z, rows.labels)) for each, z in logits.items()}


def _best(scores: dict[_Candidate, float], among: Iterable[_Candidate]) -> _Candidate:
    among = list(among)
    return next(each for each in among if scores[each] >= max(scores[x] for x in among) - _TIE)


def _finalists(scores: dict[_Candidate, float]) -> list[_Candidate]:
    kinds = dict.fromkeys(each.kind for each in scores)
    return [_best(scores, (each for each in scores if each.kind is kind)) for kind in kinds]


@register_method("auto", "Auto")
class Auto(Solved):
    """Every candidate is scored on rows that it did not train on. The winner then trains on all.

    Linear heads that score too nearly alike to choose among are averaged.
    """

    @dataclass(frozen=True)
    class Options(Method.Options):
        candidates: Literal[
            "all", "linear", "erm", "group-weights", "logit-adjustment", "dfr", "gmbm", "gmbm-plus"
        ] = "all"

    options: Options
    version = 1
    default_backbone = DINOV2
    reads_validation = True
    holds_out = True
    relative_cost = 5.0

    @classmethod
    def unused(cls, spec: RunSpec) -> tuple[str, ...]:
        has_steps = spec.options["candidates"] in ("all", "gmbm", "gmbm-plus")
        return () if has_steps else super().unused(spec)

    @classmethod
    def heads(cls, spec: RunSpec, classes: int) -> float:
        l2s, strengths = _grid(classes)
        each = 1 if spec.options["candidates"] == "erm" else 1 + len(strengths) + (len(l2s) > 2)
        return (FOLDS - 1) * each * len(l2s) + 2

    def solve(self, feed: Feed) -> float:
        rows, logits, dropped = self._held_out(self._candidates(), feed)
        scores = _scores(logits, rows)
        smallest = int(GroupScorer(rows).sizes.min())
        chosen = self._chosen(scores, len(rows), smallest)
        # Each head counts alike, however sure of itself it is.
        shares = np.array(
            [1 / max((logits[x] - logits[x].mean(1, keepdims=True)).std(), 1e-3) for x in chosen]
        )
        shares /= shares.sum()
        classifiers = self._train(chosen, self.context.dataset.train, feed)
        self.classifier = classifiers[0]
        if len(chosen) > 1:
            heads = [x.head.state_dict() for x in classifiers]
            mean = {
                k: sum(float(s) * x[k] for s, x in zip(shares, heads, strict=True))
                for k in heads[0]
            }
            self.classifier.head.load_state_dict(mean)
        held_out = np.tensordot(shares, [logits[each] for each in chosen], 1)
        self.held_out = held_out, rows.labels
        self.findings |= {
            "chosen": chosen[0].kind.name,
            "averaged": list(dict.fromkeys(each.kind.name for each in chosen)),
            "adjusted": any(each.kind is not ERM for each in chosen),
            "validation_rows": len(rows),
            "smallest_group": smallest,
            "candidates": [_entry(x, scores[x], logits[x], rows) for x in _finalists(scores)]
            + dropped,
        }
        return float(F.cross_entropy(torch.from_numpy(held_out), torch.from_numpy(rows.labels)))

    def _chosen(
        self, scores: dict[_Candidate, float], rows: int, smallest: int
    ) -> list[_Candidate]:
        """The winner, and after it the heads that validation cannot tell from it."""
        best = _best(scores, _finalists(scores))
        if self.options.candidates not in ("all", "linear") or (
            best.kind is ERM and smallest >= _ENOUGH_TO_KEEP_ERM
        ):
            return [best]
        least = max(scores.values()) - _CLOSE * min(_CLOSE_ON / rows, 2) ** 0.5
        close = sorted((x for x in scores if scores[x] >= least), key=lambda x: x != best)
        # A network cannot be averaged, so there the steadiest method stands for the close ones.
        return (
            [x for x in close if x.is_head]
            or [x for x in close if x.kind is LogitAdjustment]
            or [best]
        )

    def _candidates(self) -> list[_Candidate]:
        on_vectors = self.context.spec.network.reads_vectors
        names: tuple[str, ...] = _ON_VECTORS if on_vectors else _ON_PIXELS
        is_large = on_vectors and len(self.context.dataset.train) > _MOST_ROWS_FOR_GMBM
        if self.options.candidates not in ("all", "linear"):
            names = (self.options.candidates,)
        elif on_vectors and self.classes > _MANY_CLASSES:
            names = (ERM.name, LogitAdjustment.name)
        elif self.options.candidates == "linear" or is_large:
            names = tuple(name for name in names if not name.startswith("gmbm"))
        l2s, strengths = _grid(self.classes)
        candidates = []
        for kind in (METHODS[name] for name in names):
            if on_vectors and kind in (ERM, GroupWeights):
                candidates += [_Candidate(kind, l2) for l2 in l2s]
            elif on_vectors and kind is LogitAdjustment:
                candidates += [_Candidate(kind, l2, s) for l2 in l2s for s in strengths]
            else:
                candidates.append(_Candidate(kind))
        return candidates

    def _held_out(
        self, candidates: list[_Candidate], feed: Feed
    ) -> tuple[Split, _Logits, list[dict[str, Any]]]:
        """Validation rows in order, each candidate's logits on them, and those dropped.

        They are folds of the training rows, which keeps every rare row in play, and any validation
        rows of the dataset. A network is slow, so it gets more than one fold only if it leads.
        """
        spec, dataset = self.context.spec, self.context.dataset
        every = dataset.train.joined(dataset.validation) if dataset.validation else dataset.train
        folds = every.folds(FOLDS, spec.seed)
        if not folds.any():
            raise InputError("The training rows are all one subject's, so none can be held out.")
        scored, dropped = [], []
        parts: dict[_Candidate, list[np.ndarray]] = {each: [] for each in candidates}
        used = np.unique(folds)[: FOLDS if spec.network.reads_vectors else 1]
        progress = Progress("Folds of the choice", len(used))
        for fold in used:
            scored.append(np.flatnonzero(folds == fold))
            rows = every.take(scored[-1])
            inside = dataset.train.take(folds[: len(dataset.train)] != fold)
            classifiers = self._train(list(parts), inside, feed)
            with torch.no_grad():
                batches = [
                    torch.stack([c(x) for c in classifiers]).cpu() for x in feed.in_order(rows)
                ]
            logits = dict(zip(parts, torch.cat(batches, dim=1).numpy(), strict=True))
            for each, z in logits.items():
                parts[each].append(z)
            if fold == 0 and any(each.is_head for each in parts):
                scores = _scores(logits, rows)
                for each in [x for x in parts if not x.is_head and x != _best(scores, scores)]:
                    dropped.append(
                        _entry(each, scores[each], logits[each], rows) | {"setting": DROPPED}
                    )
                    del parts[each]
            progress.update()
        order = np.concatenate(scored).argsort()
        joined = {each: np.concatenate(z)[order] for each, z in parts.items()}
        return every.take(np.concatenate(scored)[order]), joined, dropped

    def _train(self, candidates: list[_Candidate], rows: Split, feed: Feed) -> list[Classifier]:
        """Fit each candidate on some rows."""
        spec = self.context.spec
        heads: dict[_Candidate, Head] = {}
        if spec.network.reads_vectors:
            vectors = feed.vectors(rows)
            if convex := [c for c in candidates if c.l2]:
                solved = solve_heads(
                    vectors, rows.labels, self.classes, self._objectives(convex, rows)
                )
                heads = dict(zip(convex, solved, strict=True))
            if (dfr := _Candidate(DFR)) in candidates:
                heads[dfr] = reweighted_head(vectors, rows, self.classes, spec.seed, 10, _DFR_ROWS)
        setup = Setup(spec.using(ERM.name), min(3, spec.recipe.epochs)).for_own_images()
        dataset = replace(self.context.dataset, train=rows, validation=None)
        return [
            linear_classifier(spec.network, heads[c]).to(feed.device)
            if c in heads
            else self.fit(setup.build(c.kind.name), dataset).classifier
            for c in candidates
        ]

    def _objectives(self, candidates: list[_Candidate], rows: Split) -> list[Objective]:
        """Give each linear candidate its L2 weight, its prior and its rows' weights."""
        prior = torch.from_numpy(np.log(joint_posterior(rows, self.classes))).float()
        weights = group_weights(rows)
        return [
            Objective(
                c.l2 or 0.0,
                c.strength * prior if c.strength else None,
                weights if c.kind is GroupWeights else None,
            )
            for c in candidates
        ]


def _entry(candidate: _Candidate, score: float, logits: np.ndarray, rows: Split) -> dict[str, Any]:
    """Describe a candidate and its validation scores, for the run's record."""
    return {
        "method": candidate.kind.name,
        "setting": candidate.setting(),
        "score": round(score, 2),
        "accuracy": round(100 * float(np.mean(logits.argmax(1) == rows.labels)), 2),
    }
