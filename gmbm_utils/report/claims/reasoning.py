"""The claims that need no training: derivations, and the paper's agreement with itself."""

from gmbm_utils.paper import theory
from gmbm_utils.report import published
from gmbm_utils.report.claims.evidence import Claims
from gmbm_utils.report.verdicts import fact


def mathematics() -> Claims:
    errors = theory.proposition_1()
    yield (
        "Proposition 1 gives the gradient of the fused loss; we allow a relative error of 1e-6.",
        fact(
            errors["printed"] < 1e-6,
            f"error against autograd: {errors['printed']:.2f}; the chain rule's: "
            f"{errors['chain rule']:.0e}",
        ),
    )
    slopes = theory.slopes(theory.gap_variances())
    yield (
        "Var[ω Δ] = O(1), equal for groups of any size (supplement, section 10); we allow a slope "
        "of 0.1.",
        fact(abs(slopes[0.5]) < 0.1, f"simulated, it goes as N to the power {slopes[0.5]:.2f}"),
    )
    bounded = [f"{a:g}" for a, slope in slopes.items() if slope < 0.1]
    yield (
        "The exponent 1/2 is the only one that keeps the variance finite (supplement, section 10).",
        fact(
            bounded == ["0.5"],
            f"simulated, it stays finite for {', '.join(bounded)}; {slopes.abs().idxmin():g} "
            "equalises it",
        ),
    )
    rare = theory.rare_group_effect()["sba"]
    yield (
        "SBA is stable under rare-group noise (section 4.3); we allow one point.",
        fact(
            rare < 1, f"simulated: two errors in 2,000, both in one rare group, give SBA {rare:.1f}"
        ),
    )
    shift = theory.metrics_under_shift()
    perfect = shift[shift["classifier"] == "perfect"].iloc[-1]
    yield (
        "Shift alone inflates MABA, and leaves SBA at 0 (section 4.3).",
        fact(
            perfect["base"] > 1 and perfect["sba"] == 0,
            f"a perfect classifier, simulated: MABA {perfect['base']:.1f}, SBA "
            f"{perfect['sba']:.1f}",
        ),
    )


def consistency() -> Claims:
    tables = published.TABLES
    abil, badd = tables["s1"]["abil"][:3], tables["3"]["badd"]
    yield (
        "Table S1's ABIL row differs from BAdd's row in Table 3.",
        fact(abil != badd, f"published: {abil} and {badd}"),
    )
    main, supplement = tables["3"]["gmbm"][2], tables["s3"]["gmbm"][2]
    yield (
        "Tables 3 and S3 agree on GMBM at q = 0.99.",
        fact(main == supplement, f"published: {main} and {supplement}"),
    )
    quoted, celeba, coco = tables["s10"]["maba"][0], *(tables[n][None, "base"][0] for n in "78")
    yield (
        "The MABA that the supplement's section 8 quotes is CelebA's.",
        fact(
            quoted == celeba,
            f"published: {quoted} there; {celeba} for CelebA (Table 7) and {coco} for COCO (Table "
            "8)",
        ),
    )
