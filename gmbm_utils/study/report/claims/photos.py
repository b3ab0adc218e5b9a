"""The claims about CelebA and COCO, and their test on faces under a backbone that learns."""

from gmbm_utils.study import variants
from gmbm_utils.study.plan import PAPERS_BASELINES
from gmbm_utils.study.report import published, trial
from gmbm_utils.study.report.claims.evidence import Claim, Claims, Evidence
from gmbm_utils.study.report.grid import DATASET_TITLES
from gmbm_utils.study.report.verdicts import MISSING, exceeds, fact, together
from gmbm_utils.study.results import DATA_ONLY

_ON_EACH = {
    "celeba": {
        "unbiased": ("GMBM attains the best unbiased accuracies", "section 5.1"),
        "maba_release_min_support": (
            "GMBM achieves the lowest Min-Support MABA mean",
            "section 5.2",
        ),
    },
    "coco": {
        "unbiased": ("surpassing all baselines", "section 5.1"),
        "maba_release_min_support": ("consistent bias suppression", "section 5.2, of MABA"),
    },
}


def photographs(e: Evidence) -> Claims:
    for rival in ("erm", "badd"):
        test = f"Over {variants.title(rival)}, on our sample of CelebA with every layer fine-tuned."
        claim = Claim(*_ON_EACH["celeba"]["unbiased"], test, main=f"faces, {rival}")
        yield claim, trial.celeba_verdict(e.results, rival)
    for dataset, claims in _ON_EACH.items():
        on = f"On {DATASET_TITLES[dataset]}, with a frozen trunk."
        for metric, (words, place) in claims.items():
            if metric == "unbiased":
                finding = e.on_photos(dataset, metric, ("erm", "badd", *PAPERS_BASELINES))
            else:
                finding = e.on_photos(dataset, metric, ("erm", "badd"), -1)
            yield Claim(words, place, on), finding
        yield (
            Claim("GMBM consistently yields the lowest", "section 5.3, of SBA", on),
            e.on_photos(dataset, "sba", ("erm", "badd"), -1),
        )
    custom, original = (
        e.results.values("celeba", None, "erm", f"shift_maba:{test}")
        for test in ("custom", "original")
    )
    yield (
        Claim(
            "the MABA metric's sensitivity to distributional shifts",
            "supplement, section 8",
            "On CelebA, rebalancing the test set raises it.",
        ),
        e.capped("celeba", exceeds("rise", custom, original)),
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
