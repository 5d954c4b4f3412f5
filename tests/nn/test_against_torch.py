"""Layers against torch's own."""

import numpy as np
import pytest

from quantkit import nn

pytestmark = pytest.mark.peer


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.mark.parametrize("mean", [0, 1000])
@pytest.mark.parametrize(
    ("shape", "groups"), [((4, 6), 2), ((2, 512, 999), 512), ((2, 32, 17, 9), 4), ((1, 6, 3, 4, 5), 1)]
)
def test_group_norm_and_its_gradients(torch, ops, shape, groups, mean):
    x = (mean + torch.randn(shape)).double().requires_grad_()
    weight, bias = (torch.randn(shape[1]).double().requires_grad_() for _ in range(2))
    expected, dy = torch.nn.functional.group_norm(x, groups, weight, bias), torch.randn(shape)
    expected.backward(dy.double())
    norm = nn.GroupNorm(groups, weight.detach(), bias.detach(), trainable=True)
    y, backward = norm.vjp(x.detach(), backend=ops)
    dx, grads = backward(dy)
    for ours, theirs in (
        (y, expected.detach()),
        (dx, x.grad),
        (grads["weight"], weight.grad),
        (grads["bias"], bias.grad),
    ):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * float(theirs.abs().max()))


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((6, 16, 32, 32), (12, 8, 3, 3), {"stride": (2, 3), "padding": (2, 3), "dilation": (2, 3), "groups": 2}),
        ((4, 16, 6, 6), (16, 16, 3, 3), {"padding": 2}),
        ((1, 1, 1, 1), (32, 1, 3, 3), {"padding": 1}),
        ((2, 5, 9, 8), (10, 1, 3, 2), {"groups": 5}),
        ((2, 6, 41), (4, 3, 5), {"stride": 2, "padding": 3, "dilation": 2, "groups": 2}),
    ],
)
def test_convolutions(torch, ops, shape, kernel, options):
    x, weight, bias = torch.randn(shape), torch.randn(kernel), torch.randn(kernel[0])
    layer, function = (nn.Conv2d, torch.conv2d) if len(shape) == 4 else (nn.Conv1d, torch.conv1d)
    np.testing.assert_allclose(
        layer(weight, bias, **options)(x, backend=ops), function(x, weight, bias, **options), atol=1e-3
    )


def test_pooling_and_flattening(torch, ops):
    x, window = torch.randn(2, 3, 11, 9), ((3, 2), (2, 1), 1)
    for name in ("MaxPool2d", "AvgPool2d"):
        ours = nn.Sequential(getattr(nn, name)(*window), nn.Flatten())
        np.testing.assert_allclose(ours(x, backend=ops), getattr(torch.nn, name)(*window)(x).flatten(1), atol=1e-6)


@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_transformer_encoder(torch, ops, activation, norm_first):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, 0.0, activation, batch_first=True, norm_first=norm_first)
    theirs = torch.nn.TransformerEncoder(layer, 2, torch.nn.LayerNorm(32), enable_nested_tensor=False)
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    x, mask = torch.randn(2, 7, 32), torch.arange(7) < torch.tensor([[7], [3]])
    expected = theirs(x, src_key_padding_mask=~mask).detach() * mask[..., None]
    ours = nn.TransformerEncoder.from_arrays(theirs.state_dict(), 4, activation, norm_first)
    np.testing.assert_allclose(ours(x, mask, backend=ops), expected, atol=1e-4)
