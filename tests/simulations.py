"""Audits where the truth is known. `python tests/simulations.py` prints the docs' figures."""

import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from gmbm_utils import audit, repair
from gmbm_utils.engine.core.dataset import Schema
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
    """The share of audits of two equal models with any finding, fall, gain or overall change."""
    rng, alarms = np.random.default_rng(seed), 0
    for _ in range(trials):
        old, new = world.models(rng, 2)
        compared = Comparison(old, new)
        alarms += bool(new.findings) or compared.decision not in ("alike", "undecided")
    return alarms / trials


def named(world, trials, seed=0):
    """The share of audits that list the first group among their differences."""
    rng, hits = np.random.default_rng(seed), 0
    for _ in range(trials):
        (model,) = world.models(rng)
        groups = [model.identity(x.group) for each in model.findings for x in (each, *each.members)]
        hits += any((x.get("label"), x.get("values")) == ("0", {"site": "0"}) for x in groups)
    return hits / trials


def coverage(world, trials, seed=0):
    """Of the intervals of the lowest group, of the worst as seen, and of two means over groups."""
    rng, hits = np.random.default_rng(seed), []
    truth = 100 * world.accuracy
    for _ in range(trials):
        old, new = world.models(rng, 2)
        worst = new.cell_facts(new.judged.iloc[0], len(new.ranked))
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


def helped_given_gain(trials, before=0.5, after=0.8, usual=(0.97, 0.9)):
    """The share of "helped", of 1,000 rows. 50 conflict, and the `usual` ones pay a price."""
    rng, helped = np.random.default_rng(0), 0
    labels, conflicts = np.arange(1000) % 2, np.arange(1000) < 50
    schema = Schema("y", ("0", "1"), ("mark",), (("0", "1"),))
    for _ in range(trials):
        shared, models = rng.normal(size=1000), []
        for truth in np.where(conflicts, [[before], [after]], np.c_[list(usual)]):
            is_wrong = ndtr(0.8 * shared + 0.6 * rng.normal(size=1000)) > truth
            outcomes = Outcomes(labels, labels ^ is_wrong, (labels ^ conflicts)[:, None], 2)
            models.append(ModelScores(schema, outcomes))
        helped += Comparison(*models).evidence(is_skewed_alike=True)["outcome"] == "helped"
    return helped / trials


def repaired(seed, lean):
    """A whole repair of such rows. With a `lean` of 1, about 30 points are there to gain."""
    import torch

    rng = np.random.default_rng(seed)
    labels, conflicts = np.arange(1000) % 2, np.arange(1000) < 50
    x = rng.normal(size=(1000, 1, 16)).astype("f")
    x[:, 0, :2] += np.c_[2.5 * (labels - 0.5), 8 * ((labels ^ conflicts) - 0.5)]
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2, bias=False))
    model[1].weight.data.zero_()[1, :2] = torch.tensor([1, 0.29 * lean])
    return repair(model, (x, labels), labels ^ conflicts, backbone=None, seed=seed)


