"""`eval` of ONNX files: quantkit's own, and ones shaped as other exporters shape them."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import quantkit
from quantkit import nn
from quantkit.backends import get_backend
from quantkit.formats.onnx import reader
from quantkit.workflows.model_pair import open_pair
from support.tiny import write_model

pytestmark = pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")
EMBEDDING = np.random.default_rng(0).normal(size=(320, 64)).astype(np.float32)
BATCH = {"input_ids": np.array([[5, 6, 7], [8, 9, 0]]), "attention_mask": np.array([[1, 1, 1], [1, 1, 0]])}


@pytest.mark.parametrize(
    ("kind", "metric"),
    [("bert-embeddings", "cosine_distance"), ("roberta-masked-lm", "kl"), ("bert-tagger", "kl"), ("resnet", "kl")],
)
def test_an_export_measures_as_its_source_did(cli, quantized, tmp_path, kind, metric):
    folder = quantkit.export_model(quantized(kind, activations="float"), format="onnx", output=tmp_path / "out")
    theirs = cli("eval", folder, "--against", "float", "--limit", 4, "--json", "--report", "out.html").json
    ours = cli("eval", "small", "--limit", 4, "--json").json
    assert theirs["metrics"][metric]["value"] == pytest.approx(ours["metrics"][metric]["value"], rel=0.02)
    assert theirs["quantized"]["bytes"] == (folder / "model.onnx").stat().st_size
    assert "ONNX Runtime" in theirs["quantized"]["arithmetic"]


def test_the_convolutions_inside_a_scan_are_counted(quantized, tmp_path):
    small = quantized("resnet", granularity="channel")
    file = quantkit.export_model(small, format="onnx", output=tmp_path / "m.onnx")
    layers = [layer for layer in quantkit.load(small).network.modules() if isinstance(layer, nn.Weighted)]
    assert f"({len(layers)} MatMulIntegerToFloat" in open_pair(file, tmp_path / "float").arithmetic


def test_subgraphs_count_at_any_depth_and_an_if_counts_one_branch():
    def graph(*nodes):
        return helper.make_graph(nodes, "g", [], [])

    matmul = helper.make_node("MatMul", [], [])
    choice = helper.make_node("If", [], [], then_branch=graph(matmul), else_branch=graph(matmul, matmul))
    loop = helper.make_node("Loop", [], [], body=graph(choice, helper.make_node("Conv", [], [])))
    assert reader._count_operators(graph(matmul, loop)) == {"MatMul": 3, "Conv": 1}


def look_up(path, inputs, embedding=EMBEDDING, **saving):
    """A model that gives a row of `embedding` for each token. `inputs` has each one's type and shape."""
    described = [helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()]
    node = helper.make_node("Gather", ["embedding", described[0].name], ["rows"])
    result = helper.make_tensor_value_info("rows", 1, None)
    graph = helper.make_graph([node], "g", described, [result], [numpy_helper.from_array(embedding, "embedding")])
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)]), path, **saving)
    return path


FREE = (onnx.TensorProto.INT64, ["batch", "length"])


@pytest.mark.parametrize(
    "inputs",
    [
        dict.fromkeys(("input_ids", "attention_mask", "token_type_ids", "position_ids"), FREE),
        dict.fromkeys(("input_ids", "attention_mask"), (onnx.TensorProto.INT32, [1, 16])),
        {"tokens": FREE},
        {"input_ids": FREE, "past_key_values.0.key": (onnx.TensorProto.FLOAT, ["batch", 2, "past", 8])},
    ],
    ids=["free", "fixed", "unmasked", "cache"],
)
def test_hidden_states_get_the_float_models_pooling(tmp_path, inputs):
    pair = open_pair(look_up(tmp_path / "m.onnx", inputs), write_model("bert-embeddings", tmp_path / "float"))
    (found,) = pickle.loads(pickle.dumps(pair.runner)).outputs(get_backend("reference"), [BATCH], lambda share: None)
    means = np.stack([EMBEDDING[5:8].mean(axis=0), EMBEDDING[8:10].mean(axis=0)])
    np.testing.assert_allclose(found, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-6)


def test_weights_beside_the_file_count_and_are_needed(cli, tmp_path):
    file = look_up(tmp_path / "m.onnx", {"input_ids": FREE}, save_as_external_data=True, location="weights.bin")
    original = write_model("bert-embeddings", tmp_path / "float")
    assert open_pair(file, original).nbytes == file.stat().st_size + EMBEDDING.nbytes
    (tmp_path / "weights.bin").unlink()
    assert cli("eval", file, "--against", original).refused("weights.bin")


@pytest.mark.parametrize(
    ("inputs", "embedding", "words"),
    [
        ({"input_ids": FREE, "images": FREE}, EMBEDDING, "'images'"),
        ({"a": FREE, "b": FREE}, EMBEDDING, "and not input_ids"),
        ({"input_ids": FREE}, EMBEDDING[:, :8].copy(), "its output has shape"),
        ({"input_ids": FREE}, EMBEDDING[:3], "cannot run it"),
    ],
)
def test_a_file_of_another_model_is_refused(cli, tmp_path, inputs, embedding, words):
    original = write_model("bert-embeddings", tmp_path / "float")
    assert cli("eval", look_up(tmp_path / "m.onnx", inputs, embedding), "--against", original).refused("m.onnx", words)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-900], "not a whole ONNX model"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
    ],
)
def test_a_damaged_file_is_refused(cli, tmp_path, damage, words):
    file = look_up(tmp_path / "m.onnx", {"input_ids": FREE})
    file.write_bytes(damage(file.read_bytes()))
    assert cli("eval", file, "--against", write_model("bert", tmp_path / "float")).refused("m.onnx", words)


def test_a_cpu_that_saturates_is_named_for_files_that_it_could_harm(cli, quantized, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_sums_are_exact", lambda: False)
    file = quantkit.export_model(quantized("bert", granularity="channel"), format="onnx", output=tmp_path / "m.onnx")
    assert "saturate" not in cli("eval", file, "--against", "float", "--limit", 2).err
    model = onnx.load(file)
    model.ClearField("metadata_props")
    onnx.save(model, file)
    assert "saturate" in cli("eval", file, "--against", "float", "--limit", 2).err


def test_the_probe_tells_whether_this_cpu_saturates():
    inputs = numpy_helper.from_array(np.full((3, 64), 250, np.uint8), "a")
    weights = numpy_helper.from_array(np.full((64, 5), -100, np.int8), "b")
    result = helper.make_tensor_value_info("sums", onnx.TensorProto.INT32, None)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["sums"])], "g", [], [result], [inputs, weights]
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])
    (sums,) = reader.new_session(model.SerializeToString(), 1).run(None, {})
    assert reader._sums_are_exact() == (sums == -250 * 100 * 64).all()
