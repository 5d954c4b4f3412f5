"""Each layer's nodes in ONNX Runtime, against the reference backend on the same inputs."""

import numpy as np
import onnx
import onnxruntime
import pytest

from quantkit import InputError, Scheme, nn
from quantkit.backends import Sequences, get_backend
from quantkit.backends.specs import ACTIVATION_FUNCTIONS, TOKEN_POOLINGS, AttentionSpec, NormSpec, Rotary
from quantkit.formats.onnx import matmul
from quantkit.formats.onnx.builder import GraphBuilder
from quantkit.formats.onnx.files import ModelFile
from quantkit.formats.onnx.lowering import Lowering
from quantkit.formats.onnx.tokens import PaddedSequences
from quantkit.graph.tracer import Tracer
from quantkit.quant import InputPlan, QTensor, Rotate, Smooth
from quantkit.quant.sources import InMemoryWeight
from support.operands import quantize_weight
from support.primitives import CALLS

REFERENCE = get_backend("reference", 1)
DYNAMIC, FLOAT = InputPlan("dynamic"), InputPlan()
LENGTHS = [5, 1, 9]
CHOICES = {
    "blocks": (Scheme(scale_dtype="f16"), DYNAMIC),
    "affine blocks": (Scheme(block_size=16, affine=True), DYNAMIC),
    "int4 blocks": (Scheme(bits=4, block_size=64), DYNAMIC),
    "affine int4 blocks": (Scheme(bits=4, affine=True), DYNAMIC),
    "blocks, weight-only": (Scheme(), FLOAT),
    "odd blocks, weight-only": (Scheme(block_size=7, bits=4, affine=True), FLOAT),
    "channels": (Scheme("channel"), DYNAMIC),
    "channels, weight-only": (Scheme("channel"), FLOAT),
    "int4 tensor": (Scheme("tensor", bits=4), DYNAMIC),
    "all affine": (Scheme("channel", affine=True), InputPlan("dynamic", affine=True)),
    "static": (Scheme("channel"), InputPlan("static", scale=1 / 64)),
    "static affine": (Scheme("channel"), InputPlan("static", affine=True, scale=1 / 64, zero_point=-30)),
}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.fixture
def exported(tmp_path):
    """Traces `step(ops, x)`, and gives its result in ONNX Runtime."""

    def run(step, x, options=None, per_sample=False):
        path, helper = tmp_path / "layer.onnx", onnx.helper
        with path.open("wb") as file:
            model = ModelFile(file)
            g, tracer = GraphBuilder(model.add), Tracer()
            y = step(tracer, tracer.add_input("x", x.shape))
            tracer.end_stage(y)
            inputs = {"x": "x", "sequences": PaddedSequences(g, g.constant(LENGTHS), ragged=True)}
            name = Lowering(g, lambda amount: None, per_sample)(tracer.graph(), inputs)
            given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            result = helper.make_tensor_value_info("y", 1, y.shape)
            model.finish(helper.make_graph(g.flush({"y": name}), "layer", [given], [result]), {})
        onnx.checker.check_model(path, full_check=True)
        options = options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]

    return run


