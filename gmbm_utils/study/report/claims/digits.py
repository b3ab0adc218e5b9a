"""The claims that runs on FB-CMNIST can test."""

import pandas as pd

from gmbm_utils.study import variants
from gmbm_utils.study.plan import HARDEST_Q, PAPERS_BASELINES, SEARCHED
from gmbm_utils.study.report import published
from gmbm_utils.study.report.claims.evidence import Claim, Claims, Evidence
from gmbm_utils.study.report.lines import Pair
from gmbm_utils.study.report.published import QS
from gmbm_utils.study.report.verdicts import (
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    NOT_RUN,
    UNJUDGED,
    Finding,
    at_least,
    at_most,
    exceeds,
    together,
)

_COLOURS = ("background", "foreground")
_ABLATION = "supplement, section 2"
_SCALES = {"our λ": "gmbm", "the release's scale": "gmbm-lambda-release"}
_OTHER_READINGS = [name for name in variants.GSFT_READINGS if not name.endswith(("-0", "-release"))]


def _reaches(e: Evidence, method: str, q: float) -> Finding:
    """Whether `method` comes within a point of GMBM's published accuracy."""
    printed = published.TABLES["3"]["gmbm"][QS.index(q)]
    assert printed is not None
    return at_least(f"q = {q}", e.digits(method, q), printed - 1)


def _at_both_scales(e: Evidence, rival: str, by: float) -> Finding:
    """Judge a claim about the second stage.

    Either scale of the penalty may make the claim hold, so it fails only if both do.
    """
    return _best_case(
        [Pair(m, rival).judged(e.results, name, by, 2) for name, m in _SCALES.items()]
    )


def _best_case(findings: list[Finding]) -> Finding:
    found = {finding.verdict for finding in findings}
    verdict = next(v for v in (HOLDS, INCONCLUSIVE, UNJUDGED, NOT_RUN, FAILS) if v in found)
    return Finding(verdict, together(findings).evidence)


def accuracy(e: Evidence) -> Claims:
    outperforms = "GMBM consistently outperforms single-bias baselines and prior multi-bias methods"
    yield (
        Claim("consistently outperforms", "section 1", "Against ERM.", main="erm"),
        e.beats("gmbm", "erm"),
    )
    yield (
        Claim(outperforms, "section 1", "Against each of EnD, FLAC and FairKL."),
        together([e.beats_best([x for x in PAPERS_BASELINES if x not in SEARCHED], q) for q in QS]),
    )
    for rival in ("bc-bb", "badd"):
        test = f"Against {variants.title(rival)}, after a search of the same size for each."
        yield (
            Claim("consistently outperforms", "section 1", test),
            e.beats(SEARCHED["gmbm"], SEARCHED[rival], qs=[HARDEST_Q]),
        )
    yield (
        Claim(
            "96.1, 91.5, 74.6", "GMBM's row of Table 3", "We allow one point less.", main="table"
        ),
        together([_reaches(e, "gmbm", q) for q in QS]),
    )
    yield (
        Claim(
            "outperforms the strongest baseline (BAdd) by +0.5, +2.5, and +5.1%",
            "section 5.1",
            main="badd",
        ),
        e.beats("gmbm", "badd", (0.5, 2.5, 5.1)),
    )
    yield (
        Claim("state-of-the-art", "section 7", "Against logit adjustment and GroupDRO."),
        e.beats_best(["logit-adjustment", "group-dro"], HARDEST_Q),
    )
    worst = [
        exceeds(f"{colour}, q = {q}", e.digits("gmbm", q, metric), e.digits("erm", q, metric))
        for colour, metric in ((c, f"worst_group:{c}") for c in _COLOURS)
        for q in QS
    ]
    yield (
        Claim(
            "we boost worst-group accuracy",
            "abstract",
            "Against ERM, for each colour. The joint groups, of ten digits, are too small.",
        ),
        together(worst),
    )


