"""Each sentence of the report that judges is held to the committed results."""

from pathlib import Path

import pytest

from gmbm_utils.study import plan, theory, variants
from gmbm_utils.study.report import trial, verdicts
from gmbm_utils.study.report.claims import main_verdicts
from gmbm_utils.study.report.lines import Pair
from gmbm_utils.study.results import Results

RESULTS = Results(Path(__file__).parents[2] / "figures/full")


def lead(*pair):
    return Pair(*pair).difference(RESULTS)


def mean(method, metric="unbiased"):
    return RESULTS.values("fb-cmnist", 0.99, method, metric).mean()


@pytest.fixture(scope="module")
def found():
    return main_verdicts(RESULTS)


def test_the_claims_that_it_calls_true_hold(found):
    assert {found[name] for name in ("erm", "table", "abil", "SBA")} == {verdicts.HOLDS}


def test_the_claims_that_it_calls_false_fail(found):
    assert {found[name] for name in ("badd", "gsft", "MABA")} == {verdicts.FAILS}


def test_on_digits_gmbm_cannot_be_told_from_badd_and_bc_bb_leads_both():
    assert not lead("gmbm", "badd").is_resolved and lead("gmbm", "bc-bb").high < 0
    assert lead("badd", "bc-bb").gain < 0


def test_attention_has_no_clear_lead_over_the_mean():
    assert lead("gmbm", "gmbm-mean").low < 0


def test_on_faces_the_lead_over_badd_shows_by_seed_but_not_over_the_pooled_images(found):
    assert found["faces, badd"] == verdicts.INCONCLUSIVE
    assert lead("gmbm", "badd", plan.TUNED_CELEBA).low > 0


def test_the_releases_encoders_give_the_same_verdicts_on_faces(found):
    assert trial.celeba_verdict(RESULTS, "erm", "gmbm-skewed").verdict == found["faces, erm"]
    with_releases_encoders = trial.celeba_verdict(RESULTS, "badd-skewed", "gmbm-skewed")
    assert with_releases_encoders.verdict == found["faces, badd"]


def test_the_penalty_adds_nothing_on_faces():
    assert abs(trial.pooled_lead(RESULTS, "gmbm", "gmbm-lambda-0").gain) < 0.2


def test_per_value_abil_helps_on_a_frozen_backbone_alone():
    assert lead("abil-per-value", "abil", "utkface", "worst_group").low > 0
    assert all(lead("abil-per-value", "abil", dataset).gain < 0 for dataset in plan.TUNED_PHOTOS)


@pytest.mark.parametrize("dataset", plan.TUNED_PHOTOS)
def test_gmbm_beats_erm_when_every_layer_learns(dataset):
    assert lead("gmbm", "erm", dataset).low > 0


@pytest.mark.parametrize("metric", ["worst_group", "unbiased"])
def test_on_utkface_gmbm_beats_erm_and_cannot_be_told_from_badd(metric):
    assert lead("gmbm", "erm", "utkface-tuned", metric).low > 0
    assert not lead("gmbm", "badd", "utkface-tuned", metric).is_resolved


def test_logit_adjustment_lifts_the_worst_group_as_far_at_a_cost_to_the_others():
    assert abs(lead("gmbm", "logit-adjustment", "utkface-tuned", "worst_group").gain) < 2
    assert lead("erm", "logit-adjustment", "utkface-tuned").low > 0


def test_algorithm_1_as_printed_falls_well_short_of_the_published_figure():
    assert max(mean(name) for name in variants.RECIPE_STUDY if "as-printed" in name) < 65


def test_equal_searches_lift_gmbm_most_and_to_the_highest_mean():
    ours, *rivals = plan.SEARCHED.values()
    assert all(lead(ours, rival).gain > 0 for rival in rivals) and lead(ours, rivals[0]).high < 3
    lifts = [lead(name, usual).gain for usual, name in plan.SEARCHED.items()]
    assert lifts[0] == max(lifts)


def test_gmbm_clearly_beats_the_papers_other_baselines():
    assert all(lead("gmbm", rival).low > 0 for rival in ("end", "flac", "fairkl"))


def test_no_reading_of_the_second_stage_adds_two_points():
    assert all(lead(name, "abil").high < 2 for name in ("gmbm", *variants.GSFT_READINGS))
    assert lead("gmbm-as-printed-long", "abil-as-printed-long").high < 2


def test_the_main_comparisons_have_five_seeds():
    assert {lead("gmbm", rival).seeds for rival in ("erm", "bc-bb", "badd", "abil")} == {5}


def test_the_method_and_the_sampler_gain_far_more_together_than_apart():
    alone = [mean(name) - mean("erm-plain") for name in ("erm", "gmbm-no-sampler")]
    assert mean("gmbm") - mean("erm-plain") > 1.5 * sum(alone)


def test_sba_rates_guessing_above_erm():
    assert theory.sba_of_guessing() < RESULTS.values("fb-cmnist", 0.99, "erm", "sba").min()


def test_the_released_recipe_on_our_network_passes_the_papers_figure_with_a_smaller_lead():
    assert 74.6 < mean("gmbm-bridge") < 74.6 + 7 and mean("erm-bridge") > 25.5 + 10
    assert mean("gmbm-bridge") - mean("erm-bridge") < 74.6 - 25.5


@pytest.mark.parametrize("fusion", ["bridge", "bridge-attention"])
def test_the_released_second_stage_adds_under_two_points_on_our_network(fusion):
    both, first = Pair(f"gmbm-{fusion}", f"abil-{fusion}").scores(RESULTS)
    assert (both - first).mean() < 2
    assert mean(f"gmbm-{fusion}", "last_epoch:unbiased") < first.mean()
