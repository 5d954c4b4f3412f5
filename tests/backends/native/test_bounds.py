"""The extension trusts no argument. Here a wrong one must not end the process; scripts/sanitize sees any stray read."""

import itertools

import numpy as np
import pytest

from quantkit.base.errors import InputError
from support.backends import kernel_set_params
from support.operands import normal

ext = pytest.importorskip("quantkit._native")


def ints(*values):
    return np.array(values, np.int32)


def wrong_values(right):
    yield None
    if isinstance(right, bool):
        yield not right
    elif isinstance(right, int):
        yield from (-(2**63), -1, 0, 1, right - 1, right + 1, 2 * right + 1, 2**62)
    elif isinstance(right, np.ndarray):
        yield from (right.ravel()[:1].reshape(()), right.ravel(), right[None], right[::-1], right.T.copy())
        yield from (right.astype(dtype) for dtype in (np.int8, np.float16, np.int32, np.float32, np.float64))
        for axis, size in enumerate(right.shape):
            yield from (right.take(range(count), axis, mode="wrap") for count in (0, size - 1, size + 1))
        for index, value in itertools.product((0, -1), (-(2**31), -1, 1000, 2**31 - 1)):
            if right.dtype == np.int32:
                yield np.where(np.arange(right.size).reshape(right.shape) == index % right.size, np.int32(value), right)


