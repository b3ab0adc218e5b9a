"""Audits where the truth is known. `python tests/simulations.py` prints docs/metrics.md's table."""

import sys
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from gmbm_utils.core.dataset import Schema
from gmbm_utils.metrics import Outcomes
from gmbm_utils.tools.audit import uncertainty
from gmbm_utils.tools.audit.comparison import Comparison
from gmbm_utils.tools.audit.model_scores import ModelScores
from gmbm_utils.tools.audit.uncertainty import Groups


@dataclass(frozen=True)
class World:
    """Groups of a class and a site. Where subjects repeat, `likeness` of a row's luck is theirs."""

    sizes: tuple[int, ...]  # the subjects of each group
    accuracy: float = 0.85
    classes: int = 2
    repeats: int = 1
    likeness: float = 0.0
    first_group: float | None = None  # its accuracy, if it differs
    first_class: float | None = None

    def models(self, rng, count=1):
        group = np.arange(len(self.sizes)).repeat(self.sizes)
        subjects = np.arange(len(group)).repeat(rng.integers(1, 2 * self.repeats, len(group)))
        site, label = np.divmod(group[subjects], self.classes)
        truth = np.where(label == 0, self.first_class or self.accuracy, self.accuracy)
        truth[group[subjects] == 0] = self.first_group or truth[0]
        classes = max(self.classes, 2)
        names = tuple(map(str, range(max(classes, site.max() + 1))))
        schema = Schema("y", names[:classes], ("site",), (names[: site.max() + 1],))
        for _ in range(count):
            luck = self.likeness**0.5 * rng.normal(size=len(group))[subjects]
            luck += (1 - self.likeness) ** 0.5 * rng.normal(size=len(subjects))
            said = np.where(luck < ndtri(truth), label, (label + 1) % classes)
            outcomes = Outcomes(label, said, site[:, None], classes)
            yield ModelScores(schema, outcomes, subjects if self.repeats > 1 else None)


_UNEQUAL = tuple(np.geomspace(2, 600, 40).astype(int)[np.random.default_rng(0).permutation(40)])
ALIKE = {
    "2 groups of 500": World((500, 500), classes=1),
    "28 groups of 30": World((30,) * 28),
    "200 groups of 20": World((20,) * 200, 0.9),
    "40 groups of 2 to 600": World(_UNEQUAL, 0.95),
    "10 classes, 20 groups of 30": World((30,) * 20, 0.9, classes=10),
    "28 groups of 6 subjects": World((6,) * 28, repeats=5, likeness=0.5),
    "200 groups of 3 subjects": World((3,) * 200, 0.95, repeats=8, likeness=0.95),
    "8 groups of 40 subjects": World((40,) * 8, repeats=5, likeness=0.8),
}
ONE_WEAK = {
    f"{classes} classes": World((30,) * 20, 0.9, classes, first_group=0.5) for classes in (2, 4, 10)
}


def false_alarms(world, trials, seed=0):
    """The share of audits of two equal models with any finding, fall or overall change."""
    rng, alarms = np.random.default_rng(seed), 0
    for _ in range(trials):
        old, new = world.models(rng, 2)
        compared = Comparison(old, new)
        alarms += bool(new.findings or compared.falls or compared.direction)
    return alarms / trials


def named(world, trials, seed=0):
    """The share of audits that list the first group among their differences."""
    rng, hits = np.random.default_rng(seed), 0
    for _ in range(trials):
        (model,) = world.models(rng)
        groups = [model.identity(x) for each in model.findings for x in (each, *each.members)]
        hits += any((x.get("label"), x.get("values")) == ("0", {"site": "0"}) for x in groups)
    return hits / trials


def coverage(world, trials, seed=0):
    """Of the intervals of the lowest group, of the worst as seen, and of two means over groups."""
    rng, hits = np.random.default_rng(seed), []
    truth = 100 * world.accuracy
    for _ in range(trials):
        old, new = world.models(rng, 2)
        worst = new.described(new.judged.iloc[0], len(new.ranked))
        mean = new.outcomes.attribute(0) | new._means(0)
        gains = new.correct.astype(int) - old.correct
        change, half = uncertainty.mean_of_groups(gains, new.grouping([0])[1])
        ends = [
            new.lowest(),
            (worst["low"], worst["high"]),
            (mean["unbiased_low"], mean["unbiased_high"]),
        ]
        hits.append([*(low <= truth <= high for low, high in ends), abs(change) <= half])
    return np.mean(hits, axis=0)


def auroc_coverage(positives, area, trials, negatives=200):
    """Among the intervals that are given, and the share that is."""
    size = positives + negatives
    positive = np.tile(np.arange(size) < positives, trials)
    scores = np.random.default_rng(0).normal(size=len(positive)) + 2**0.5 * ndtri(area) * positive
    groups = Groups(np.arange(trials).repeat(size), trials)
    found = uncertainty.auroc(positive, scores.argsort().argsort(), groups).dropna()
    covered = (found["low"] <= 100 * area) & (100 * area <= found["high"])
    return covered.mean() if len(found) else 1.0, len(found) / trials


def paired_coverage(subjects, repeats, trials, likeness=0.6):
    """Of a share's interval and of its change's, from 90% to 80%."""
    rng = np.random.default_rng(0)
    ids = np.arange(trials * subjects).repeat(repeats)
    groups = Groups(ids // subjects, trials, ids if repeats > 1 else None)

    def luck():
        own = (1 - likeness) ** 0.5 * rng.normal(size=len(ids))
        return likeness**0.5 * rng.normal(size=trials * subjects)[ids] + own

    shared = luck()
    before, after = ndtr(shared) < 0.9, ndtr(0.8 * shared + 0.6 * luck()) < 0.8
    frames = {
        90: uncertainty.share(before, groups),
        -10: uncertainty.paired_change(before, after, groups),
    }
    return [((x["low"] <= truth) & (truth <= x["high"])).mean() for truth, x in frames.items()]


if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 1000
    for name, world in ALIKE.items():
        shares = [false_alarms(world, trials), *coverage(world, trials)]
        print(f"| {name} |", *(f"{100 * x:.1f} |" for x in shares), flush=True)
    print({name: named(world, trials) for name, world in ONE_WEAK.items()})
    for area in (0.6, 0.76, 0.9, 0.98):
        print(
            area,
            {n: round(float(auroc_coverage(n, area, 4000)[0]), 3) for n in (2, 5, 10, 30, 100)},
        )
    for repeats in (1, 5):
        print(
            repeats,
            {n: np.round(paired_coverage(n, repeats, 4000), 3) for n in (2, 5, 10, 30, 100)},
        )
