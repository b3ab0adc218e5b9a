"""The claims that need no training: derivations, and the paper's agreement with itself."""

from gmbm_utils.study import theory
from gmbm_utils.study.report import published
from gmbm_utils.study.report.claims.evidence import Claim, Claims
from gmbm_utils.study.report.verdicts import fact


def mathematics() -> Claims:
    errors = theory.proposition_1()
    yield (
        Claim("Gradient sign of the fusion term", "Proposition 1", "We allow an error of 1e-6."),
        fact(
            errors["printed"] < 1e-6,
            f"error against autograd: {errors['printed']:.2f}; the chain rule's: "
            + ("under 1e-12" if errors["chain rule"] < 1e-12 else f"{errors['chain rule']:.0e}"),
        ),
    )
    slopes = theory.slopes(theory.gap_variances())
    yield (
        Claim(
            "equalising statistical noise across attributes of vastly different sizes",
            "supplement, section 10",
            "We allow a slope of 0.1.",
        ),
        fact(abs(slopes[0.5]) < 0.1, f"simulated, it goes as N to the power {slopes[0.5]:.2f}"),
    )
    bounded = [f"{a:g}" for a, slope in slopes.items() if slope < 0.1]
    yield (
        Claim("the unique exponent that keeps the variance finite", "supplement, section 10"),
        fact(
            bounded == ["0.5"],
            f"simulated, it stays finite for {', '.join(bounded)}; {slopes.abs().idxmin():g} "
            "equalises it",
        ),
    )
    rare = theory.rare_group_effect()["sba"]
    yield (
        Claim("stable under rare-group noise", "section 4.3", "We allow one point."),
        fact(
            rare < 1, f"simulated: two errors in 2,000, both in one rare group, give SBA {rare:.1f}"
        ),
    )
    shift = theory.metrics_under_shift()
    perfect = shift[shift["classifier"] == "perfect"].iloc[-1]
    yield (
        Claim(
            "any mismatch between train and test co-occurrence tables inflates its score",
            "supplement, section 3, of MABA",
        ),
        fact(perfect["base"] > 1, f"a perfect classifier, simulated: MABA {perfect['base']:.1f}"),
    )
    leaning = theory.sba_under_shift()
    yield (
        Claim("a single, shift-robust scalar", "supplement, section 3", "We allow SBA to double."),
        fact(
            leaning.max() <= 2 * leaning.min(),
            f"one fixed classifier, simulated: from {leaning.min():.2f} to {leaning.max():.2f}",
        ),
    )


def consistency() -> Claims:
    tables = published.TABLES
    abil, badd = tables["s1"]["abil"][:3], tables["3"]["badd"]
    yield (
        Claim("ABIL only", "Table S1", "The row should be its own, and not BAdd's of Table 3."),
        fact(abil != badd, f"published: {abil} and {badd}"),
    )
    main, supplement = tables["3"]["gmbm"][2], tables["s3"]["gmbm"][2]
    yield (
        Claim("74.6", "Table 3", "Table S3 should agree on GMBM at q = 0.99."),
        fact(main == supplement, f"published: {main} and {supplement}"),
    )
    cited, celeba, coco = tables["s10"]["maba"][0], *(tables[n][None, "base"][0] for n in "78")
    yield (
        Claim("increases from 8.549 to 13.190", "supplement, section 8", "It should be CelebA's."),
        fact(
            cited == celeba, f"published: {celeba} for CelebA (Table 7), {coco} for COCO (Table 8)"
        ),
    )
    first, last = (tables["9"]["fb-cmnist", q][2] or 0 for q in (0.9, 0.99))
    yield (
        Claim(
            "stays flat and low", "supplement, section 3, of GMBM's SBA", "We allow it to double."
        ),
        fact(last <= 2 * first, f"published in Table 9: from {first} to {last}"),
    )
    before, after = (tables["s1"][method][-1] or 0 for method in ("abil", "gmbm"))
    yield (
        Claim("halves SBA again", "supplement, section 2, of GSFT"),
        fact(after <= before / 2, f"published in Table S1: from {before} to {after}"),
    )
    printed, ceiling = tables["6"][0.99, "base"][2] or 0, theory.maba_ceiling(10)
    yield (
        Claim(f"{printed}", "GMBM's base MABA in Table 6", "The released formula should allow it."),
        fact(printed <= ceiling, f"with ten classes it cannot exceed {ceiling:.0f}"),
    )
