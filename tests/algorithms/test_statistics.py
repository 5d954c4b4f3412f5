import itertools

import numpy as np
import pytest

from quantkit import Scheme, nn
from quantkit.algorithms.folding import smooth_from_log_scales, smooth_to_log_scales
from quantkit.algorithms.ranges import choose_range
from quantkit.algorithms.search.knapsack import Option, best_within
from quantkit.algorithms.smoothquant import smoothing_scales
from quantkit.algorithms.static_activations import static_plan
from quantkit.algorithms.statistics import Drift, Histogram, Moments
from quantkit.backends import get_backend
from quantkit.quant import InputPlan
from quantkit.quant.settings import CALIBRATIONS, Settings

TAILED = np.random.default_rng(0).laplace(size=200_000).astype(np.float32)


def merged(parts):
    first, *rest = map(Histogram.of, parts)
    for histogram in rest:
        first.merge(histogram)
    return first


@pytest.mark.parametrize("calibration", CALIBRATIONS)
def test_a_range_does_not_depend_on_how_the_values_came(calibration):
    parts, settings = np.split(TAILED, [5, 4000, 4007]), Settings(calibration=calibration)
    ranges = {choose_range(merged(order), settings, Scheme("tensor")) for order in (parts, parts[::-1], [TAILED])}
    assert len(ranges) == 1


def test_minmax_is_exact_and_a_percentile_is_within_a_bin():
    histogram, affine = Histogram.of(TAILED), Scheme("tensor", affine=True)
    assert choose_range(histogram, Settings(), affine) == (TAILED.min(), TAILED.max())
    settings = Settings(calibration="percentile", percentile=99)
    np.testing.assert_allclose(choose_range(histogram, settings, affine), np.percentile(TAILED, [1, 99]), rtol=0.005)
    assert choose_range(histogram, settings, Scheme("tensor"))[1] == pytest.approx(
        np.percentile(abs(TAILED), 99), 0.005
    )


def test_the_least_error_range_is_as_good_as_trying_them_all():
    def error(high):
        return np.square(np.clip(np.rint(TAILED / (high / 127)), -127, 127) * (high / 127) - TAILED).mean()

    low, high = choose_range(Histogram.of(TAILED), Settings(calibration="mse"), Scheme("tensor"))
    assert error(max(-low, high)) < 1.02 * min(map(error, np.linspace(3, 14, 45)))


def test_an_input_that_never_woke_stays_dynamic():
    plan = InputPlan("dynamic")
    assert static_plan(plan, Histogram.of(np.zeros(9, np.float32)), Settings()) == plan
    assert static_plan(plan, Histogram.of(np.float32([-1, 0.5])), Settings()).scale == pytest.approx(1 / 127)


def test_one_loud_row_does_not_become_the_statistics():
    x = np.random.default_rng(0).standard_normal((500, 8), dtype=np.float32)
    x[0, 3] = 1e4
    assert Moments.of(x, nn.Linear(np.ones((2, 8))), False, get_backend()).mean_squares.max() < 1.5


def test_smoothing_follows_the_fourth_root_and_spares_a_dead_input():
    multipliers = smoothing_scales(np.array([1.0, 1, 1, 0]), np.ones(4)).multipliers
    assert 1 < multipliers[3] / multipliers[0] < 2.5
    loud = smoothing_scales(np.array([16.0] + [1] * 999), np.ones(1000))
    assert loud.multipliers[0] / loud.multipliers[1] == pytest.approx(0.5, rel=0.05)
    assert smooth_from_log_scales(smooth_to_log_scales(loud)) == loud
    assert smoothing_scales(np.zeros(4), np.ones(4)) is None


@pytest.mark.parametrize("seed", range(5))
def test_the_knapsack_finds_the_best_of_all_mixes(seed):
    random = np.random.default_rng(seed)
    menus = [[Option(int(random.integers(10, 99)), random.random()) for _ in range(3)] for _ in range(6)]
    totals = [(sum(o.size for o in mix), sum(o.error for o in mix)) for mix in itertools.product(*menus)]
    for size in (0, min(totals)[0], min(totals)[0] + 40, 330, 1000):
        picked = [menu[index] for menu, index in zip(menus, best_within(menus, size), strict=True)]
        room = max(size, min(totals)[0])
        assert sum(option.size for option in picked) <= room
        assert sum(option.error for option in picked) == pytest.approx(min(e for s, e in totals if s <= room))


def test_one_tokens_huge_error_does_not_decide_the_sequential_correction():
    x, errors = np.random.default_rng(0).standard_normal((2, 1000, 8), np.float32)

    def drift(values):
        layer, error = nn.Linear(np.eye(8)), Drift(values, of_outputs=True)
        return Moments.of(x, layer, True, get_backend("reference"), error=error).drift.values

    usual = drift(errors)
    np.testing.assert_allclose(usual, errors.T @ x, rtol=1e-3, atol=1e-3)
    errors[7] *= 1000
    assert np.linalg.norm(drift(errors) - usual) < 0.2 * np.linalg.norm(usual)
