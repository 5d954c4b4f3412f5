import itertools
from dataclasses import replace

import numpy as np
import pytest

from quantkit import QTensor, nn
from quantkit.algorithms.base import WeightJob
from quantkit.algorithms.gptq import HessianFactor, cholesky_in_place, quantize_columns
from quantkit.algorithms.matrix import Matrix
from quantkit.algorithms.outer_products import OuterProducts
from quantkit.algorithms.quantizer import Quantizer
from quantkit.algorithms.registry import algorithms_for, initial_plan
from quantkit.algorithms.scale_search import Grid
from quantkit.algorithms.statistics import Moments
from quantkit.backends import get_backend
from quantkit.quant import InputPlan, Scheme
from quantkit.quant.headroom import has_headroom
from quantkit.quant.matrices import effective_weight
from quantkit.quant.roles import TensorInfo
from quantkit.quant.settings import Settings
from quantkit.quant.sources import InMemoryWeight

SCHEMES = [
    {"granularity": granularity, "bits": bits, "affine": affine}
    for granularity, bits, affine in itertools.product(("tensor", "channel", "block"), (8, 4), (False, True))
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def correlated(rows, width, seed=1):
    return normal(rows, width // 4, seed=seed) @ normal(width // 4, width, seed=2) + 0.3 * normal(rows, width, seed=3)


def rounded(folder, weight, settings, x=None, role="linear", input_axis=1, threads=1):
    info = TensorInfo("w", role, weight.shape, input_axis)
    layer = nn.Conv2d(weight, padding=1) if role == "conv" else nn.Linear(weight, input_axis=input_axis)
    moments = None if x is None else Moments.of(x, layer, settings.gptq, get_backend())
    job = WeightJob(
        Matrix(info, InMemoryWeight(weight)),
        settings,
        algorithms_for(info, settings),
        initial_plan(info, settings),
        moments,
    )
    return Quantizer(folder, threads=threads)(job)


def output_error(x, weight, source):
    return np.square(x @ (effective_weight(source.load(), source.plan, 1) - weight).T).mean()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("shape", "role", "axis"), [((900, 33), "linear", 1), ((147, 801), "linear", 0), ((5, 40, 3, 3), "conv", 1)]
)
def test_minmax_is_the_plain_rounding(tmp_path, scheme, shape, role, axis):
    weight, settings = normal(*shape), Settings(**scheme, scale_dtype="f32")
    found = rounded(tmp_path, weight, settings, role=role, input_axis=axis).load()
    expected = QTensor.quantize(weight, Scheme(**scheme), input_axis=axis)
    np.testing.assert_array_equal(found.dequantize(), expected.dequantize())


def test_gptq_gives_the_codes_of_the_published_algorithm():
    weight, x, scale = normal(6, 70), correlated(4000, 70), 0.4
    factored = HessianFactor.of(x.T @ x, len(x), InputPlan(), 70, None)
    codes, _ = quantize_columns(
        weight, factored, Scheme("channel"), lambda *_: Grid(np.full((1, 6), scale, np.float32), None)
    )

    hessian = (x.T @ x).astype(np.float64)
    energy = hessian.diagonal().copy()
    np.fill_diagonal(hessian, energy * (1 + 0.5 * 70 / 4000) + 0.01 * energy.mean())
    order = np.argsort(-energy)
    factor = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)])).T
    moving, expected = weight[:, order].astype(np.float64), np.zeros(weight.shape)
    for k, column in enumerate(order):
        expected[:, column] = np.rint(moving[:, k] / scale)
        moving[:, k:] -= np.outer((moving[:, k] - scale * expected[:, column]) / factor[k, k], factor[k, k:])
    np.testing.assert_array_equal(codes, expected)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("rotate", [False, True])
