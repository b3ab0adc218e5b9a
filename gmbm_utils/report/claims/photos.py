"""The claims about CelebA and COCO."""

from gmbm_utils.paper.plan import BASELINES
from gmbm_utils.paper.results import DATA_ONLY
from gmbm_utils.report import published
from gmbm_utils.report.claims.evidence import Claims, Evidence
from gmbm_utils.report.grid import DATASET_TITLES
from gmbm_utils.report.verdicts import MISSING, exceeds, fact, together


def photographs(e: Evidence) -> Claims:
    for dataset, accuracy_table, maba_table in (("celeba", 4, 7), ("coco", 5, 8)):
        name, main = DATASET_TITLES[dataset], ("erm", "badd")
        for metric in ("unbiased", "conflicting"):
            rivals = (*main, *BASELINES)
            yield (
                f"GMBM has the best {metric} accuracy on {name} (Table {accuracy_table}).",
                e.on_photos(dataset, metric, rivals),
            )
        yield (
            f"GMBM has the lowest min-support MABA on {name} (Table {maba_table}).",
            e.on_photos(dataset, "maba_release_min_support", main, -1),
        )
        yield f"GMBM has the lowest SBA on {name} (Table 9).", e.on_photos(dataset, "sba", main, -1)
    custom, original = (
        e.results.values("celeba", None, "erm", f"shift_maba:{test}")
        for test in ("custom", "original")
    )
    yield (
        "Rebalancing CelebA's test set inflates MABA (Table S10).",
        e.capped("celeba", exceeds("rise", custom, original)),
    )
    yield from _attribute_table(e)


def _attribute_table(e: Evidence) -> Claims:
    sizes = e.results.family("celeba", None, DATA_ONLY, "group_size")
    shares = []
    for (sex, attribute), printed in published.CELEBA_SHARES.items() if sizes else ():
        groups = {group: n for group, n in sizes.items() if group[0] == str(int(sex == "men"))}
        wearing = sum(n for group, n in groups.items() if group[1 + (attribute == "makeup")] == "1")
        share = 100 * wearing / sum(groups.values())
        shares.append(fact(abs(share - printed) < 1, f"{sex}, {attribute}: {share:.2f}%"))
    yield (
        "In CelebA, 80.6% of women wear lipstick and 66.3% heavy makeup (supplement, 1.2).",
        together(shares[:2] or [MISSING]),
    )
    yield (
        "In CelebA, 19.4% of men wear lipstick and 33.7% heavy makeup (supplement, 1.2).",
        together(shares[2:] or [MISSING]),
    )
    chi2 = e.results.family("celeba", None, DATA_ONLY, "chi2")
    matches = [
        fact(round(chi2[test], 4) == printed, f"{test}: {chi2[test]:.4f}")
        for test, printed in zip(
            ("original", "custom"), published.TABLES["s9"]["chi2"], strict=True
        )
        if chi2
    ]
    yield (
        "The two test sets have χ² of 3.3408 and 9937.6706 (Table S9).",
        together(matches or [MISSING]),
    )
