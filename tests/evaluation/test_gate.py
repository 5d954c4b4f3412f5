import math

import pytest

from quantkit import InputError
from quantkit.evaluation.gate import Requirement, finite_checks, judge, parse_requirements
from quantkit.evaluation.intervals import Estimate

KL = Estimate(0.004, 0.003, 0.005, True)


def verdict(text, estimate=KL, units=8):
    return judge(Requirement.parse(text), {"kl": estimate}, units, "window")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("kl<=0.005", ("kl", "value", "<=", 0.005)),
        ("  KL.High \u2264 5E-3 ", ("kl", "high", "<=", 0.005)),
        ("kl\u00a0< 0,005", ("kl", "value", "<", 0.005)),
        ("accuracy_delta.low >= \u22120.7 %", ("accuracy_delta", "low", ">=", -0.007)),
        ("float.perplexity>19", ("float.perplexity", "value", ">", 19)),
        ("bytes<=145MB", ("bytes", "value", "<=", 145e6)),
    ],
)
def test_requirements_are_read_as_people_write_them(text, parts):
    found = Requirement.parse(text)
    assert (found.metric, found.bound, found.comparison, found.threshold) == parts


@pytest.mark.parametrize(
    "text", ["kl", "", "kl<=nan", "kl<=inf", "kl<=1e999", "kl=0.1", "kl<=1,005", "kl<=1_0", "kl<=5MB", "kl<=1 2", 5]
)
def test_what_is_no_requirement_is_refused(text):
    with pytest.raises(InputError, match="is not a requirement"):
        parse_requirements(text, ["kl"])


def test_an_unknown_metric_names_its_nearest():
    with pytest.raises(InputError, match="Did you mean 'top1_agreement'"):
        parse_requirements(["top1_agrement>=0.9"], ["kl", "top1_agreement"])


@pytest.mark.parametrize(
    ("text", "passed"),
    [
        ("kl<=0.004", True),
        ("kl<0.004", False),
        ("kl>=0.004", True),
        ("kl.high<=0.0045", False),
        ("kl.high<=0.005", True),
        ("kl.low>=0.0035", False),
    ],
)
def test_the_named_bound_is_judged(text, passed):
    assert verdict(text).passed is passed


@pytest.mark.parametrize("text", ["kl<=1", "kl>=0", "kl.high<=1", "kl.low>=0"])
@pytest.mark.parametrize("estimate", [Estimate(math.nan), Estimate(math.inf), Estimate(math.nan, 0.0, 0.1, True), None])
def test_no_figure_never_passes(text, estimate):
    check = verdict(text, estimate)
    assert not check.passed
    assert check.reason


def test_an_unreliable_interval_fails_its_bounds_and_leaves_the_value():
    shaky = Estimate(0.004, 0.003, 0.005, False)
    bound, value = verdict("kl.high<=1", shaky), verdict("kl<=1", shaky)
    assert (bound.passed, value.passed) == (False, True)
    assert "unreliable" in bound.reason
    assert bound.units_needed == 32
    assert not verdict("kl.high<=1", Estimate(0.004)).passed


@pytest.mark.parametrize("text", ["kl<=4.25", "kl.high<=4.25", "kl<=3.75", "kl>=3.75"])
def test_a_margin_of_a_quarter_of_the_reach_needs_sixteen_times_the_data(text):
    check = verdict(text, Estimate(4, 3, 5, True), units=10)
    assert check.units_needed == 160
    assert "about 160 windows would decide it" in check.reason


@pytest.mark.parametrize("text", ["kl<=0.006", "kl<=0.002", "kl.high<=0.005"])
def test_a_decided_requirement_asks_for_no_more_data(text):
    assert (verdict(text).units_needed, verdict(text).reason) == (None, "")


def test_no_data_decides_a_threshold_that_is_the_figure():
    check = verdict("kl<=0.004")
    assert check.units_needed is None
    assert "no likely amount of data" in check.reason


def test_only_figures_that_are_not_finite_add_a_check():
    assert finite_checks({"kl": KL}) == []
    assert [check.passed for check in finite_checks({"kl": KL, "perplexity_ratio": Estimate(math.inf)})] == [False]