def assert_alike(exported, step, x, **options):
    expected = step(REFERENCE, x)
    np.testing.assert_allclose(exported(step, x, **options), expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def held(values, scheme, plan):
    return InMemoryWeight(quantize_weight(values, scheme, plan, 1), plan)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("inputs", [64, 147])
def test_linear(exported, choice, inputs):
    layer, x = nn.Linear(held(normal(37, inputs), *CHOICES[choice]), normal(37)), normal(9, inputs)
    x[3] = 0
    assert_alike(exported, layer.forward, x)


@pytest.mark.parametrize("scheme", [Scheme("channel"), Scheme()], ids=str)
def test_the_largest_values_do_not_saturate(exported, scheme):
    signs = np.repeat([[1], [-1]], 8, axis=0) * np.ones(64)
    layer = nn.Linear(InMemoryWeight(QTensor.quantize(127 * signs, scheme), DYNAMIC))
    sums = exported(layer.forward, (127 * signs).astype(np.float32))
    np.testing.assert_array_equal(sums, 127 * 127 * signs @ signs.T)


@pytest.mark.parametrize("exact", [True, False])
def test_the_matmuls_for_cpus_with_and_without_vnni_agree(exported, monkeypatch, exact):
    monkeypatch.setattr(matmul, "sums_are_exact", lambda g: g.constant(np.bool_(exact)))
    monkeypatch.setattr(matmul, "has_headroom", lambda codes: False)
    narrow = QTensor.quantize(normal(20, 64), Scheme("channel", affine=True), scale=0.125, zero_point=5)
    assert np.abs(narrow.codes).max() < 64  # which no CPU saturates on
    assert_alike(exported, nn.Linear(InMemoryWeight(narrow, DYNAMIC), normal(20)).forward, normal(5, 64))


@pytest.mark.parametrize("rows", [1, 5])
def test_values_with_headroom_need_no_choice_and_are_exact(exported, tmp_path, rows):
    codes = np.tile(np.int8([127, 1, 1, 127]), (20, 17))[:, :-1]
    weight = QTensor(codes, np.ones((20, 1), np.float32), None, Scheme("channel"), (1, 67))
    sums = exported(nn.Linear(InMemoryWeight(weight, DYNAMIC)).forward, np.full((rows, 67), 127, np.float32))
    assert (sums == 127 * codes[0].sum()).all()
    assert "If" not in [node.op_type for node in onnx.load(tmp_path / "layer.onnx").graph.node]


def test_the_runtime_settles_the_choice_of_matmul_as_it_loads(exported, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    exported(nn.Linear(held(normal(8, 64), Scheme("channel"), DYNAMIC)).forward, normal(2, 64), options)
    ops = [node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node]
    assert ops.count("MatMulIntegerToFloat") == 1
    assert not {"If", "Cast", "Gather"} & set(ops)


@pytest.mark.parametrize("scheme", [Scheme("channel"), Scheme(bits=4, affine=True), Scheme("tensor")], ids=str)
def test_transforms_run_in_the_graph_and_are_undone_on_an_embedding(exported, scheme):
    source = held(normal(30, 96), scheme, InputPlan("float", (Smooth(np.exp(normal(96))), Rotate(32))))
    assert_alike(exported, nn.Linear(source).forward, normal(5, 96))
    assert_alike(exported, nn.Embedding(source).forward, np.array([29, 0, 3, 3]))


@pytest.mark.parametrize("activation", ACTIVATION_FUNCTIONS)
def test_gated_matmuls_fused_or_not(exported, activation):
    gate, up = nn.Linear(normal(6, 32).astype(np.float16)), nn.Linear(normal(7, 32)[:6].astype(np.float16))
    for layers in ([gate, up], [gate, nn.quantize(up)]):
        fused = nn.Fused(layers, gated=True)
        assert_alike(exported, lambda ops, x, fused=fused: fused.forward(ops, x, activation), normal(4, 32))


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("window", [((3, 2), (2, 1), (1, 0, 2, 1), (1, 2)), ((1, 1), 2, 0, 1)], ids=["odd", "point"])
def test_convolution(exported, choice, window):
    kernel, *rest = window
    layer = nn.Conv2d(held(normal(10, 40, *kernel), *CHOICES[choice]), normal(10), *rest, gain=normal(10))
    x = normal(2, 9, 8, 40) * np.float32([1, 3])[:, None, None, None]
    assert_alike(exported, lambda ops, x: layer.forward(ops, x, "relu"), x)
    assert_alike(exported, layer.forward, x[:1], per_sample=True)


@pytest.mark.parametrize("choice", ["channels", "all affine", "static affine", "channels, weight-only"])
def test_grouped_convolution(exported, choice):
    layer = nn.Conv2d(held(normal(6, 2, 3, 3), *CHOICES[choice]), normal(6), 2, 1, groups=3)
    assert_alike(exported, layer.forward, normal(2, 7, 7, 6))
    assert_alike(exported, layer.forward, normal(1, 7, 7, 6), per_sample=True)


@pytest.mark.parametrize(
    "layer",
    [
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d((3, 2), 1, (1, 0)),
        nn.GlobalAvgPool(),
        nn.Flatten(),
        nn.GroupNorm(3, normal(6), np.exp(normal(6))),
        nn.LayerNorm(normal(6), None),
        nn.RMSNorm(normal(6)),
        nn.L2Norm(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_float_layers(exported, layer):
    assert_alike(exported, layer.forward, normal(2, 7, 5, 6))


def sequences(ops):
    if ops is REFERENCE:
        return Sequences.of(ops, LENGTHS)
    ops.add_input("sequences")
    return Sequences(ops.add_input("sequences.offsets"), None, len(LENGTHS), max(LENGTHS))


@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(4, 4, 8, 0.3, relative_bias=normal(4, 7)),
        AttentionSpec(
            4, 2, 8, 0.3, True, 3, Rotary(np.float32([1, 0.1, 0.01]), 1.2), *[NormSpec("rms", normal(8))] * 2
        ),
    ],
    ids=["relative", "decoder"],
)
def test_attention(exported, spec):
    layer = nn.Attention(spec)
    assert_alike(exported, lambda ops, x: layer.forward(ops, x, sequences(ops)), normal(15, spec.input_width))


@pytest.mark.parametrize("mode", TOKEN_POOLINGS)
def test_token_pooling(exported, mode):
    assert_alike(exported, lambda ops, x: ops.pool_tokens(x, sequences(ops), mode), normal(15, 6))


@pytest.mark.parametrize("name", CALLS)
def test_primitives(exported, name):
    assert_alike(exported, CALLS[name], np.exp(normal(6, 3, 4)))


def test_an_operation_with_no_onnx_form_is_refused(exported):
    with pytest.raises(InputError, match="download"):
        exported(lambda ops, x: ops.download(x), normal(2, 2))
