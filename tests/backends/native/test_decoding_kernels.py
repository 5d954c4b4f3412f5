"""The fused operations of a recorded decode step, beside the Python code that defines them."""

import numpy as np
import pytest

from quantkit import InputError, nn
from quantkit.graph import primitives
from support.backends import backend_named, kernel_set_params
from support.operands import normal


@pytest.fixture(params=kernel_set_params())
def ops(request):
    return backend_named(request.param)


def experts(count=7, **settings):
    def mlp(seed):
        gate, up = (nn.Linear(normal(24, 40, seed=seed + each), normal(24, seed=seed)) for each in (0, 100))
        return nn.GatedMlp(nn.Fused([gate, up], gated=True), nn.Linear(normal(40, 24, seed=seed)), "silu")

    return nn.quantize(nn.Experts([mlp(seed) for seed in range(count)], **settings))


@pytest.mark.parametrize("tokens", [1, 3, 50])
@pytest.mark.parametrize(
    "settings", [{"top_k": 3}, {"top_k": 1, "normalize": False, "scales": normal(7)}, {"top_k": 7}]
)
def test_experts_give_the_same_bits(ops, tokens, settings):
    layer, x, logits = experts(**settings), normal(tokens, 40), 3 * normal(tokens, 7, seed=1)
    logits[0] = np.round(logits[0] / 6)  # ties
    logits[2:3, 4] = np.nan
    expected = layer.forward(ops, x, logits)
    np.testing.assert_array_equal(ops.experts(x, logits, layer.packed(ops)), expected)
    assert np.isnan(expected).any(axis=1).tolist() == [token == 2 for token in range(tokens)]


def test_recorded_experts_are_routed_again(ops):
    layer, x, logits = experts(top_k=2), normal(2, 40), normal(2, 7)
    expected = layer.forward(ops, x, -logits)
    assert layer.packed(ops)
    replay = ops.record(lambda: layer.forward(ops, x, logits))
    ops.write(logits, -logits)
    np.testing.assert_array_equal(replay(), expected)
    with pytest.raises(InputError):
        ops.experts(x, normal(2, 6), layer.packed(ops))


@pytest.mark.parametrize(("heads", "size"), [(1, 3), (6, 64), (2, 90)])
def test_cross_attention(ops, heads, size):
    offsets = np.int32([0, 1, 131, 431, 440])
    q, k, v = (normal(rows, heads, size, seed=seed) for seed, rows in enumerate((4, 440, 440)))
    k[200] *= 30  # so that the parts of one sequence have very different peaks
    v[435, 0, 1] = k[3, 0, 0] = np.nan
    expected = primitives.attention.compute(np, q, k, v, np.arange(5), offsets, 0.3)
    np.testing.assert_allclose(actual := ops.cross_attention(q, k, v, offsets, 0.3), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(
        ops.cross_attention(q[2:3], k[131:431], v[131:431], np.int32([0, 300]), 0.3), actual[2:3]
    )
    with pytest.raises(InputError):
        ops.cross_attention(q, k, v, offsets + 1, 0.3)
