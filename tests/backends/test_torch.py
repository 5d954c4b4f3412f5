"""Each backend against torch, which shares no code and no reading of the definitions with us."""

from dataclasses import replace

import numpy as np
import pytest

from quantkit.backends import Sequences
from quantkit.backends.specs import AttentionSpec, NormSpec, PoolSpec
from support.backends import run, run_conv
from support.convolutions import GEOMETRIES
from support.operands import normal

pytestmark = pytest.mark.peer


@pytest.fixture
def torch():
    import torch

    return torch


def wide(torch, array):
    return torch.from_numpy(array.astype(np.float64))


def channels_first(torch, array):
    return wide(torch, np.moveaxis(array, -1, 1))


def assert_close(actual, expected, share=1e-5):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_convolution(ops, torch, geometry):
    functional = torch.nn.functional
    x, spec = GEOMETRIES[geometry].operands("f32")
    padded = functional.pad(channels_first(torch, x), spec.padding[2:] + spec.padding[:2])
    weight, bias = wide(torch, spec.weight), wide(torch, spec.bias)
    expected = functional.conv2d(padded, weight, bias, spec.stride, 0, spec.dilation, spec.groups)
    assert_close(run_conv(ops, x, spec), expected.movedim(1, -1))


@pytest.mark.parametrize("window", [((3, 3), (2, 2), (1, 1)), ((2, 3), (1, 2), (0, 1))], ids=str)
def test_pooling(ops, torch, window):
    x, functional = normal(2, 9, 8, 5) - 2, torch.nn.functional
    for kind, pool in (("max", functional.max_pool2d), ("average", functional.avg_pool2d)):
        expected = pool(channels_first(torch, x), *window)
        assert_close(run(ops, "pool_pixels", x, PoolSpec(kind, *window)), expected.movedim(1, -1))


@pytest.mark.parametrize(
    ("shape", "groups"), [((4, 12), 3), ((2, 50, 32), 32), ((3, 9, 7, 34), 2), ((2, 3, 4, 5, 6), 1)], ids=str
)
@pytest.mark.parametrize("mean", [0, 1000])
def test_group_norm_and_its_gradients(ops, torch, shape, groups, mean):
    x, dy = normal(*shape) + mean, normal(*shape, seed=1)
    spec = NormSpec("group", normal(shape[-1], seed=2), normal(shape[-1], seed=3), groups=groups)
    leaves = [t.requires_grad_() for t in (channels_first(torch, x), wide(torch, spec.weight), wide(torch, spec.bias))]
    y = torch.nn.functional.group_norm(leaves[0].contiguous(), groups, *leaves[1:], eps=spec.eps)
    dx, dweight, dbias = torch.autograd.grad(y, leaves, channels_first(torch, dy).contiguous())
    layer = ops.pack_norm(spec)
    results = (run(ops, "norm", x, layer), *run(ops, "group_norm_backward", x, dy, layer))
    for actual, expected in zip(results, (y.movedim(1, -1), dx.movedim(1, -1), dweight, dbias), strict=True):
        assert_close(actual, expected, 1e-3 if mean else 1e-5)


def test_row_norms(ops, torch):
    functional, x = torch.nn.functional, normal(5, 67) + 1
    layer = NormSpec("layer", normal(67, seed=1), normal(67, seed=2), 0.01)
    rows, weight, bias = (wide(torch, array) for array in (x, layer.weight, layer.bias))
    for spec, expected in [
        (layer, functional.layer_norm(rows, (67,), weight, bias, 0.01)),
        (replace(layer, kind="rms", bias=None), functional.rms_norm(rows, (67,), weight, 0.01)),
        (NormSpec("l2", eps=11.0), functional.normalize(rows, eps=11.0)),
    ]:
        assert_close(run(ops, "norm", x, ops.pack_norm(spec)), expected)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_grouped_heads(ops, torch, causal):
    spec = AttentionSpec(8, 2, 24, 0.3, causal)
    qkv = normal(70, spec.input_width)
    heads = wide(torch, qkv).reshape(70, 12, 24).transpose(0, 1).split([8, 2, 2])
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=causal, scale=0.3, enable_gqa=True)
    actual = run(ops, "attention", qkv, ops.pack_attention(spec), Sequences.of(ops, [70]))
    assert_close(actual, expected.transpose(0, 1).reshape(70, -1))


def test_activations(ops, torch):
    functional, x = torch.nn.functional, np.linspace(-8, 8, 1001, dtype=np.float32)
    values = wide(torch, x)
    for name in ("relu", "gelu", "silu", "tanh", "sigmoid"):
        assert_close(run(ops, "activate", x, name), getattr(functional, name)(values), 1e-6)
    assert_close(run(ops, "activate", x, "gelu_tanh"), functional.gelu(values, approximate="tanh"), 1e-6)
