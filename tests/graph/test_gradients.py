"""Each operation's gradient against finite differences, on every backend, and whole models' against torch."""

import numpy as np
import pytest

from quantkit import nn
from quantkit.algorithms.calibration.stages import run_stage, stage_count
from quantkit.backends import Sequences, get_backend
from quantkit.backends.specs import (
    ACTIVATION_FUNCTIONS,
    TOKEN_POOLINGS,
    AttentionSpec,
    DeltaNetSpec,
    NormSpec,
    PoolSpec,
    Rotary,
)
from quantkit.graph import primitives
from quantkit.graph.gradients.backend import recording
from quantkit.workflows.load import open_model
from support.backends import backend_named, device_params
from support.operands import normal
from support.tiny import write_model

LENGTHS = [70, 3, 1]
TOKENS = sum(LENGTHS)
ROPE = Rotary(np.array([1, 0.3, 0.05], np.float32), 1.1)
HEAD_NORM = NormSpec("rms", 1 + normal(8, deviation=0.2))


def linear(outputs, inputs, seed=0):
    return nn.Linear(normal(outputs, inputs, seed=seed, deviation=inputs**-0.5), normal(outputs), path=f"layer{seed}")


def attention(**options):
    layer = nn.Attention(AttentionSpec(4, 2, 8, 0.3, **options))
    return lambda ops, x: layer.forward(ops, x, Sequences.of(ops, LENGTHS)), [(TOKENS, 64)]


def convolution(channels, **options):
    layer = nn.Conv2d(normal(4, channels, 3, 2, deviation=0.3), normal(4), **options)
    return lambda ops, x: layer.forward(ops, x, "silu"), [(2, 7, 6, 4)]


def experts(**options):
    mlps = [
        nn.GatedMlp(nn.Fused([linear(6, 5, n), linear(6, 5, n + 4)], True), linear(5, 6, n + 8), "silu")
        for n in range(4)
    ]
    return nn.Experts(mlps, 2, **options).forward, [(7, 5), (7, 4)]


DELTA_NET = nn.DeltaNet(
    DeltaNetSpec(1, 2, 4, 3, normal(3, 14), np.array([0.2, 0.6], np.float32), normal(2), normal(3), 0.1)
)
CASES = {
    **{name: (lambda ops, x, name=name: ops.activate(x, name), [(4, 9)]) for name in ACTIVATION_FUNCTIONS},
    **{
        f"pool {mode}": (lambda ops, x, mode=mode: ops.pool_tokens(x, Sequences.of(ops, [4, 1, 3]), mode), [(8, 5)])
        for mode in TOKEN_POOLINGS
    },
    "linear": (lambda ops, x, rest: linear(6, 9).forward(ops, x, "tanh", rest), [(5, 9), (5, 6)]),
    "gated": (lambda ops, x: nn.Fused([linear(6, 9), linear(6, 9, 1)], True).forward(ops, x, "gelu"), [(5, 9)]),
    "convolution": convolution(4, stride=2, padding=(1, 0, 2, 1), gain=normal(4)),
    "grouped convolution": convolution(2, groups=2, dilation=2),
    "depthwise convolution": convolution(1, groups=4, padding=1),
    "layer norm": (nn.LayerNorm(normal(9), normal(9)).forward, [(5, 9)]),
    "rms norm": (nn.RMSNorm(normal(9)).forward, [(5, 9)]),
    "l2 norm": (nn.L2Norm().forward, [(5, 9)]),
    "group norm": (nn.GroupNorm(2, normal(4), normal(4)).forward, [(2, 3, 3, 4)]),
    "attention": attention(),
    "causal attention": attention(causal=True, window=20, rotary=ROPE, query_norm=HEAD_NORM, key_norm=HEAD_NORM),
    "local attention": attention(window=5, lookahead=4, relative_bias=normal(4, 7)),
    "capped attention": attention(causal=True, softcap=0.7, sinks=normal(4)),
    "delta net": (lambda ops, *x: DELTA_NET.forward(ops, *x, Sequences.of(ops, LENGTHS)), [(TOKENS, 20), (TOKENS, 4)]),
    "experts": experts(),
    "experts with all logits": experts(normalize=False, scales=normal(4)),
    "max pooling": (lambda ops, x: ops.pool_pixels(x, PoolSpec("max", (3, 2), (2, 1), (1, 1))), [(1, 5, 4, 2)]),
    "average pooling": (lambda ops, x: ops.pool_pixels(x, PoolSpec("average")), [(2, 5, 4, 2)]),
    "arithmetic": (lambda ops, a, b: ops.scale(ops.multiply(ops.add(a, b), a), 0.5), [(3, 4), (3, 4)]),
    "concat": (lambda ops, a, b: ops.concat([a, b, a]), [(3, 4), (3, 2)]),
    "take rows": (lambda ops, x: ops.take_rows(x, ops.upload(np.array([2, 0, 2, 2]))), [(4, 3)]),
    "prepend row": (lambda ops, x, row: ops.prepend_row(x, row), [(2, 3, 2, 4), (4,)]),
    "layouts": (lambda ops, x: ops.to_nchw(ops.reshape(ops.to_nhwc(x), (2, 5, 4, 3))), [(2, 3, 4, 5)]),
    "primitives": (
        lambda ops, a, b: primitives.softmax(ops, primitives.concatenate(ops, [a, primitives.multiply(ops, b, 2.0)])),
        [(3, 4), (3, 2)],
    ),
}


