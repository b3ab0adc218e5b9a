"""The findings of the README, the gallery and the site, with every number from the results."""

from gmbm_utils.study.plan import HARDEST_Q, OUR_PHOTOS, SEARCHED, TUNED_CELEBA, stored_q
from gmbm_utils.study.report import trial
from gmbm_utils.study.report.lines import Pair
from gmbm_utils.study.report.verdicts import FAILS, FEWEST_SEEDS, HOLDS, INCONCLUSIVE, UNJUDGED
from gmbm_utils.study.results import Results

TERMS = """\
| Term | Means |
|---|---|
| Shortcut, or bias | Something that goes with the class in training, but should not decide it |
| ERM | Ordinary training, with nothing done about shortcuts |
| The sampler | Draws the images that go against a shortcut more often, so it needs bias labels |
| GMBM | The paper's cure, in two stages. ABIL hands the shortcuts to the classifier, so that the \
network need not learn them. GSFT then fine-tunes it without them |
| BC+BB, BAdd | Earlier cures, which the paper compares itself with |
| FB-CMNIST, q | Coloured digits, of which a share q wears its class's two colours in training |
| Unbiased accuracy | The mean accuracy over groups, so rare ones count as much as common ones |
| Worst group | The class and shortcut values on which a model is least accurate |
| SBA, MABA | Two scores of how far predictions exaggerate a shortcut |"""
_FACES, _ACTIONS, _SKIN = ("utkface", "worst_group"), ("bar", "accuracy"), ("isic-trap", "auroc")


def _mean(
    results: Results, method: str, dataset: str, metric: str, style: str, q: float = HARDEST_Q
) -> str:
    values = results.values(dataset, stored_q(dataset, q), method, metric)
    return format(values.mean(), style) if len(values) >= FEWEST_SEEDS else "not run"


def _on_photographs(results: Results) -> str:
    erm, badd = (trial.celeba_verdict(results, rival).verdict for rival in ("erm", "badd"))
    if UNJUDGED in (erm, badd):
        has_control = trial.control(results).verdict == HOLDS
        why = "has not been run to its end" if has_control else "has not passed its control"
        return f"**On photographs it is unjudged.** Our trial, in which every layer learns, {why}."
    verbs = {HOLDS: "beats", FAILS: "loses to", INCONCLUSIVE: "cannot be told from"}
    ours, plain, rival = (
        _mean(results, x, TUNED_CELEBA, "unbiased", ".0f") for x in ("gmbm", "erm", "badd")
    )
    return (
        f"**On a sample of the paper's own faces, GMBM {verbs[erm]} ordinary training,** with "
        f"{ours}% against {plain}%. It {verbs[badd]} BAdd, which has {rival}%."
    )


def in_plain_words(results: Results) -> str:
    """The three findings that a newcomer should leave with, in Markdown."""

    def mean(method: str, dataset: str = "fb-cmnist", metric: str = "unbiased") -> str:
        return _mean(results, method, dataset, metric, ".0f")

    return (
        "1. **The paper's cure works on coloured digits.** It lifts accuracy from "
        f"{mean('erm-plain')}% to {mean('gmbm')}%. Its sampler alone reaches {mean('erm')}%, and "
        f"an earlier cure {mean('bc-bb')}%.\n"
        f"2. {_on_photographs(results)}\n"
        "3. **A well-chosen last layer does far more.** It lifts the worst-served group of faces "
        f"from {mean('erm-linear', *_FACES)}% to {mean('auto', *_FACES)}%. With no bias labels, it "
        f"lifts actions in unusual places from {mean('erm-linear', *_ACTIONS)}% to "
        f"{mean('unlabelled', *_ACTIONS)}%."
    )


