"""The paper's empirical claims, each with our evidence and a computed verdict."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import pandas as pd

from gmbm_utils import catalogue, theory
from gmbm_utils.experiments import BASELINES, HARDEST_Q, PHOTOS
from gmbm_utils.report import published, verdicts
from gmbm_utils.report.grid import DATASET_TITLES, provenance
from gmbm_utils.report.published import QS
from gmbm_utils.report.verdicts import MISSING, Finding, exceeds, fact, together
from gmbm_utils.results import DATA_ONLY, Results
from gmbm_utils.text import Table

_Claims = Iterator[tuple[str, Finding]]
_DIFFERENCES = """\
A verdict describes our setup, and is not a finding that the authors' numbers are wrong. Outside the
`paper` profile, our setup differs from theirs in these ways:

- **Network.** Digits use a compact CNN with smaller bias encoders. Photographs use a frozen
  ResNet-18 trunk, at a lower resolution, under a small trained network.
- **Schedule.** `full` takes Table 1's 6 + 3 epochs, not the text's 80 + 10 and 20 + 10.
- **Recipe.** Every method gets the sampler and the augmentation, which the paper does not mention.
  That makes our baselines stronger than the published ones.
- **Selection.** We keep the last epoch. The authors' code picks the best test epoch on photographs.
- **Penalty.** Ours has a gradient. In the authors' FB-CMNIST and CelebA code it is detached."""


class _Evidence:
    def __init__(self, results: Results) -> None:
        self.results = results

    def digits(self, method: str, q: float = HARDEST_Q, metric: str = "unbiased") -> pd.Series:
        return self.results.values("fb-cmnist", q, method, metric)

    def beats(
        self,
        winner: str,
        loser: str,
        by: float | Sequence[float] = 0,
        qs: Sequence[float] = QS,
        metric: str = "unbiased",
    ) -> Finding:
        sizes = by if isinstance(by, Sequence) else [by] * len(qs)
        places = 3 if metric.startswith(("sba", "inter_group")) else 1
        return together(
            [
                exceeds(
                    f"q = {q}",
                    self.digits(winner, q, metric),
                    self.digits(loser, q, metric),
                    size,
                    places,
                )
                for q, size in zip(qs, sizes, strict=True)
            ]
        )

    def beats_best(self, rivals: Iterable[str], q: float) -> Finding:
        scores = {name: self.digits(name, q) for name in rivals}
        if any(values.empty for values in scores.values()):
            return MISSING
        best = max(scores, key=lambda name: scores[name].mean())
        return exceeds(
            f"q = {q}, over {catalogue.title(best)}", self.digits("gmbm", q), scores[best]
        )

    def rises_with_q(self, method: str, metric: str) -> Finding:
        return together(
            [
                exceeds(
                    f"{low} to {high}",
                    self.digits(method, high, metric),
                    self.digits(method, low, metric),
                    0,
                    3,
                )
                for low, high in pairwise(QS)
            ]
        )

    def on_photos(self, dataset: str, metric: str, rivals: Iterable[str], sign: int = 1) -> Finding:
        """GMBM's lead over each rival; `sign` is -1 where lower is better."""
        ours = sign * self.results.values(dataset, None, "gmbm", metric)
        leads = [
            exceeds(
                catalogue.title(name),
                ours,
                sign * self.results.values(dataset, None, name, metric),
                0,
                2,
            )
            for name in rivals
        ]
        return self.capped(dataset, together(leads))

    def capped(self, dataset: str, finding: Finding) -> Finding:
        record = self.results.data_used(dataset)
        if record and record["note"] and finding.verdict != verdicts.NOT_RUN:
            return Finding(verdicts.INCONCLUSIVE, f"Not the paper's data. {finding.evidence}")
        return finding


def _accuracy(e: _Evidence) -> _Claims:
    yield "GMBM beats ERM on FB-CMNIST (Table 3).", e.beats("gmbm", "erm")
    reached = [
        fact(ours.mean() >= printed - 1, f"q = {q}: {ours.mean():.1f}") if len(ours) else MISSING
        for q, printed in zip(QS, published.TABLES["3"]["gmbm"], strict=True)
        if printed is not None
        for ours in [e.digits("gmbm", q)]
    ]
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
        "GMBM is the state of the art (section 7); tested against two baselines that the "
        "paper omits.",
        e.beats_best(["logit-adjustment", "group-dro"], HARDEST_Q),
    )
    yield (
        "GMBM improves worst-group accuracy over ERM (abstract).",
        e.beats("gmbm", "erm", metric="worst_group:foreground"),
    )


