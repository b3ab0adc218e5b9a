"""The paper's empirical claims, each with our evidence and a computed verdict."""

import pandas as pd

from gmbm_utils.core.table import Table
from gmbm_utils.paper.plan import PHOTOS
from gmbm_utils.paper.results import Results
from gmbm_utils.report import verdicts
from gmbm_utils.report.claims import digits, photos, reasoning
from gmbm_utils.report.claims.evidence import Claims, Evidence
from gmbm_utils.report.grid import provenance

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


def claim_tables(results: Results) -> dict[str, Table]:
    e = Evidence(results)

    def on_digits(claims: Claims) -> Claims:
        return ((claim, e.capped("fb-cmnist", finding)) for claim, finding in claims)

    sections = {
        "Accuracy on FB-CMNIST": on_digits(digits.accuracy(e)),
        "What each stage adds": on_digits(digits.stages(e)),
        "Bias amplification": on_digits(digits.amplification(e)),
        "Latent space": on_digits(digits.latent_space(e)),
        "CelebA and COCO": photos.photographs(e),
        "Mathematics": reasoning.mathematics(),
        "The paper against itself": reasoning.consistency(),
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
        f"Verdicts: {', '.join(f'{verdict} {n}' for verdict, n in tally.items())}. Evidence of "
        "the form `a ± b` is a gain and its margin, as defined [below](#the-rule).",
        f"Measured with the {results.profile} profile; the tables beside this file give each "
        f"value's seeds. {data}",
        _DIFFERENCES,
        *(table.to_markdown() for table in tables),
        "## The rule",
        verdicts.RULE,
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"