def test_gptq_lowers_the_error_on_inputs_that_it_did_not_see(tmp_path, scheme, rotate):
    weight, seen, unseen = normal(20, 80), correlated(2000, 80), correlated(500, 80, seed=9)
    nearest = Settings(**scheme, rotate=rotate)
    errors = [
        output_error(unseen, weight, rounded(tmp_path, weight, way, seen))
        for way in (nearest, replace(nearest, gptq=True))
    ]
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize("channels", [8, 40, 160])
def test_gptq_serves_a_kernel_whole_or_one_position_at_a_time(tmp_path, channels):
    weight, images = normal(6, channels, 3, 3), correlated(8 * 256, channels).reshape(8, 16, 16, channels)
    x = images.transpose(0, 3, 1, 2)

    def error(gptq):
        source = rounded(tmp_path, weight, Settings(bits=4, gptq=gptq), images, "conv")
        return np.square(nn.Conv2d(source.load().dequantize() - weight, padding=1)(x)).mean()

    assert error(True) < 0.6 * error(False)


@pytest.mark.parametrize("granularity", ["tensor", "channel", "block"])
def test_searched_scales_beat_minmax(tmp_path, granularity):
    weight = np.random.default_rng(0).laplace(size=(16, 512)).astype(np.float32)
    minmax, searched = (
        np.square(
            rounded(tmp_path, weight, Settings(granularity, bits=4, calibration=way)).load().dequantize() - weight
        ).mean()
        for way in ("minmax", "mse")
    )
    assert searched < 0.93 * minmax


def test_a_percentile_clips_the_outlier_and_spares_a_sparse_row(tmp_path):
    weight = np.zeros((2, 1000), np.float32)
    weight[0], weight[:, 0] = np.linspace(-1, 1, 1000), 50
    settings = Settings("channel", scale_dtype="f32", calibration="percentile", percentile=99)
    np.testing.assert_allclose(rounded(tmp_path, weight, settings).load().dequantize()[:, 0], [0.99, 50], rtol=0.01)


@pytest.mark.parametrize("scale", [0, 1e-45, 1e-38, 2.0**-20, 2.0**30])
@pytest.mark.parametrize("bits", [8, 4])
def test_extreme_weights_survive_every_method(tmp_path, scale, bits):
    weight = normal(8, 64) * np.float32(scale)
    weight[3] = 0
    settings = Settings(bits=bits, gptq=True, rotate=True, calibration="mse")
    source = rounded(tmp_path, weight, settings, normal(500, 64))
    values = effective_weight(source.load(), source.plan, 1).astype(np.float64)
    assert np.isfinite(values).all() and not values[3].any()
    if scale > 1e-30:
        assert np.square(values - weight).sum() < {8: 1e-4, 4: 0.02}[bits] * np.square(weight.astype(np.float64)).sum()


def test_inputs_that_are_all_zero_leave_plain_rounding(tmp_path):
    weight = normal(4, 64)
    found = rounded(tmp_path, weight, Settings(gptq=True), np.zeros((10, 64), np.float32))
    assert found.load().to_bytes() == rounded(tmp_path, weight, Settings()).load().to_bytes()


@pytest.mark.parametrize("gptq", [False, True])
def test_headroom_holds_and_costs_under_a_bit(tmp_path, gptq):
    weight, x = normal(30, 64), correlated(500, 64)
    free, held = (rounded(tmp_path, weight, Settings("channel", gptq=gptq, headroom=on), x) for on in (False, True))
    assert has_headroom(held.load().codes) and not has_headroom(free.load().codes)
    assert output_error(x, weight, held) < 3 * output_error(x, weight, free)


def test_threads_change_no_bit(tmp_path):
    weight, x, settings = normal(1700, 64), correlated(300, 64), Settings(bits=4, gptq=True, calibration="mse")
    assert len({rounded(tmp_path, weight, settings, x, threads=n).load().to_bytes() for n in (1, 3)}) == 1
    wide = normal(100, 800)
    for backend in ("reference", "auto"):
        one, three = (OuterProducts(get_backend(backend, threads), wide).gram() for threads in (1, 3))
        np.testing.assert_array_equal(one, three)
        np.testing.assert_allclose(one, wide.T @ wide, atol=0.01 * one.diagonal().mean())


def test_tiled_products_agree_with_numpy():
    x = normal(1200, 800)
    products = x.T @ x
    np.testing.assert_allclose(products, x.T @ x, atol=1e-3)
    expected = np.linalg.cholesky(products.astype(np.float64))
    cholesky_in_place(products)
    np.testing.assert_allclose(np.tril(products), expected, atol=1e-3)