def stages(e: Evidence) -> Claims:
    yield (
        Claim(
            "Adding ABIL only already lifts unbiased accuracy by +12-44 % over ERM",
            _ABLATION,
            "At q = 0.95 and 0.99 only. At 0.9 it cannot hold here: our ERM is within 12 points "
            "of 100.",
            main="abil",
        ),
        e.beats("abil", "erm", 12, QS[1:]),
    )
    yield (
        Claim(
            "adds the final +2% (CMNIST, q=0.99)",
            _ABLATION,
            "GSFT over ABIL, at either scale.",
            main="gsft",
        ),
        _at_both_scales(e, "abil", 2),
    )
    yield (
        Claim("adds the final +2%", _ABLATION, "Over ABIL, by any other reading of GSFT."),
        _best_case(
            [Pair(m, "abil").judged(e.results, variants.title(m), 2) for m in _OTHER_READINGS]
        ),
    )
    yield (
        Claim(
            "orthogonal gradient masking is crucial",
            _ABLATION,
            "We ask for half a point over λ = 0, at either scale.",
        ),
        _at_both_scales(e, "gmbm-lambda-0", 0.5),
    )
    for epochs, name in (("6 + 3", "gmbm-as-printed"), ("80 + 10", "gmbm-as-printed-long")):
        test = f"By Algorithm 1 as printed, in {epochs} epochs; one point allowed."
        yield Claim("74.6", "Table 3", test), _reaches(e, name, HARDEST_Q)
    released = "By the released recipe, on the authors' network"
    yield (
        Claim("74.6", "Table 3", f"{released}; one point allowed."),
        _reaches(e, "gmbm-release", HARDEST_Q),
    )
    yield (
        Claim("adds the final +2%", _ABLATION, f"{released}."),
        e.beats("gmbm-release", "abil-release", 2, [HARDEST_Q]),
    )
    for name in ("negative", "scaled"):
        yield (
            Claim(
                "fall 2-5 % short of our default cosine rule",
                _ABLATION,
                f"For {name} weighting. We leave out q = 0.9, where the published gap is smaller.",
            ),
            e.beats("gmbm", f"gmbm-{name}", 2, QS[1:]),
        )
    yield (
        Claim(
            "directional relevance, not magnitude, should guide bias integration",
            _ABLATION,
            "We ask for half a point over a plain mean of the same joint encoders.",
        ),
        e.beats("gmbm", "gmbm-mean", 0.5, [HARDEST_Q]),
    )
    for penalty, words, place in (
        ("similarity", "never surpasses the default gradient-suppression strategy", "Table S7"),
        ("alternative", "lags behind the proposed orthogonal-projection penalty", "Table S8"),
    ):
        yield (
            Claim(words, place, "GSFT against the mean of the nine cells, so that none is picked."),
            together([_lead_over_sweep(e, penalty, q) for q in QS]),
        )


def _lead_over_sweep(e: Evidence, penalty: str, q: float) -> Finding:
    cells = [e.digits(name, q) for name in variants.SWEEPS if name.startswith(penalty)]
    mean = pd.concat(cells, axis=1, join="inner").mean(axis=1, skipna=False)
    return exceeds(f"q = {q}", e.digits("gmbm", q), mean, digits=2)


def amplification(e: Evidence) -> Claims:
    test = "By SBA, on digits. The gain is half of ERM's, less GMBM's."
    yield (
        Claim("halve multi-attribute bias amplification", "abstract", test, main="SBA"),
        e.halves("gmbm", "erm", "sba"),
    )
    yield (
        Claim("Under ERM, SBA increases sharply with bias ratio", "section 5.3"),
        e.rises_with_q("erm", "sba"),
    )
    for rival in ("erm", "badd"):
        yield (
            Claim("set a new low in SBA", "abstract", f"{variants.title(rival)}'s less GMBM's."),
            e.beats(rival, "gmbm", metric="sba"),
        )
    yield (
        Claim(
            "stays low for BAdd and GMBM", "section 4.3, of SBA's variance", "ERM's less GMBM's."
        ),
        e.beats("erm", "gmbm", metric="sba_variance"),
    )
    yield (
        Claim(
            "MABA metrics exhibit high variance even for debiased models",
            "section 5.2",
            "GMBM's variance less ERM's.",
        ),
        e.beats("gmbm", "erm", 0, [HARDEST_Q], "maba_release_base_variance"),
    )


def latent_space(e: Evidence) -> Claims:
    yield (
        Claim(
            "near-zero cosines already at the end of stage 1",
            "supplement, section 9",
            "We allow 0.1. Table S5 itself has 0.48 to 0.70.",
        ),
        together(
            [
                at_most(colour, e.digits("abil", metric=f"cosine_{j}_last"), 0.1, 2)
                for j, colour in enumerate(_COLOURS, 1)
            ]
        ),
    )
    yield (
        Claim(
            "cosine similarities change markedly with q",
            "Table S5",
            "Any rise of the foreground's counts; the published steps are 0.03 and 0.09.",
        ),
        e.rises_with_q("abil", "cosine_2"),
    )
    yield (
        Claim(
            "significantly increases inter-group cosine similarity",
            "supplement, section 6",
            "Over ABIL, by Table S6's 0.02, 0.04 and 0.10.",
        ),
        e.beats("gmbm", "abil", (0.02, 0.04, 0.1), metric="inter_group_cosine:foreground"),
    )
    yield (
        Claim(
            "provable invariance to all known spurious channels",
            "section 3.2",
            "We allow 5% of predictions to flip when one colour is repainted.",
        ),
        together([at_most(c, e.digits("gmbm", metric=f"flips:{c}"), 5) for c in _COLOURS]),
    )
