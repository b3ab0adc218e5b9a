"""Each sentence of the report that judges is held to the committed results."""

from pathlib import Path

import numpy as np
import pytest

from gmbm_utils.study import plan, theory, variants
from gmbm_utils.study.report import as_released, explanations, published
from gmbm_utils.study.report.claims import claim_tables, main_verdicts
from gmbm_utils.study.report.lines import Pair
from gmbm_utils.study.report.verdicts import FAILS, HOLDS, INCONCLUSIVE
from gmbm_utils.study.results import Results

RESULTS = Results(Path(__file__).parents[2] / "figures/full")
FACES, UTKFACE = "celeba-tuned", "utkface-tuned"
TWO, FOUR, SIX = plan.WEDGES.values()


def lead(*pair, **where):
    return Pair(*pair, **where).difference(RESULTS)


def scores(method, metric="unbiased", dataset="fb-cmnist"):
    return RESULTS.values(dataset, plan.stored_q(dataset), method, metric)


def mean(*which, **where):
    return scores(*which, **where).mean()


def test_the_verdicts_that_its_words_rest_on():
    found = main_verdicts(RESULTS)
    assert {found[name] for name in ("erm", "abil", "SBA", "CelebA, erm")} == {HOLDS}
    assert (found["badd"], found["gsft"], found["CelebA, badd"]) == (FAILS, FAILS, INCONCLUSIVE)
    assert found["COCO, erm"] == found["COCO, badd"] == INCONCLUSIVE


def test_the_release_comes_near_the_papers_cure_but_not_its_erm():
    erm, *cures = as_released.verdict(RESULTS).splitlines()
    assert "3 seeds" in erm and "above the published 25.5, which is another figure" in erm
    assert [line.endswith("which luck can explain.") for line in cures] == [True, True]
    assert scores("erm-release").min() > 25.5 + 10
    assert scores("gmbm-release").min() < 74.6 < scores("gmbm-release").max()
    assert round(np.ptp(scores("gmbm-release"))) == 10


def test_the_released_second_stage_adds_under_a_point_whatever_its_penalty():
    assert lead("gmbm-release", "abil-release").high < 5.1
    assert (scores("gmbm-release") - scores("abil-release")).max() < 1
    assert scores("gmbm-release").equals(scores("gmbm-release-lambda-0"))
    assert abs(scores("gmbm-release-printed") - scores("gmbm-release")).max() < 0.5
    assert max(x["kept_epoch"] for x in RESULTS.records_of("fb-cmnist", 0.99, "gmbm-release")) <= 3


def test_the_lowest_seed_on_the_authors_network_is_the_cpus():
    devices = [x["device"] for x in RESULTS.records_of("fb-cmnist", 0.99, "abil-release")]
    assert devices == ["cpu", "cuda", "cuda"] and scores("abil-release").idxmin() == 0


@pytest.mark.parametrize(
    "pair",
    [
        *(("gmbm", rival) for rival in ("erm", "end", "flac", "fairkl")),
        ("bc-bb", "gmbm"),
        ("erm-jitter", "gmbm"),
        ("gmbm-lambda-0", "gmbm"),
        ("abil", "gmbm-all-layers"),
        ("gmbm-release", "erm-release"),
        ("gmbm-bridge-attention", "gmbm-bridge"),
        *(("gmbm", "erm", dataset) for dataset in (FACES, *plan.TUNED_UTKFACE)),
        *(("gmbm", "erm", UTKFACE, metric) for metric in ("worst_group", "group_mean")),
        *(("gmbm", rival, FACES) for rival in ("end", "flac")),
        ("erm", "logit-adjustment", FACES, "accuracy"),
        ("gmbm", "logit-adjustment", FACES, "accuracy"),
        ("logit-adjustment", "erm", "coco"),
        ("erm", "logit-adjustment", "coco", "accuracy"),
        ("erm", "gmbm", "coco", "maba_release_base"),
        ("abil", "erm", SIX),
        ("gmbm", "logit-adjustment", SIX),
        *(("abil-mean", "abil-sharpened", dataset) for dataset in (FOUR, SIX)),
        ("abil-none-labelled", "abil-one-detached", FOUR),
        ("abil-per-value", "abil", "utkface", "worst_group"),
        ("auto", "gmbm", "waterbirds", "worst_group"),
    ],
    ids=" ".join,
)
def test_what_it_calls_ahead_is_resolved(pair):
    assert lead(*pair).low > 0