@dataclass(frozen=True)
class Shape:
    """Classes differ in size and difficulty, but within a class no attribute matters."""

    classes: int
    values: tuple[int, ...]  # of each attribute
    rows: int
    repeats: int = 1  # rows of a subject, on average
    has_lists: bool = False  # several labels in a cell

    @classmethod
    def drawn(cls, rng):
        has_lists = rng.random() < 0.15
        classes = round(2 * (5 if has_lists else 100) ** rng.random())
        values = tuple(rng.integers(2, 6, rng.integers(1, 5)))
        return cls(
            classes, values, round(200 * 15 ** rng.random()), rng.choice([1, 1, 5]), has_lists
        )

    def table(self, rng, accuracy=None):
        """With two truly equal models, `old` and `new`. `accuracy` replaces the classes' own."""
        who = np.sort(rng.integers(self.rows // self.repeats, size=self.rows))
        who = who if self.repeats > 1 else np.arange(self.rows)
        y = rng.choice(self.classes, self.rows, p=rng.dirichlet([1] * self.classes))
        table = pd.DataFrame({"who": who, "y": y[who]})
        for j, count in enumerate(self.values):
            # The first goes with the class, as a shortcut does.
            values = np.where(
                rng.random(self.rows) < 0.6 * (j == 0),
                y % count,
                rng.integers(count, size=self.rows),
            )
            table[f"a{j}"] = np.char.add("v", values.astype(str))[who]
        width = self.classes if self.has_lists else 1
        truth = (
            rng.beta(6, 1.2, (self.classes, 2))
            if accuracy is None
            else np.full((self.classes, 2), accuracy)
        )
        has = rng.random((self.rows, width))[who] < 0.3
        chances = truth[np.arange(width), 1 * has] if self.has_lists else truth[y[who], :1]
        for name in ("old", "new"):
            luck = 0.7 * rng.normal(size=has.shape)[who] + 0.51**0.5 * rng.normal(size=has.shape)
            is_wrong = ndtr(luck) > chances
            table[name] = (
                _lists(has ^ is_wrong)
                if self.has_lists
                else (y[who] + is_wrong[:, 0]) % self.classes
            )
        return table.assign(y=_lists(has)) if self.has_lists else table

    def audit(self, table, **options):
        options |= {"subject": "who", "separator": ";" if self.has_lists else None}
        return audit(table, "y", ["old", "new"], [x for x in table if x[0] == "a"], **options)


def _lists(has):
    return [";".join(f"l{k}" for k in np.flatnonzero(row)) for row in has]


def over_shapes(trials, seed=0):
    """The shares with a false difference, a false decision, and a wrong pass of either gate."""
    rng, wrong = np.random.default_rng(seed), []
    for _ in range(trials):
        shape = Shape.drawn(rng)
        alike = shape.audit(shape.table(rng))
        blamed = [x for x in alike.main.findings if x.group.grouping.attributes]
        decision = Comparison(*alike.scored.values()).decision
        # One group lies just beyond the limit, and all the others are flawless.
        table = shape.table(rng, 1.0)
        group = (table["y"] == table["y"][0]) & (table["a0"] == table["a0"][0])
        is_wrong = group & (rng.random(len(table))[table["who"]] < 0.31)
        if shape.has_lists:
            is_wrong = (table["a0"] == table["a0"][0]) & (
                rng.random(len(table))[table["who"]] < 0.31
            )
            table["new"] = table["new"].mask(is_wrong, "")
        else:
            table["new"] = table["new"].mask(is_wrong, (table["y"] + 1) % shape.classes)
        gates = [
            shape.audit(table, **rule).gate["verdict"] for rule in ({"floor": 0.7}, {"margin": 0.3})
        ]
        wrong.append(
            [bool(blamed), decision not in ("alike", "undecided"), *(x == "pass" for x in gates)]
        )
    return np.mean(wrong, axis=0)


def replacements(trials, seed=0):
    """The shares with reports that disagree, and with "can replace" after a fall and after gains.

    In a fall, one group of 30 rows or more loses 15 points, and the rest gain 10.
    """
    rng, found = np.random.default_rng(seed), []
    for trial in range(2 * trials):
        has_fall = trial % 2
        counts = [rng.integers(2, 5), *rng.integers(2, 4, rng.integers(1, 3))]
        cells = np.array(list(np.ndindex(*counts)))
        sizes = np.geomspace(30, 400, 50).astype(int) if has_fall else [300]
        group = np.arange(len(cells)).repeat(rng.choice(sizes, len(cells)))
        names = [f"a{j}" for j in range(len(counts) - 1)]
        table = pd.DataFrame(cells[group], columns=["y", *names])
        before = rng.uniform(0.6, 0.88, len(cells))[group]
        after = before + np.where(has_fall & (group == rng.integers(len(cells))), -0.15, 0.1)
        shared, likeness = rng.normal(size=len(table)), rng.uniform(0, 0.95)
        luck = likeness * shared + (1 - likeness**2) ** 0.5 * rng.normal(size=len(table))
        table["old"] = (table["y"] + (ndtr(shared) > before)) % counts[0]
        table["new"] = (table["y"] + (ndtr(luck) > after)) % counts[0]
        train = table[(table["y"] % 2 == table["a0"] % 2) | (rng.random(len(table)) < 0.1)]
        plain, trained = (
            audit(table, "y", ["old", "new"], names, **more) for more in ({}, {"train": train})
        )
        said, evidence = plain.comparisons["new"], trained.against_first["new"].evidence(False)
        agree = (
            plain.findings()[0] == trained.findings()[0]
            and evidence["decision"] == said["decision"]
            and evidence["accuracy"] == said["overall"]["accuracy"]
        )
        found.append([not agree, said["can_replace"]])
    disagree, replaced = np.transpose(found)
    return disagree.mean(), replaced[1::2].mean(), replaced[::2].mean()


if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 1000
    print("Replacements:", replacements(trials), flush=True)
    print("Over shapes:", over_shapes(trials), flush=True)
    print("Helped:", helped_given_gain(trials), helped_given_gain(trials, 0.9, 0.9, (0.9, 0.9)))
    for lean in (1, 0):
        found = [repaired(seed, lean) for seed in range(trials // 10)]
        gain = np.mean([x.evidence["conflicts"]["change"] for x in found])
        print("Whole repairs:", gain, Counter(x.outcome for x in found), flush=True)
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