def _stages(e: _Evidence) -> _Claims:
    hardest = [HARDEST_Q]
    yield (
        "ABIL alone adds 12 to 44 points to ERM (supplement, section 2).",
        e.beats("abil", "erm", 12),
    )
    yield (
        "GSFT adds 2 points to ABIL at q = 0.99 (supplement, section 2).",
        e.beats("gmbm", "abil", 2, hardest),
    )
    yield (
        "The gradient penalty is crucial (supplement, section 2); we ask for half a point "
        "over λ = 0.",
        e.beats("gmbm", "gmbm-lambda-0", 0.5, hardest),
    )
    yield (
        "Fine-tuning the whole backbone, as Algorithm 1 does, improves on ABIL.",
        e.beats("gmbm-all-layers", "abil", 0, hardest),
    )
    printed = e.digits("gmbm-as-printed")
    yield (
        "Algorithm 1 as printed, with no sampler or augmentation, reaches 74.6 at q = 0.99; "
        "we allow one point.",
        fact(printed.mean() >= 73.6, f"{printed.mean():.1f}") if len(printed) else MISSING,
    )
    for name in ("negative", "scaled"):
        yield (
            f"Cosine attention beats {name} weighting by 2 points or more (supplement, section 2).",
            e.beats("gmbm", f"gmbm-{name}", 2),
        )
    for penalty, table in (("similarity", "S7"), ("alternative", "S8")):
        cells = [name for name in catalogue.SWEEPS if name.startswith(penalty)]
        leads = []
        for q in QS:
            scores = pd.Series([e.digits(name, q).get(0) for name in cells], dtype=float)
            ours = e.digits("gmbm", q).get(0)
            if ours is None or scores.isna().any():
                leads.append(MISSING)
                continue
            lead = ours - scores.max()
            verdict = (
                verdicts.HOLDS
                if lead > 0.5
                else verdicts.FAILS
                if lead < -0.5
                else verdicts.INCONCLUSIVE
            )
            leads.append(Finding(verdict, f"q = {q}: {lead:+.2f}"))
        yield (
            f"GSFT beats the best cell of Table {table}; same first stage, margin half a point.",
            together(leads),
        )


def _amplification(e: _Evidence) -> _Claims:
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


def _latent_space(e: _Evidence) -> _Claims:
    cosines = [e.digits("abil", metric=f"cosine_{j}_last").mean() for j in (1, 2)]
    yield (
        "ABIL drives the cosines of h and b to near 0 (Proposition 2); we allow 0.1. Table "
        "S5 has 0.48 to 0.70.",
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


def _photographs(e: _Evidence) -> _Claims:
    for dataset, tables in zip(PHOTOS, ("47", "58"), strict=True):
        name, main = DATASET_TITLES[dataset], ("erm", "badd")
        for metric in ("unbiased", "conflicting"):
            rivals = (*main, *BASELINES)
            yield (
                f"GMBM has the best {metric} accuracy on {name} (Table {tables[0]}).",
                e.on_photos(dataset, metric, rivals),
            )
        yield (
            f"GMBM has the lowest min-support MABA on {name} (Table {tables[1]}).",
            e.on_photos(dataset, "maba_release_min_support", main, -1),
        )
        yield f"GMBM has the lowest SBA on {name} (Table 9).", e.on_photos(dataset, "sba", main, -1)
    shifted = (
        e.results.values("celeba", None, "erm", f"shift_maba:{test}")
        for test in ("custom", "original")
    )
    yield (
        "Rebalancing CelebA's test set inflates MABA (Table S10).",
        e.capped("celeba", exceeds("rise", next(shifted), next(shifted))),
    )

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


def _mathematics() -> _Claims:
    errors = theory.proposition_1()
    yield (
        "Proposition 1 gives the gradient of the fused loss; we allow a relative error of 1e-6.",
        fact(
            errors["printed"] < 1e-6,
            "error against autograd: {printed:.2f}; the chain rule's: {chain rule:.0e}".format(
                **errors
            ),
        ),
    )
    slopes = theory.slopes(theory.gap_variances())
    yield (
        "Var[ω Δ] = O(1), equal for groups of any size (supplement, section 10); we allow a "
        "slope of 0.1.",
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


def _consistency() -> _Claims:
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
            f"published: {quoted} there; {celeba} for CelebA (Table 7) and {coco} for COCO "
            "(Table 8)",
        ),
    )


def claim_tables(results: Results) -> dict[str, Table]:
    e = _Evidence(results)

    def on_digits(claims: _Claims) -> _Claims:
        return ((claim, e.capped("fb-cmnist", finding)) for claim, finding in claims)

    sections = {
        "Accuracy on FB-CMNIST": on_digits(_accuracy(e)),
        "What each stage adds": on_digits(_stages(e)),
        "Bias amplification": on_digits(_amplification(e)),
        "Latent space": on_digits(_latent_space(e)),
        "CelebA and COCO": _photographs(e),
        "Mathematics": _mathematics(),
        "The paper against itself": _consistency(),
    }
    columns = ["Claim", "Verdict", "Evidence"]
    return {
        title: Table(
            title, pd.DataFrame([(c, f.verdict, f.evidence) for c, f in claims], columns=columns)
        )
        for title, claims in sections.items()
    }


def claims_page(results: Results) -> str:
    tables = claim_tables(results).values()
    tally = pd.concat(table.frame["Verdict"] for table in tables).value_counts()
    data = " ".join(provenance(results, name) for name in ("fb-cmnist", *PHOTOS))
    parts = [
        "# The paper's claims, judged",
        f"Verdicts: {', '.join(f'{verdict} {n}' for verdict, n in tally.items())}. Evidence "
        "of the form "
        "`a ± b` is a gain and its margin, as defined [below](#the-rule).",
        f"Measured with the {results.profile} profile; the tables beside this file give each "
        f"value's seeds. {data}",
        _DIFFERENCES,
        *(table.to_markdown() for table in tables),
        "## The rule",
        verdicts.RULE,
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"
