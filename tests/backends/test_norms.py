from dataclasses import replace

import numpy as np
import pytest

from quantkit.backends.specs import NormSpec
from quantkit.base.errors import InputError
from support import formulas
from support.backends import run
from support.operands import normal, uneven

GROUPED = [((2, 6), 3), ((3, 5, 4), 1), ((2, 7, 3, 34), 2), ((1, 700, 40), 40), ((2, 2, 3, 4, 96), 32), ((1, 1, 3), 1)]


def normed(ops, x, spec):
    return run(ops, "norm", x, ops.pack_norm(spec))


def group_spec(channels, groups):
    return NormSpec("group", normal(channels, seed=1), normal(channels, seed=2), groups=groups)


@pytest.mark.parametrize("kind", ["layer", "rms", "l2"])
def test_row_norms(ops, kind):
    for shape in [(1, 1), (3, 7), (33, 16), (2, 3, 67), (5, 577), (2, 4099)]:
        weight, bias = normal(shape[-1], seed=1), normal(shape[-1], seed=2)
        for vectors, eps in [
            ((None, None), 1e-12),
            ((weight, None), 1e-5),
            ((weight, bias), 0.3),
            ((None, bias), 50.0),
        ]:
            x, spec = uneven(*shape), NormSpec(kind, *vectors, eps)
            formulas.assert_within(normed(ops, x, spec), *formulas.norm(x, spec), f"{shape}, {eps}")


@pytest.mark.parametrize("kind", ["layer", "group"])
def test_a_large_mean_does_not_swamp_the_variance(ops, kind):
    x, spec = normal(2, 300, 64) + 1000, NormSpec(kind, groups=4 if kind == "group" else 1)
    formulas.assert_within(normed(ops, x, spec), *formulas.norm(x, spec))


@pytest.mark.parametrize("kind", ["layer", "rms", "l2", "group"])
def test_zeros_stay_zero_and_nan_stays_in_its_row(ops, kind):
    x = normal(3, 37)
    x[0], x[1, 36] = 0, np.nan
    y = normed(ops, x, NormSpec(kind))
    assert (y[0] == 0).all() and np.isnan(y[1]).all() and np.isfinite(y[2]).all()


@pytest.mark.parametrize(("shape", "groups"), GROUPED, ids=str)
def test_group_norm(ops, shape, groups):
    x, spec = uneven(*shape), group_spec(shape[-1], groups)
    for variant in (spec, replace(spec, bias=None), replace(spec, weight=None, bias=None, eps=0.5)):
        formulas.assert_within(normed(ops, x, variant), *formulas.norm(x, variant))


@pytest.mark.parametrize(("shape", "groups"), GROUPED, ids=str)
@pytest.mark.parametrize("mean", [0, 1000])
@pytest.mark.parametrize("weighted", [True, False])
def test_group_norm_gradients_match_finite_differences(ops, shape, groups, mean, weighted):
    x, dy = normal(*shape) + mean, normal(*shape, seed=3)
    spec = group_spec(shape[-1], groups) if weighted else NormSpec("group", groups=groups)
    dx, dweight, dbias = run(ops, "group_norm_backward", x, dy, ops.pack_norm(spec))
    assert dx.shape == shape
    for seed in (4, 5, 6):
        direction = normal(*shape, seed=seed).astype(np.float64)
        above, below = (formulas.norm(x + step * direction, spec)[0] for step in (1e-6, -1e-6))
        slope = ((above - below) * dy).sum() / 2e-6
        assert (dx * direction).sum() == pytest.approx(slope, abs=1e-4 * np.linalg.norm(dx * direction) + 1e-4)
    unit = formulas.norm(x, replace(spec, weight=None, bias=None))[0]
    for gradient, terms in ((dweight, unit * dy), (dbias, dy.astype(np.float64))):
        sums = terms.reshape(-1, shape[-1]).sum(0)
        formulas.assert_within(gradient, sums, 2e-4 * np.abs(sums).max())


def test_wrong_shapes_are_refused(ops):
    weight = normal(6)
    for x, spec in [
        (normal(2, 5), NormSpec("layer", weight)),
        (normal(2, 7), NormSpec("rms", weight)),
        (normal(2, 0), NormSpec("layer")),
        (normal(2, 3, 10), NormSpec("group", groups=4)),
        (normal(2, 3, 12), NormSpec("group", weight, groups=3)),
        (normal(6), NormSpec("group", weight, groups=3)),
    ]:
        with pytest.raises(InputError):
            normed(ops, x, spec)
    with pytest.raises(InputError):
        run(ops, "group_norm_backward", normal(2, 3, 6), normal(2, 2, 6), ops.pack_norm(group_spec(6, 2)))
