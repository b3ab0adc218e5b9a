"""The claims that runs on FB-CMNIST can test."""

import pandas as pd

from gmbm_utils.paper import variants
from gmbm_utils.paper.plan import BASELINES, HARDEST_Q
from gmbm_utils.report import published, verdicts
from gmbm_utils.report.claims.evidence import Claims, Evidence
from gmbm_utils.report.published import QS
from gmbm_utils.report.verdicts import MISSING, Finding, exceeds, fact, together


def _reaches(e: Evidence, method: str, q: float) -> Finding:
    """Whether `method` comes within a point of GMBM's published accuracy."""
    ours, printed = e.digits(method, q), published.TABLES["3"]["gmbm"][QS.index(q)]
    if ours.empty or printed is None:
        return MISSING
    return fact(ours.mean() >= printed - 1, f"q = {q}: {ours.mean():.1f}")


def accuracy(e: Evidence) -> Claims:
    yield "GMBM beats ERM on FB-CMNIST (Table 3).", e.beats("gmbm", "erm")
    reached = [_reaches(e, "gmbm", q) for q in QS]
    yield "GMBM reaches 96.1 / 91.5 / 74.6 (Table 3); we allow one point.", together(reached)
    yield (
        "GMBM beats BAdd by 0.5 / 2.5 / 5.1 points (section 5.1).",
        e.beats("gmbm", "badd", (0.5, 2.5, 5.1)),
    )
    yield (
        "GMBM beats BC+BB, EnD, FLAC and FairKL (Table 3).",
        together([e.beats_best(BASELINES, q) for q in QS]),
    )
    yield (
        "GMBM is the state of the art (section 7); tested against two baselines that the paper "
        "omits.",
        e.beats_best(["logit-adjustment", "group-dro"], HARDEST_Q),
    )
    yield (
        "GMBM improves worst-group accuracy over ERM (abstract).",
        e.beats("gmbm", "erm", metric="worst_group:foreground"),
    )


def stages(e: Evidence) -> Claims:
    hardest = [HARDEST_Q]
    yield (
        "ABIL alone adds 12 to 44 points to ERM (supplement, section 2); we leave out q = 0.9, "
        "where our stronger ERM is within 12 points of 100.",
        e.beats("abil", "erm", 12, QS[1:]),
    )
    yield (
        "GSFT adds 2 points to ABIL at q = 0.99 (supplement, section 2).",
        e.beats("gmbm", "abil", 2, hardest),
    )
    yield (
        "The gradient penalty is crucial (supplement, section 2); we ask for half a point over λ "
        "= 0.",
        e.beats("gmbm", "gmbm-lambda-0", 0.5, hardest),
    )
    yield (
        "Fine-tuning the whole backbone, as Algorithm 1 does, improves on ABIL.",
        e.beats("gmbm-all-layers", "abil", 0, hardest),
    )
    yield (
        "Algorithm 1 as printed, with no sampler or augmentation, reaches 74.6 at q = 0.99; we "
        "allow one point.",
        _reaches(e, "gmbm-as-printed", HARDEST_Q),
    )
    for name in ("negative", "scaled"):
        yield (
            f"Cosine attention beats {name} weighting by 2 points or more (supplement, section "
            "2); we leave out q = 0.9, where the published gap is smaller too.",
            e.beats("gmbm", f"gmbm-{name}", 2, QS[1:]),
        )
    for penalty, table in (("similarity", "S7"), ("alternative", "S8")):
        yield (
            f"GSFT beats the best cell of Table {table}; same first stage, margin half a point.",
            together([_lead_over_sweep(e, penalty, q) for q in QS]),
        )


def _lead_over_sweep(e: Evidence, penalty: str, q: float) -> Finding:
    """The runs share seed 0's first stage, so the spread between seeds does not apply."""
    cells = [e.digits(name, q).get(0) for name in variants.SWEEPS if name.startswith(penalty)]
    ours = e.digits("gmbm", q).get(0)
    if ours is None or None in cells:
        return MISSING
    lead = ours - max(cells)
    evidence = f"q = {q}: {lead:+.2f}"
    return fact(lead > 0, evidence) if abs(lead) > 0.5 else Finding(verdicts.INCONCLUSIVE, evidence)


def amplification(e: Evidence) -> Claims:
    def halves(better: str, worse: str) -> Finding:
        return together(
            [
                exceeds(f"q = {q}", e.digits(worse, q, "sba") / 2, e.digits(better, q, "sba"), 0, 3)
                for q in QS
            ]
        )

    yield "ERM's SBA grows with q (Table 9).", e.rises_with_q("erm", "sba")
    yield "GMBM at least halves ERM's SBA (abstract).", halves("gmbm", "erm")
    yield "GSFT halves ABIL's SBA again (supplement, section 2).", halves("gmbm", "abil")
    yield "GMBM's SBA is below BAdd's (section 5.3).", e.beats("badd", "gmbm", metric="sba")
    yield (
        "GMBM's SBA variance is below ERM's (Table 2).",
        e.beats("erm", "gmbm", metric="sba_variance"),
    )
    low, high = (e.digits("gmbm", q, "sba") for q in (QS[0], QS[-1]))
    yield (
        "GMBM's SBA stays flat as q grows (supplement, section 3); we allow it to double.",
        exceeds("twice q = 0.9, less q = 0.99", 2 * low, high, 0, 3),
    )
    yield (
        "Under shift, MABA scores GMBM worse than ERM at q = 0.99 (Table 6).",
        e.beats("gmbm", "erm", 0, [HARDEST_Q], "maba_release_base"),
    )


def latent_space(e: Evidence) -> Claims:
    cosines = [e.digits("abil", metric=f"cosine_{j}_last").mean() for j in (1, 2)]
    yield (
        "ABIL drives the cosines of h and b to near 0 (Proposition 2); we allow 0.1. Table S5 has "
        "0.48 to 0.70.",
        MISSING
        if pd.isna(cosines[0])
        else fact(max(cosines) < 0.1, "last epoch, q = 0.99: {:.2f} and {:.2f}".format(*cosines)),
    )
    yield (
        "The cosine of h and the foreground feature grows with q (Table S5).",
        e.rises_with_q("abil", "cosine_2"),
    )
    yield (
        "GSFT raises the cosine between colour groups by 0.02 / 0.04 / 0.10 (Table S6).",
        e.beats("gmbm", "abil", (0.02, 0.04, 0.1), metric="inter_group_cosine:foreground"),
    )
    probe, flips = (
        e.results.family("fb-cmnist", HARDEST_Q, "gmbm", name) for name in ("probe", "flips")
    )
    leaks = [
        fact(flips[a] < 5, f"{a}: {flips[a]:.0f}% flip, and a probe reads it at {probe[a]:.0f}%")
        for a in flips
    ]
    yield (
        "The final model is invariant to the known biases (section 3.2); we allow 5% of "
        "predictions to flip.",
        together(leaks or [MISSING]),
    )