@pytest.fixture(params=["reference", "auto", *device_params()[1:]])
def ops(request):
    return get_backend("auto", 2) if request.param == "auto" else backend_named(request.param)


@pytest.mark.parametrize("name", CASES)
def test_a_rule_agrees_with_finite_differences(ops, name):
    function, shapes = CASES[name]
    inputs = [normal(*shape, seed=index) for index, shape in enumerate(shapes)]
    tensors = [ops.upload(x) for x in inputs]
    with recording(ops) as (recorder, tape):
        tape.watch(*tensors)
        y = function(recorder, *tensors)
    np.testing.assert_allclose(ops.download(y), ops.download(function(ops, *tensors)), atol=1e-5)
    dy, step = normal(*y.shape, seed=9), np.float32(2e-3)
    for index, gradient in enumerate(map(ops.download, tape.backward([(y, ops.upload(dy))], tensors))):
        for seed in (10, 11, 12):
            direction = normal(*shapes[index], seed=seed)
            moved = (
                [*tensors[:index], ops.upload(inputs[index] + sign * step * direction), *tensors[index + 1 :]]
                for sign in (1, -1)
            )
            up, down = (ops.download(function(ops, *each)).astype(float) for each in moved)
            expected = ((up - down) * dy).sum() / (2 * step)
            assert (gradient * direction).sum() == pytest.approx(
                expected, abs=5e-3 * float(np.linalg.norm(gradient)) + 1e-4
            )


def layer_gradients(folder, inputs, upstream):
    """The gradient of each matmul's weight, sum of dy x^T, for the loss `upstream` . output."""
    network, ops = open_model(folder).network, get_backend()
    batch, state = network.prepare(ops, inputs), ()
    with recording(ops) as (recorder, tape):
        for stage in range(stage_count(network)):
            state = run_stage(network, stage, recorder, state, batch)
        y = state[0] if network.head is None else network.head.forward(recorder, state[0])
    tape.backward([(y, upstream.reshape(y.shape))], [])
    return {each.paths: each.dy.T @ each.x for each in tape.layers if each.x.ndim == 2}, {
        each.paths: each.dy.sum(axis=(0, 1, 2)) for each in tape.layers if each.x.ndim == 4
    }


@pytest.mark.peer
@pytest.mark.parametrize(
    "kind",
    ["llama", "qwen3", "gemma2", "gpt_oss", "mixtral", "olmo2", "qwen3_5_text", "bert-tagger", "t5", "vit", "resnet"],
)
def test_a_whole_model_agrees_with_torch(tmp_path, kind):
    import torch
    import transformers

    folder, ids = write_model(kind, tmp_path / "model"), np.random.default_rng(0).integers(5, 200, (2, 12))
    inputs = {"pixel_values": normal(2, 3, 32, 32)} if kind in ("vit", "resnet") else {"input_ids": ids}
    inputs |= {"decoder_input_ids": ids[:, :5]} if kind == "t5" else {}
    theirs = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0]).from_pretrained(
        folder
    )
    logits = theirs(**{name: torch.from_numpy(values) for name, values in inputs.items()}).logits
    logits.backward(torch.from_numpy(upstream := normal(*logits.shape)))
    matrices, biases = layer_gradients(folder, inputs, upstream)
    if kind == "resnet":  # the first batch norm's bias gets the sum of the first convolution's gradient
        ours, expected = list(biases.values())[-1], theirs.resnet.embedder.embedder.normalization.bias.grad
    else:  # the first matmul's gradient has passed through all the others
        ours = list(matrices.values())[-1]
        grads = [each.weight.grad for each in theirs.modules() if isinstance(each, torch.nn.Linear)]
        own = [grad for grad in grads if grad is not None and grad.shape[1] == ours.shape[1] and len(grad) <= len(ours)]
        expected = min(own, key=lambda grad: np.abs(grad.numpy() - ours[: len(grad)]).mean() / grad.abs().mean())
    np.testing.assert_allclose(ours[: len(expected)], expected, atol=2e-3 * float(expected.abs().max()))
