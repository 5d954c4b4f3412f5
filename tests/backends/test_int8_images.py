"""Static activations that stay int8 between convolutions give exactly what floats in between give."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from quantkit.backends.protocol import Int8Images
from quantkit.backends.specs import PoolSpec
from quantkit.quant import InputPlan
from support.convolutions import Geometry
from support.operands import normal

AFTER_RELU = InputPlan("static", affine=True, scale=0.01, zero_point=-128)
PLANS = [AFTER_RELU, InputPlan("static", affine=True, scale=0.03, zero_point=9), InputPlan("static", scale=0.02)]
GEOMETRIES = [
    Geometry((2, 32, 5, 7), (64, 32, 1, 1)),
    Geometry((3, 48, 6, 5), (32, 48, 3, 3), padding=(1, 1, 1, 1)),
    Geometry((1, 32, 9, 8), (64, 16, 2, 3), (2, 1), (0, 2, 3, 1), (1, 2), groups=2),
    Geometry((1, 16, 1, 3), (128, 16, 1, 1)),
    Geometry((2, 256, 4, 4), (160, 256, 3, 3), padding=(1, 1, 1, 1)),  # too large to stay in the cache
    Geometry((1, 24, 4, 4), (19, 24, 3, 3)),  # whose sizes only the float path takes
]


@pytest.fixture
def native(ops):
    if ops.name != "native":
        pytest.skip("only the native backend keeps images in int8")
    return ops


def quantized(x, plan):
    steps = np.rint(x * (np.float32(1) / np.float32(plan.scale))) + plan.zero_point
    return Int8Images(steps.clip(-128 if plan.affine else -127, 127).astype(np.int8), plan)


@pytest.mark.parametrize("plan", PLANS, ids=["after_relu", "affine", "symmetric"])
@pytest.mark.parametrize("kind", ["channel-dynamic", "block32-dynamic"])
def test_int8_inputs_residuals_and_outputs(native, plan, kind):
    for geometry, activation in itertools.product(GEOMETRIES, (None, "relu", "gelu")):
        x, spec = geometry.operands(kind)
        layer_plan = plan if kind.startswith("channel") else PLANS[-1]
        layer, codes = native.pack_conv(replace(spec, plan=layer_plan)), quantized(x, layer_plan)
        added = quantized(normal(*spec.output_shape(x.shape), seed=1), PLANS[1])
        for residual in (None, added.dequantize(), added):
            expected = native.conv(x, layer, activation, None if residual is None else added.dequantize())
            floats = native.conv_with_ranges(codes, layer, activation, residual, False, None)[0]
            np.testing.assert_array_equal(floats, expected)
            result = native.conv_with_ranges(codes, layer, activation, residual, False, None, plan)[0]
            assert isinstance(result, Int8Images) == (activation != "gelu" and geometry is not GEOMETRIES[-1])
            if isinstance(result, Int8Images):
                np.testing.assert_array_equal(result.codes, quantized(expected, plan).codes)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_output_that_is_not_finite_stays_float(native, bad):
    x, spec = GEOMETRIES[0].operands("channel-dynamic")
    layer, residual = native.pack_conv(replace(spec, plan=AFTER_RELU)), normal(*spec.output_shape(x.shape))
    residual[1, 2, 3, 40] = bad
    result = native.conv_with_ranges(x, layer, "relu", residual, False, None, AFTER_RELU)[0]
    np.testing.assert_array_equal(result, native.conv(x, layer, "relu", residual))


@pytest.mark.parametrize("channels", [3, 64, 100])
def test_max_pooling(native, channels):
    codes, spec = quantized(normal(2, 7, 6, channels), PLANS[1]), PoolSpec("max", (3, 3), (2, 2), (1, 1))
    pooled = native.pool_pixels(codes, spec)
    np.testing.assert_array_equal(pooled.dequantize(), native.pool_pixels(codes.dequantize(), spec))