def codes(v, rows=6, width=40, block=16, bits=8):
    grid = (rows, -(-width // block))
    arrays = np.ones((rows, width), np.int8), np.ones(grid, np.float16), np.ones(grid, np.int8)
    return ext.Weights(*map(v, arrays), v(block), v(bits))


def transforms(v, width=40):
    return [ext.Transform(v(normal(width)), v(0)), ext.Transform(None, v(8))]


def plan(v, width=40, affine=False):
    return ext.InputPlan(transforms(v, width), v(True), v(affine), v(0.5), v(0))


def row_norm(v, width):
    return ext.Norm(ext.NormKind.layer, v(normal(width)), v(normal(width)), 1e-5)


def window(v):
    return ext.Window((v(3), v(2)), (v(1), v(2)), (v(2), v(1)), (v(1), v(0), v(1), v(2)))


def linear(engine, v):
    for weights, affine in ((codes(v, bits=4), False), (codes(v, block=40), True)):
        matrix = ext.Matrix(engine, v(weights), v(normal(6)), plan(v, affine=affine), v(False))
        engine.linear(v(normal(3, 40)), v(matrix), ext.Activation.relu, v(normal(3, 6)))
    gated = ext.Matrix(engine, ext.Weights(v(normal(6, 7))), None, ext.InputPlan([], v(False), False, None, 0), True)
    engine.linear(v(normal(13, 7)), gated, ext.Activation.silu, None)
    engine.grouped_linear(v(normal(4, 7)), [gated, v(gated)], v(ints(0, 1, 3)), v(ints(3, 0, 3)), ext.Activation.silu)


def attention(engine, v):
    norms = row_norm(v, 8), row_norm(v, 8)
    layer = ext.Attention(
        v(4), v(2), v(8), 1.0, v(True), v(3), v(normal(4)), 1.0, *norms, v(normal(4, 5)), v(2), 3.0, v(normal(4))
    )
    other = ext.Attention(4, v(2), v(8), 1.0, True, None, None, 1.0, None, None, None, None, 0.0, None)
    for cache in (None, ext.KvCache(engine, other, v(2), v(6))):
        engine.attention(v(normal(5, 64)), v(layer), v(ints(0, 2, 5)), v(ints(0, 1, 3, 4, 5)), cache, None)
    padded = ext.Attention(4, 2, 8, 1.0, False, None, None, 1.0, None, None, None, v(1), 0.0, None)
    engine.attention(normal(5, 64), padded, ints(0, 2, 5), ints(0, 1, 0, 1, 2), None, v(ints(1, 3)))
    delta_net = ext.DeltaNet(v(1), v(2), v(4), v(3), v(normal(3, 14)), v(normal(2)), v(normal(2)), row_norm(v, 3))
    engine.delta_net(v(normal(5, 20)), v(normal(5, 4)), v(delta_net), v(ints(0, 1, 5)), v(normal(2, 52)))


def rows(engine, v):
    x = normal(5, 40)
    engine.embed(v(ints(0, 5)), ext.Table(codes(v), transforms(v)))
    engine.norm(v(x), row_norm(v, 40))
    engine.add(v(x), v(x))
    engine.multiply(v(x), v(x))
    engine.activate(v(x), ext.Activation.gelu)
    engine.concat([v(x), v(x)])
    engine.take_rows(v(x), v(ints(4, 0)))
    engine.sum_rows(v(x), v(ints(4, 0, 1, 1).reshape(2, 2)), v(normal(2, 2)))
    engine.scale(v(x), 2.0)
    engine.prepend_row(v(x[None]), v(x[0]))
    engine.pool_tokens(v(x), v(ints(0, 2, 5)), ext.TokenPooling.last)
    engine.argmax(v(x))
    engine.compare_logits(v(x), v(x), v(ints(0, 1, 2, 3, 39)))


def images(engine, v):
    x = normal(2, 6, 5, 16)
    conv = ext.Conv(engine, [codes(v, width=96)], [v(normal(6))], plan(v, 16), window(v), v(16), v(True))
    conv.run(engine, v(x), v(normal(2, 2)), ext.Activation.none, v(normal(2, 3, 4, 6)), v(True))
    static_plan = ext.InputPlan([], v(True), v(True), v(0.5), v(0))
    depthwise = ext.Depthwise(v(normal(6, 16)), v(normal(16)), v(normal(16)), static_plan, window(v), v(16))
    depthwise.run(engine, v(x), ext.Activation.none, v(normal(2, 3, 4, 16)))
    norm = ext.GroupNorm(v(4), v(normal(16)), v(normal(16)), 1e-5)
    engine.group_norm(v(x), norm)
    engine.group_norm_backward(v(x), v(x), norm)
    engine.pool_pixels(v(x), window(v), v(True))
    engine.to_nchw(v(x))
    engine.to_nhwc(v(x))


def weight_quantization(engine, v):
    engine.block_min_max(v(normal(3, 40)), v(16))
    engine.quantize_blocks(v(normal(3, 40)), v(16), v(normal(3, 3)), v(np.ones((3, 3), np.int8)), v(-8), v(7))


def replacing(position, wrong):
    """Passes every value on, save the one at this position."""
    counter = itertools.count()
    return lambda right: wrong if next(counter) == position else right


@pytest.mark.parametrize("kernels", kernel_set_params())
@pytest.mark.parametrize("calls", [linear, attention, rows, images, weight_quantization])
def test_each_argument_wrong_in_turn(kernels, calls):
    engine, arguments = ext.Engine(kernels, 2), []
    calls(engine, lambda right: arguments.append(right) or right)
    refused = set()
    for position, right in enumerate(arguments):
        for wrong in wrong_values(right):
            try:
                calls(engine, replacing(position, wrong))
            except (InputError, TypeError):
                refused.add(position)
    assert len(refused) >= len(arguments) - 3


def test_an_object_that_was_never_constructed_is_refused():
    engine = ext.Engine("portable", 1)
    with pytest.warns(RuntimeWarning), pytest.raises(TypeError):
        engine.linear(normal(1, 4), ext.Matrix.__new__(ext.Matrix), ext.Activation.none, None)


def test_a_recording_keeps_its_arrays_and_layers_alive():
    def recorded():
        engine, x = ext.Engine("portable", 2), normal(300, 400)
        return ext.record(lambda: engine.add(x, x))

    recording, result = recorded()
    result[...] = 0
    recording.replay()
    np.testing.assert_array_equal(result, 2 * normal(300, 400))
