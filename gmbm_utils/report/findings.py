"""The findings of the README, the gallery and the site, with every number from the results."""

from gmbm_utils.paper.plan import OUR_PHOTOS, stored_q
from gmbm_utils.paper.results import Results
from gmbm_utils.report.leads import Pair
from gmbm_utils.report.verdicts import FEWEST_SEEDS


def findings(results: Results) -> str:
    """Markdown. A test checks each heading against the intervals that follow it."""

    def mean(method: str, dataset: str = "fb-cmnist", metric: str = "unbiased") -> str:
        values = results.values(dataset, stored_q(dataset), method, metric)
        values = values[values.index < FEWEST_SEEDS]
        return f"{values.mean():.1f}" if len(values) == FEWEST_SEEDS else "not run"

    def lead(method: str, rival: str, dataset: str = "fb-cmnist", metric: str = "unbiased") -> str:
        return Pair(method, rival, dataset, metric).shown(results)

    def seeds(dataset: str) -> int:
        found = Pair("gmbm", "erm", dataset).difference(results)
        return found.seeds if found else 0

    faces = "utkface", "worst_group"
    blond = "celeba-blond", "worst_group:Male"
    maba = "fb-cmnist", "maba_release_base"
    lines = [
        "**GMBM's advantage over ERM replicates**, under another network and recipe: "
        f"{lead('gmbm', 'erm')} points of unbiased accuracy on FB-CMNIST at q = 0.99.",
        "**Its lead over its best rivals does not.** Against a tuned BC+BB it is "
        f"{lead('gmbm', 'bc-bb')}, and against BAdd {lead('gmbm', 'badd')}.",
        "**The gain comes from the first stage and the recipe.** Where the paper has 2 points, "
        f"the second stage adds {lead('gmbm', 'abil')}. A plain mean in place of the attention "
        f"gives {lead('gmbm-mean', 'gmbm')}. Algorithm 1 as printed reaches only "
        f"{mean('gmbm-as-printed')}.",
        "**On photographs, use `--method auto`.** UTKFace's worst group has "
        f"{mean('erm', *faces)}% with ERM, {mean('gmbm', *faces)} with GMBM and "
        f"{mean('auto', *faces)} with `auto`. Plain logit adjustment has "
        f"{mean('logit-adjustment', *faces)}: what `auto` adds is the choosing.",
        "**Bias labels are not always needed.** Without them, `unlabelled` has "
        f"{mean('unlabelled')} on FB-CMNIST, and lifts blond hair's worst group from "
        f"{mean('erm-linear', *blond)} to {mean('unlabelled', *blond)}. In UTKFace's worst group "
        f"it gives {lead('unlabelled', 'erm-linear', *faces)}.",
        f"**Neither metric can stand alone.** MABA is {mean('gmbm', *maba)} for GMBM and "
        f"{mean('erm', *maba)} for ERM, and SBA rates random guessing as better than ERM.",
    ]
    digits, first, second = (
        (results.data_used(name) or {}).get("n_train", 0) for name in ("fb-cmnist", *OUR_PHOTOS)
    )
    method = (
        f"From the {results.profile} profile: {digits:,} training digits, and {first:,} and "
        f"{second:,} training photographs on a frozen DINOv2. Means are of three seeds. Brackets "
        f"are 95% t-intervals over matched seeds: {seeds('fb-cmnist')} on digits, and "
        f"{seeds('utkface')} on photographs."
    )
    return "\n".join(f"- {line}" for line in lines) + f"\n\n{method}"
