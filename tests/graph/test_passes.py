"""Each pass rewrites what it should, and leaves alone what would change the result."""

from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit import nn
from quantkit.architectures.tracing import interpreter
from quantkit.backends import get_backend
from quantkit.graph import passes
from quantkit.graph.interpreter import Interpreter
from quantkit.graph.tracer import Tracer
from support.operands import normal
from support.tiny_variants import variant_inputs, write_variant

OPS = get_backend("auto", 1)
LINEAR, CONV = nn.Linear(normal(8, 8)), nn.quantize(nn.Conv2d(normal(16, 16, 3, 3), padding=1))
GATED = nn.Fused([LINEAR, nn.Linear(normal(8, 8, seed=1))], gated=True)


def rewritten(step, x, rewrite):
    """The nodes after `rewrite`, which must give the result of `step` and leave `x` unchanged."""
    tracer, given = Tracer(), x.copy()
    tracer.end_stage(step(tracer, tracer.add_input("x", x.shape)))
    graph = rewrite(tracer.graph())
    actual = OPS.download(Interpreter(graph, OPS, {"x": OPS.upload(given)}, {}).run())
    np.testing.assert_allclose(actual, OPS.download(step(OPS, OPS.upload(x))), rtol=1e-5, atol=1e-6)
    assert np.array_equal(given, x)
    return list(graph.nodes)


def read_twice(ops, x):
    y = LINEAR.forward(ops, x)
    return ops.add(ops.activate(y, "relu"), y)


@pytest.mark.parametrize(
    ("step", "shape", "fused"),
    [
        (lambda ops, x: ops.activate(LINEAR.forward(ops, x, residual=x), "gelu"), (3, 8), True),
        (lambda ops, x: ops.activate(LINEAR.forward(ops, x), "relu"), (2, 3, 8), True),
        (lambda ops, x: ops.activate(CONV.forward(ops, x), "relu"), (1, 4, 4, 16), True),
        (lambda ops, x: ops.activate(LINEAR.forward(ops, x, "tanh"), "relu"), (3, 8), False),
        (lambda ops, x: ops.activate(GATED.forward(ops, x), "relu"), (3, 8), False),
        (read_twice, (3, 8), False),
    ],
)
def test_an_activation_is_fused_only_where_the_result_stays(step, shape, fused):
    nodes = rewritten(step, normal(*shape), passes.fuse_activations)
    assert all(node.op != "activate" for node in nodes) == fused


def residual_block(ops, x, read_later):
    y = CONV.forward(ops, x)
    z = CONV.forward(ops, CONV.forward(ops, y, "relu"), residual=y)
    return ops.add(z, y) if read_later else z


@pytest.mark.parametrize(
    ("step", "in_place"),
    [
        (lambda ops, x: residual_block(ops, x, read_later=False), [False, False, True]),
        (lambda ops, x: residual_block(ops, x, read_later=True), [False, False, False]),
        (lambda ops, x: CONV.forward(ops, CONV.forward(ops, x), residual=x), [False, False]),
    ],
)
def test_only_a_residual_that_nothing_reads_again_is_overwritten(step, in_place):
    nodes = rewritten(step, normal(2, 5, 5, 16), passes.optimize)
    convolutions = [node.arguments for node in nodes if node.op == "conv_with_ranges"]
    assert [arguments["in_place"] for arguments in convolutions] == in_place
    assert [arguments["ranges"] is not None for arguments in convolutions] == [False] + [True] * (len(in_place) - 1)


@pytest.mark.parametrize(("name", "pruned"), [("bert-classifier", 5), ("vit", 4), ("bert-all-poolings", 0)])
def test_matmuls_after_the_last_attention_run_on_the_class_token_alone(tmp_path, name, pruned):
    network, inputs = quantkit.load(write_variant(name, tmp_path / "m")).network, variant_inputs(name)
    batch, rows = network.prepare(OPS, inputs), []
    with nn.observe(lambda layers, x: rows.append(x.shape[0]) if len(x.shape) == 2 else None):
        actual = interpreter(network, OPS, batch).run()
    assert rows.count(batch.sequences.count) == pruned
    x = network.begin(OPS, batch)
    for block in network.blocks:
        x = block.forward(OPS, x, batch)
    np.testing.assert_allclose(OPS.download(actual), OPS.download(network.finish(OPS, x, batch)), atol=1e-4)


def test_a_prefill_runs_the_last_mlp_on_each_last_token_alone(tmp_path, monkeypatch):
    network, inputs = quantkit.load(write_variant("llama", tmp_path / "m")).network, variant_inputs("llama")
    batch, linear, rows = network.prepare(OPS, inputs), type(OPS).linear, []
    expected = OPS.download(network.forward(OPS, batch))[np.cumsum(batch.mask.sum(axis=1)) - 1]
    monkeypatch.setattr(type(OPS), "linear", lambda ops, x, *rest: rows.append(x.shape[0]) or linear(ops, x, *rest))
    np.testing.assert_allclose(OPS.download(network.forward(OPS, replace(batch, is_prefill=True))), expected, atol=1e-5)
    assert rows[-4:] == [len(batch.values), *[len(expected)] * 3]
