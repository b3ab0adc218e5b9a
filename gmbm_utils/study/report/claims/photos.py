"""The claims about CelebA and COCO."""

from gmbm_utils.study import plan, variants
from gmbm_utils.study.report import published, trial
from gmbm_utils.study.report.claims.evidence import Claim, Claims, Evidence
from gmbm_utils.study.report.lines import Pair
from gmbm_utils.study.report.verdicts import MISSING, Finding, exceeds, fact, together
from gmbm_utils.study.results import DATA_ONLY

_MIN_SUPPORT = "maba_release_min_support"
# For each dataset: the paper's words on its accuracy and its MABA, and its other baselines.
_ON_EACH = {
    "CelebA": (
        "GMBM attains the best unbiased accuracies",
        "GMBM achieves the lowest Min-Support MABA mean",
        plan.PAPERS_BASELINES,
    ),
    "COCO": ("surpassing all baselines", "consistent bias suppression", plan.COCO_BASELINES),
}


def _on_photographs(e: Evidence, title: str, dataset: str) -> Claims:
    def judged(pairs: dict[str, Pair]) -> Finding:
        each = [pair.judged(e.results, variants.title(x), digits=2) for x, pair in pairs.items()]
        return trial.controlled(e.results, together(each))

    on_accuracy, on_maba, others = _ON_EACH[title]
    for rivals in (["erm"], ["badd"], others):
        test = f"On our {title}, over {', '.join(map(variants.title, rivals))}."
        main = f"{title}, {rivals[0]}" if len(rivals) == 1 else ""
        yield (
            Claim(on_accuracy, "section 5.1", test, main),
            judged({x: Pair("gmbm", x, dataset) for x in rivals}),
        )
    for words, place, metric in (
        (on_maba, "section 5.2, of MABA", _MIN_SUPPORT),
        ("GMBM consistently yields the lowest", "section 5.3, of SBA", "sba"),
    ):
        yield (
            Claim(words, place, f"On our {title}: each rival's less GMBM's."),
            judged({x: Pair(x, "gmbm", dataset, metric) for x in ("erm", "badd")}),
        )


def photographs(e: Evidence) -> Claims:
    faces = plan.celeba_of(e.results.profile)
    yield from _on_photographs(e, "CelebA", faces)
    yield from _on_photographs(e, "COCO", "coco")
    of_erm, of_gmbm = Pair("erm", "gmbm", "coco", _MIN_SUPPORT).scores(e.results)
    test = "By min-support MABA on our COCO. The gain is half of ERM's, less GMBM's."
    yield (
        Claim("halve multi-attribute bias amplification", "abstract", test),
        trial.controlled(e.results, exceeds("gain", of_erm / 2, of_gmbm, digits=2)),
    )
    custom, original = (
        e.results.values(faces, None, "erm", f"shift_maba:{test}")
        for test in ("custom", "original")
    )
    yield (
        Claim(
            "the MABA metric's sensitivity to distributional shifts",
            "supplement, section 8",
            "On our CelebA, rebalancing the test set raises it.",
        ),
        exceeds("rise", custom, original),
    )
    chi2 = e.results.family("celeba", None, DATA_ONLY, "chi2")
    tests = zip(("original", "custom"), published.TABLES["s9"]["chi2"], strict=True)
    matches = [fact(round(chi2[t], 4) == x, f"{t}: {chi2[t]:.4f}") for t, x in tests if chi2]
    yield (
        Claim("3.3408, 9937.6706", "χ² in Table S9", "From CelebA's whole attribute table."),
        together(matches or [MISSING]),
    )


def misprints(e: Evidence) -> Claims:
    sizes = e.results.family("celeba", None, DATA_ONLY, "group_size")
    shares = []
    for (sex, attribute), printed in published.CELEBA_SHARES.items() if sizes else ():
        groups = {group: n for group, n in sizes.items() if group[0] == str(int(sex == "men"))}
        wearing = sum(n for group, n in groups.items() if group[1 + (attribute == "makeup")] == "1")
        share = 100 * wearing / sum(groups.values())
        shares.append(fact(abs(share - printed) < 1, f"{sex}, {attribute}: {share:.2f}%"))
    yield (
        Claim(
            "80.6% of females wear lipstick, while only 19.4% of males do",
            "supplement, section 1.2",
            "Likewise 66.3% and 33.7% for makeup; counted in the attribute table.",
        ),
        together(shares or [MISSING]),
    )