@pytest.mark.parametrize(
    "pair",
    [
        *(("gmbm", x) for x in ("badd", "logit-adjustment", "gmbm-mean", "abil")),
        *(("gmbm", x, FACES) for x in ("badd", "logit-adjustment", "abil", "gmbm-lambda-0")),
        *(("gmbm", x, FACES) for x in ("bc-bb", "fairkl", *variants.WEIGHTINGS)),
        *(("gmbm", "badd", UTKFACE, metric) for metric in ("worst_group", "group_mean")),
        *(("gmbm", "erm", FACES, metric) for metric in ("sba", "maba_release_base")),
        *(("gmbm", x, "coco") for x in ("badd", "logit-adjustment", "abil")),
        *((x, "erm", "coco") for x in ("badd", "abil", "end", "flac", "fairkl")),
        *(("gmbm", x, "coco") for x in ("end", "flac", "fairkl", *variants.WEIGHTINGS)),
        *(("gmbm", "erm", "coco", metric) for metric in ("unbiased", "strict:unbiased", "sba")),
        *(("abil", "abil-mean", dataset) for dataset in plan.WEDGES.values()),
        *((plan.SEARCHED["gmbm"], plan.SEARCHED[x]) for x in ("badd", "bc-bb")),
        ("gmbm-no-sampler", "erm-plain"),
        ("gmbm-release", "abil-release"),
        ("gmbm-bridge", "abil-bridge"),
        ("abil-one-labelled", "abil", FOUR),
    ],
    ids=" ".join,
)
def test_what_it_cannot_tell_apart_is_unresolved(pair):
    assert not lead(*pair).is_resolved


def test_on_faces_gmbm_has_the_highest_mean_of_its_rivals_and_every_cure_loses_plain_accuracy():
    rivals = ("badd", *plan.PAPERS_BASELINES, "logit-adjustment")
    assert all(lead("gmbm", x, FACES).gain > 0 for x in rivals)
    assert all(lead(x, "erm", FACES, "accuracy").gain < 0 for x in ("gmbm", *rivals))


def test_on_coco_the_published_lead_is_ruled_out_and_a_moved_threshold_passes_gmbm():
    assert 2 < lead("gmbm", "erm", "coco").high < published.lead("5", "erm") / 2
    erm, gmbm, adjusted = (mean(x, dataset="coco") for x in ("erm", "gmbm", "logit-adjustment"))
    assert max(gmbm, (erm + adjusted) / 2) < mean("erm", "moved_threshold:unbiased", "coco")
    assert round(1667 / mean("erm", "strict:images", "coco")) == 4


def test_cocos_shortcut_is_as_weak_as_the_report_says():
    answers = RESULTS.records_of("coco", None, "erm")[0]["correct"]
    images = np.array([group.split("-") for group, each in answers.items() for _ in each], int)
    is_male, *objects = images.T
    sports, kitchen = ([is_male[x == value].mean() for value in (0, 1)] for x in objects)
    assert np.round(sports, 2).tolist() == [0.6, 0.82] and np.ptp(kitchen) < np.ptp(sports)
    assert round(is_male.mean(), 3) == 0.689


def test_on_coco_amplification_falls_but_maba_is_not_halved():
    assert lead("gmbm", "erm", "coco", "sba").gain < 0
    for metric in ("maba_release_base", "maba_release_min_support"):
        assert lead("erm", "gmbm", "coco", metric).high < mean("erm", metric, "coco") / 2


def test_the_main_comparisons_have_ten_seeds():
    assert {lead(name, "erm").seeds for name in plan.MAIN_ON_DIGITS} == {10}


def test_both_recipes_give_a_smaller_lead_than_the_papers_since_erm_is_stronger():
    assert all(lead(f"gmbm{x}", f"erm{x}").high < 74.6 - 25.5 for x in ("", "-bridge", "-release"))
    assert mean("erm-bridge") > 25.5 + 10 and abs(mean("erm-plain") - 25.5) < 3
    assert lead("abil", "erm", q=0.9).gain < 12


