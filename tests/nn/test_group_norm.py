import numpy as np
import pytest

from quantkit import InputError, nn

SHAPES = [(3, 6), (2, 6, 5), (2, 6, 3, 4), (1, 6, 2, 3, 2)]


def in_float64(x, weight, bias, groups=2):
    runs = x.reshape(len(x), groups, -1)
    standard = (runs - runs.mean(-1, keepdims=True)) / np.sqrt(runs.var(-1, keepdims=True) + 1e-5)
    along = (-1, *[1] * (x.ndim - 2))
    return standard.reshape(x.shape) * weight.reshape(along) + bias.reshape(along)


def central_differences(function, at):
    steps = 1e-5 * np.eye(at.size).reshape(-1, *at.shape)
    return np.array([function(at + step) - function(at - step) for step in steps]).reshape(at.shape) / 2e-5


@pytest.mark.parametrize("mean", [0, 1000])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_gradients_are_those_of_the_definition(ops, shape, mean):
    random = np.random.default_rng(0)
    x, dy = (mean + random.standard_normal(shape)).astype(np.float32).astype(float), random.standard_normal(shape)
    weight, bias = random.standard_normal((2, 6))
    norm = nn.GroupNorm(2, weight, bias, trainable=True)
    y, backward = norm.vjp(x, backend=ops)
    dx, grads = backward(dy)
    assert np.array_equal(y, norm(x, backend=ops))
    for actual, expected in (
        (y, in_float64(x, weight, bias)),
        (dx, central_differences(lambda v: (in_float64(v, weight, bias) * dy).sum(), x)),
        (grads["weight"], central_differences(lambda v: (in_float64(x, v, bias) * dy).sum(), weight)),
        (grads["bias"], central_differences(lambda v: (in_float64(x, weight, v) * dy).sum(), bias)),
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * np.abs(expected).max())


def test_only_what_is_trainable_and_present_has_a_gradient():
    x = np.random.default_rng(0).standard_normal((2, 4, 3))
    assert nn.GroupNorm(2, np.ones(4), np.zeros(4)).vjp(x)[1](x)[1] == {}
    assert list(nn.GroupNorm(2, np.ones(4), None, trainable=True).vjp(x)[1](x)[1]) == ["weight"]


def test_the_backward_pass_keeps_its_own_copy_of_the_input():
    x, dy = np.random.default_rng(0).standard_normal((2, 2, 4), np.float32)
    _, backward = nn.GroupNorm(1).vjp(x)
    expected = backward(dy)[0].copy()
    x[:] = 0
    assert np.array_equal(backward(dy)[0], expected)


def test_refusals():
    for call, words in (
        (lambda: nn.GroupNorm(4, np.ones(6), np.ones(6)), "4 groups do not divide 6 channels"),
        (lambda: nn.GroupNorm(4)(np.ones((1, 6, 2))), "4 groups do not divide 6 channels"),
        (lambda: nn.GroupNorm(0), "num_groups"),
        (lambda: nn.GroupNorm(2, np.ones(6))(np.ones((1, 4, 6))), "6 channels, not 4"),
        (lambda: nn.GroupNorm(2)(np.ones(6)), "batch, channels"),
        (lambda: nn.GroupNorm(2).vjp(np.ones((1, 6, 2)))[1](np.ones((1, 2, 6))), "gradient must be of shape"),
    ):
        with pytest.raises(InputError, match=words):
            call()
