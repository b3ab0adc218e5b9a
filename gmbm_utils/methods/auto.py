"""`auto`, which is ours: train the cheap methods, and keep the one whose worst groups do best."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F

from gmbm_utils.core.dataset import Split, stratified_folds
from gmbm_utils.core.settings import DINOV2
from gmbm_utils.framework.base import Method, Solved
from gmbm_utils.framework.heads import FOLDS, Head, Objective, linear_classifier, solve_heads
from gmbm_utils.framework.pipelines import Setup
from gmbm_utils.framework.priors import group_weights, joint_posterior
from gmbm_utils.framework.registry import register_method
from gmbm_utils.framework.selection import GroupScorer, margins
from gmbm_utils.methods.abil import ABIL
from gmbm_utils.methods.dfr import reweighted_head
from gmbm_utils.methods.encoders import PretrainEncoders
from gmbm_utils.methods.erm import ERM
from gmbm_utils.methods.group_weights import GroupWeights
from gmbm_utils.methods.gsft import GSFT
from gmbm_utils.methods.logit_adjustment import LogitAdjustment
from gmbm_utils.methods.plus import GMBMPlus
from gmbm_utils.models.classifier import Classifier
from gmbm_utils.models.feed import Feed

_ON_VECTORS = ("erm", "group-weights", "logit-adjustment", "dfr", "gmbm")
_ON_PIXELS = ("erm", "group-weights", "logit-adjustment", "gmbm", "gmbm-plus")
_L2 = (0.3, 0.1, 0.03, 0.01, 0.003, 0.001)  # strongest first, since a tie goes to the earlier
# A head that can fit its few conflicting rows by heart needs more than the whole prior.
_PRIOR_STRENGTHS = (1.0, 1.2, 1.4)
_TIE = 0.25  # points
_DFR_ROWS = 800


@dataclass(frozen=True)
class _Candidate:
    method: str
    l2: float | None = None  # set for the heads that are solved together
    strength: float = 0.0

    def setting(self) -> str:
        parts = [self.l2 and f"L2 {self.l2:g}", self.strength and f"prior × {self.strength:g}"]
        return ", ".join(part for part in parts if part)


@register_method("auto", "Auto")
class Auto(Solved):
    """Every candidate is scored on rows that it did not train on. The winner then trains on all."""

    @dataclass(frozen=True)
    class Options(Method.Options):
        candidates: Literal[
            "all", "erm", "group-weights", "logit-adjustment", "dfr", "gmbm", "gmbm-plus"
        ] = "all"

    options: Options
    uses = (ERM, GroupWeights, LogitAdjustment, PretrainEncoders, ABIL, GSFT, GMBMPlus)
    default_backbone = DINOV2
    reads_validation = True
    relative_cost = 8.0

    def solve(self, feed: Feed) -> float:
        candidates = self._candidates()
        rows, logits = self._held_out(candidates, feed)
        scorer = GroupScorer(rows)
        scores = {
            c: scorer.score(margins(z, rows.labels))
            for c, z in zip(candidates, logits, strict=True)
        }

        def best(among: list[_Candidate]) -> _Candidate:
            return next(c for c in among if scores[c] >= max(map(scores.__getitem__, among)) - _TIE)

        methods = dict.fromkeys(candidate.method for candidate in candidates)
        finalists = [best([c for c in candidates if c.method == method]) for method in methods]
        chosen = best(finalists)
        self.findings |= {
            "chosen": chosen.method,
            "validation_rows": len(rows),
            "smallest_group": int(scorer.sizes.min()),
            "candidates": [
                {
                    "method": c.method,
                    "setting": c.setting(),
                    "score": round(scores[c], 2),
                    "accuracy": round(
                        100 * np.mean(logits[candidates.index(c)].argmax(1) == rows.labels), 2
                    ),
                }
                for c in finalists
            ],
        }
        (self.classifier,) = self._trained([chosen], self.context.dataset.train, feed)
        held_out = torch.from_numpy(logits[candidates.index(chosen)])
        return float(F.cross_entropy(held_out, torch.from_numpy(rows.labels)))

    def _candidates(self) -> list[_Candidate]:
        on_vectors = self.context.spec.network.reads_vectors
        methods: tuple[str, ...] = _ON_VECTORS if on_vectors else _ON_PIXELS
        if self.options.candidates != "all":
            methods = (self.options.candidates,)
        candidates = []
        for method in methods:
            if on_vectors and method in ("erm", "group-weights"):
                candidates += [_Candidate(method, l2) for l2 in _L2]
            elif on_vectors and method == "logit-adjustment":
                candidates += [_Candidate(method, l2, s) for l2 in _L2 for s in _PRIOR_STRENGTHS]
            else:
                candidates.append(_Candidate(method))
        return candidates

    def _held_out(self, candidates: list[_Candidate], feed: Feed) -> tuple[Split, np.ndarray]:
        """Validation rows, and each candidate's logits on them.

        They are folds of the training rows, which keeps every rare row in play, and any validation
        rows of the dataset. Where a candidate takes long to train, there is one fold.
        """
        spec, dataset = self.context.spec, self.context.dataset
        every = dataset.train.joined(dataset.validation) if dataset.validation else dataset.train
        folds = stratified_folds(every.groups(), FOLDS, spec.seed)
        scored, logits = [], []
        for fold in range(FOLDS if spec.network.reads_vectors else 1):
            scored.append(np.flatnonzero(folds == fold))
            inside = dataset.train.take(folds[: len(dataset.train)] != fold)
            classifiers = self._trained(candidates, inside, feed)
            with torch.no_grad():
                for inputs in feed.in_order(every.take(scored[-1])):
                    logits.append(torch.stack([c(inputs) for c in classifiers]).cpu())
        return every.take(np.concatenate(scored)), torch.cat(logits, dim=1).numpy()

    def _trained(self, candidates: list[_Candidate], rows: Split, feed: Feed) -> list[Classifier]:
        spec = self.context.spec
        heads: dict[_Candidate, Head] = {}
        if spec.network.reads_vectors:
            vectors = feed.vectors(rows)
            if convex := [c for c in candidates if c.l2]:
                solved = solve_heads(
                    vectors, rows.labels, self.classes, self._objectives(convex, rows)
                )
                heads = dict(zip(convex, solved, strict=True))
            if (dfr := _Candidate("dfr")) in candidates:
                heads[dfr] = reweighted_head(vectors, rows, self.classes, spec.seed, 10, _DFR_ROWS)
        setup = Setup(spec.using(ERM.name), min(3, spec.recipe.epochs)).for_own_images()
        dataset = replace(self.context.dataset, train=rows, validation=None)
        return [
            linear_classifier(spec.network, heads[c]).to(feed.device)
            if c in heads
            else self.fit(setup.build(c.method), dataset).classifier
            for c in candidates
        ]

    def _objectives(self, candidates: list[_Candidate], rows: Split) -> list[Objective]:
        prior = torch.from_numpy(np.log(joint_posterior(rows, self.classes))).float()
        weights = group_weights(rows)
        return [
            Objective(
                c.l2 or 0.0,
                c.strength * prior if c.strength else None,
                weights if c.method == "group-weights" else None,
            )
            for c in candidates
        ]