@pytest.mark.parametrize("runs", ["release", "bridge"])
def test_the_released_second_stage_gets_worse_as_it_trains(runs):
    assert (scores(f"gmbm-{runs}", "last_epoch:unbiased") < scores(f"abil-{runs}") - 1).all()


def test_the_papers_own_sweeps_stay_below_its_headline():
    cells = [x for n in ("s7", "s8") for key, x in published.TABLES[n].items() if key[0] == 0.99]
    assert max(map(max, cells)) == 71.8 and published.TABLES["s7"][0.99, 0][0] == 70.67


def test_the_search_gave_gmbm_and_badd_one_weight_decay():
    records = [RESULTS.records_of("fb-cmnist", 0.99, plan.SEARCHED[x])[0] for x in ("gmbm", "badd")]
    ours, theirs = (record["spec"]["recipe"]["weight_decay"] for record in records)
    assert ours == theirs > 0


def test_amplification_falls_on_digits_by_sba_alone_and_rises_on_faces():
    assert lead("gmbm", "erm", metric="maba_release_base").low > 0
    assert all(lead("gmbm", "erm", FACES, x).gain > 0 for x in ("sba", "maba_release_base"))
    rows = RESULTS.rows.query("dataset == 'fb-cmnist' and q == 0.99")
    runs = rows.pivot_table("value", ["method", "seed"], "metric")
    assert round(runs["sba"].corr(runs["unbiased"]), 2) == -0.99
    assert theory.sba_of_guessing() < RESULTS.values("fb-cmnist", 0.99, "erm", "sba").min()


def test_logit_adjustment_keeps_up_with_two_shortcuts_and_the_first_stage_gains_more_with_more():
    assert lead("gmbm", "logit-adjustment", TWO).high < 1
    gains = [lead("abil", "erm", dataset).gain for dataset in plan.WEDGES.values()]
    assert gains == sorted(gains)


@pytest.mark.parametrize("method", variants.PARTLY_LABELLED)
def test_no_shortcuts_pull_grows_when_another_is_cured(method):
    assert all(lead(method, "erm", FOUR, f"pull:wedge_{j}").high < 0 for j in range(1, 5))


def test_the_attention_is_nearly_flat_and_a_sharp_one_favours_the_strong():
    usual, sharp = (
        [x.mean() for x in explanations.attention_weights(RESULTS, name, 6)]
        for name in ("abil", "abil-sharpened")
    )
    assert max(usual) < 1.2 * min(usual) and min(sharp[::2]) > 2 * max(sharp[1::2])


def test_the_penalty_falls_by_itself_and_the_head_penalty_does_not():
    def left(method):
        means = explanations.by_epoch(RESULTS, method).mean(axis=1)
        return means.iloc[-1] / means.iloc[0]

    assert max(map(left, ("gmbm-all-layers-0", "gmbm-all-layers-100", "head-all-0.1"))) < 0.3
    assert left("head-all-0") > 0.8


def test_no_penalty_helps_and_a_larger_weight_does_more_harm():
    assert -1 < lead("gmbm", "gmbm-lambda-0").low < lead("gmbm", "gmbm-lambda-0").high < -0.25
    assert lead("gmbm", "abil").high < 1
    assert all(lead(*pair).gain < 0 for pair in explanations.UNPENALISED.items())
    small = [name for name in variants.PENALTY_CONTROLS if name.endswith("-0.001")]
    assert all(mean(name) > mean(name.replace("0.001", "0.1")) for name in small)
    assert all(lead(name, "abil").high < 2 for name in variants.GSFT_READINGS)


def test_its_corrections_to_the_mathematics_are_computed_verdicts():
    tables = claim_tables(RESULTS)
    rows = [row for x in ("Mathematics", "Latent space") for row in tables[x].frame.to_numpy()]
    for words in ("Proposition 1", "equalising statistical noise", "near-zero cosines"):
        assert [verdict for claim, verdict, _ in rows if words in claim] == [FAILS]


def test_per_value_abil_does_not_help_when_every_layer_learns():
    assert all(lead("abil-per-value", "abil", x).gain < 0 for x in (FACES, *plan.TUNED_UTKFACE))