def findings(results: Results) -> str:
    """Markdown. A test checks each heading against the intervals that follow it."""

    def mean(method: str, dataset: str = "fb-cmnist", metric: str = "unbiased") -> str:
        return _mean(results, method, dataset, metric, ".1f")

    def lead(method: str, rival: str, dataset: str = "fb-cmnist", metric: str = "unbiased") -> str:
        return Pair(method, rival, dataset, metric).shown(results)

    def seeds(dataset: str) -> int:
        found = Pair("gmbm", "erm", dataset).difference(results)
        return found.seeds if found else 0

    def field(method: str) -> str:
        biased = _mean(results, method, "biased-mnist", "accuracy", ".1f", 0.999)
        return f"{mean(method, 'multi-color-mnist', 'blocks')} and {biased}"

    blond = "celeba-blond", "worst_group:Male"
    maba = "fb-cmnist", "maba_release_base"
    lines = [
        "**GMBM's advantage over ERM replicates**, under another network and recipe: "
        f"{lead('gmbm', 'erm')} points of unbiased accuracy on FB-CMNIST at q = 0.99, over ERM "
        f"with the sampler. Plain ERM has {mean('erm-plain')}.",
        "**Its lead over its best rivals does not.** With one search for all, it is "
        f"{lead(SEARCHED['gmbm'], SEARCHED['bc-bb'])} against BC+BB, and "
        f"{lead(SEARCHED['gmbm'], SEARCHED['badd'])} against BAdd.",
        "**The gain comes from the first stage and the recipe.** Where the paper has 2 points, "
        f"the second stage adds {lead('gmbm', 'abil')}. A plain mean in place of the attention "
        f"gives {lead('gmbm-mean', 'gmbm')}. Algorithm 1 as printed reaches "
        f"{mean('gmbm-as-printed')} in 6 + 3 epochs; in the text's 80 + 10: "
        f"{mean('gmbm-as-printed-long')}.",
        f"{_on_photographs(results)} {trial.control(results).evidence}"
        + "".join(
            f" Against {title} on CelebA: {found.evidence}."
            for rival, title in (("erm", "ERM"), ("badd", "BAdd"))
            if (found := trial.celeba_verdict(results, rival)).verdict != UNJUDGED
        ),
        "**On a frozen backbone, use `--method auto`.** UTKFace's worst group has "
        f"{mean('erm', *_FACES)}% with ERM, {mean('gmbm', *_FACES)} with GMBM and "
        f"{mean('auto', *_FACES)} with `auto`. Plain logit adjustment has "
        f"{mean('logit-adjustment', *_FACES)}: what `auto` adds is the choosing.",
        "**Bias labels are not always needed.** Without them, `unlabelled` has "
        f"{mean('unlabelled')} on FB-CMNIST, and lifts blond hair's worst group from "
        f"{mean('erm-linear', *blond)} to {mean('unlabelled', *blond)}, BAR's accuracy from "
        f"{mean('erm-linear', *_ACTIONS)} to {mean('unlabelled', *_ACTIONS)}, and the AUROC on "
        f"skin lesions from {mean('erm-linear', *_SKIN)} to {mean('unlabelled', *_SKIN)}. On "
        f"photographs it pays at most 2 points for that. With that cap lifted, blond hair has "
        f"{mean('unlabelled-uncapped', *blond)} and the lesions "
        f"{mean('unlabelled-uncapped', *_SKIN)}.",
        "**The classes' names help further.** On SigLIP, `--words` lifts BAR from "
        f"{mean('erm-siglip', *_ACTIONS)} to {mean('words', *_ACTIONS)}, and UTKFace's worst group "
        f"from {mean('erm-siglip', *_FACES)} to {mean('words', *_FACES)}.",
        "**GMBM+ leads on the field's coloured digits, and `unlabelled` comes close.** On "
        f"Multi-Color MNIST and on Biased MNIST at q = 0.999, GMBM+ has {field('gmbm-plus')}, in "
        f"three times the epochs. `unlabelled` has {field('unlabelled')}; GMBM with its sampler, "
        f"{field('gmbm-sampler')}; and ERM, {field('erm')}. Our set-ups differ from the published "
        "ones, so these are no records.",
        "**Online gating, as we read it, shows no clear gain.** After a new shortcut appears, "
        "its lead over plain fine-tuning is "
        f"{lead('gating', 'stream-tuned', 'changing-stream', 'accuracy')}.",
        f"**Neither metric can stand alone.** MABA is {mean('gmbm', *maba)} for GMBM and "
        f"{mean('erm', *maba)} for ERM, and SBA rates random guessing as better than ERM.",
    ]
    digits, first, second = (
        (results.data_used(name) or {}).get("n_train", 0) for name in ("fb-cmnist", *OUR_PHOTOS)
    )
    method = (
        f"From the {results.profile} profile: {digits:,} training digits, and {first:,} and "
        f"{second:,} training faces on a frozen DINOv2; the tables give the rest. Means are over "
        f"seeds, and brackets are 95% t-intervals over matched seeds: {seeds('fb-cmnist')} for the "
        f"close comparisons on digits, and {seeds('utkface')} for the rest. Tables with every "
        "method keep to the first three seeds, so their gaps differ a little."
    )
    return "\n".join(f"- {line}" for line in lines) + f"\n\n{method}"
