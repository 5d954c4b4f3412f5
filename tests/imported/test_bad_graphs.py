"""A bad graph, or data that does not fit one, gets exit status 2 and a message that names the cause."""

import numpy as np
import onnx
import pytest
from onnx import helper

import quantkit
from quantkit.base import limits
from support import onnx_graphs as graphs
from support.onnx_graphs import Builder

pytestmark = pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")


def edited(folder, change):
    model = onnx.load(graphs.mlp(file := folder / "m.onnx"))
    change(model)
    file.write_bytes(model.SerializeToString())
    return file


def with_external_data(folder):
    onnx.save(onnx.load(graphs.mlp(file := folder / "m.onnx")), file, save_as_external_data=True, location="m.data")
    return file


def test_a_missing_or_short_data_file(cli, tmp_path):
    file = with_external_data(tmp_path)
    (data := tmp_path / "m.data").write_bytes(data.read_bytes()[:-5])
    assert cli("quantize", file).refused("m.data", "truncated")
    data.unlink()
    assert cli("quantize", file).refused("m.data", "not beside it")


@pytest.mark.parametrize("location", ["../m.data", "{folder}/m.data", "sub\\..\\..\\m.data"])
def test_a_data_file_outside_the_folder(cli, tmp_path, location):
    model = onnx.load(with_external_data(tmp_path), load_external_data=False)
    for entry in (
        entry for tensor in model.graph.initializer for entry in tensor.external_data if entry.key == "location"
    ):
        entry.value = location.format(folder=tmp_path)
    (tmp_path / "inner").mkdir()
    (file := tmp_path / "inner" / "m.onnx").write_bytes(model.SerializeToString())
    assert cli("quantize", file).refused("outside the model's folder")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: setattr(m.graph.node[2], "domain", "org.example"), ("'Relu'", "'org.example'")),
        (lambda m: setattr(m.graph.node[2], "op_type", "Frobnicate"), ("Frobnicate",)),
        (lambda m: setattr(m.graph.node[2], "op_type", "DequantizeLinear"), ("already quantized", "--against")),
        (lambda m: m.graph.node[0].input.__setitem__(0, m.graph.node[2].output[0]), ("before any node makes it",)),
        (lambda m: m.graph.initializer[0].dims.__setitem__(0, 97), ("first.weight", "too few")),
        (lambda m: m.graph.ClearField("output"), ("no graph with outputs",)),
        (lambda m: m.ClearField("opset_import"), ("cannot load",)),
    ],
)
def test_a_graph_that_cannot_run(cli, tmp_path, change, words):
    assert cli("quantize", edited(tmp_path, change)).refused("m.onnx", *words)
    assert not (tmp_path / "m-int8").exists()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda raw: b"", "empty"),
        (lambda raw: raw[:-2000], "truncated"),
        (lambda raw: b"<!DOCTYPE html>" * 9, "not a whole ONNX model"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
    ],
)
def test_a_damaged_file(cli, tmp_path, damage, words):
    (file := graphs.mlp(tmp_path / "m.onnx")).write_bytes(damage(file.read_bytes()))
    assert cli("quantize", file).refused("m.onnx", words)


def test_our_own_export_is_already_quantized(cli, tmp_path):
    small = quantkit.quantize(graphs.mlp(tmp_path / "m.onnx"), tmp_path / "small")
    exported = quantkit.export_model(small, format="onnx", output=tmp_path / "small.onnx")
    assert cli("quantize", exported).refused("already quantized")


@pytest.mark.parametrize(("limit", "value"), [("GRAPH_NODES", 5), ("GRAPH_BYTES", 200), ("GRAPH_FIELDS", 20)])
def test_the_limits_on_size(cli, tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    assert cli("quantize", graphs.mlp(tmp_path / "m.onnx")).refused(f"limit of {value}")


def test_the_limit_on_depth(cli, tmp_path):
    b = Builder()
    node = helper.make_node("Identity", [b.linear(b.input("x", "batch", 32), "first", 32, 32)], ["y0"])
    for depth in range(1, limits.GRAPH_DEPTH + 2):
        leaf = helper.make_node("Identity", ["x"], [f"x{depth}"])
        branches = (
            helper.make_graph([each], "g", [], [onnx.ValueInfoProto(name=each.output[0])]) for each in (node, leaf)
        )
        node = helper.make_node(
            "If",
            [b.constant(np.array(True))],
            [f"y{depth}"],
            **dict(zip(("then_branch", "else_branch"), branches, strict=True)),
        )
    b.nodes.append(node)
    assert cli("quantize", b.save(tmp_path / "m.onnx", y=node.output[0])).refused("nested deeper")


def test_a_huge_constant_is_refused_before_it_is_made(cli, tmp_path):
    b = Builder()
    y = b.Add(b.linear(b.input("x", "batch", 32), "first", 32, 32), b.ReduceMax(b.ConstantOfShape([2**20, 2**20])))
    assert cli("quantize", b.save(tmp_path / "m.onnx", y=y)).refused("elements")


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("mlp", lambda a: {"x": a["x"][:, :40]}, ("'x'", "[any, 48]", "40]")),
        ("cnn", lambda a: {"image": a["image"][:, 0]}, ("'image'", "[any, 3, any, any]")),
        ("recurrent", lambda a: {"x": a["x"]}, ("no array 'lengths'",)),
        ("recurrent", lambda a: a | {"extra": a["x"]}, ("'extra'",)),
        ("recurrent", lambda a: a | {"lengths": a["lengths"] + 0.5}, ("'lengths'", "int32")),
        ("recurrent", lambda a: a | {"lengths": a["lengths"][:2]}, ("'lengths'", "does not fit")),
        ("encoder", lambda a: a | {"input_ids": a["input_ids"] + 300}, ("embedding.weight", "outside the range")),
    ],
)
def test_inputs_that_do_not_fit(cli, tmp_path, kind, change, words):
    quantkit.quantize(graphs.with_data(kind, tmp_path)[0], tmp_path / "small")
    np.savez(tmp_path / "bad.npz", **change(graphs.samples(kind, 4)))
    assert cli("eval", "--data", "bad.npz").refused(*words)


def test_another_float_model_is_refused_even_if_only_its_graph_differs(cli, tmp_path):
    file, data = graphs.with_data("mlp", tmp_path)
    quantkit.quantize(file, tmp_path / "small")
    other = edited(tmp_path, lambda model: setattr(model.graph.node[2], "op_type", "Tanh"))
    assert cli("eval", "--against", other, "--data", data).refused("its graph differs")


def test_a_damaged_stored_graph(cli, tmp_path):
    file, data = graphs.with_data("mlp", tmp_path)
    weights = quantkit.quantize(file, tmp_path / "small.safetensors")
    weights.write_bytes(weights.read_bytes().replace(b"Relu", b"Tanh"))
    assert cli("eval", "--data", data).refused("checksum of its graph")


def test_an_output_whose_size_depends_on_values_is_not_compared(cli, tmp_path):
    b = Builder()
    y = b.linear(b.input("x", "batch", 48), "first", 48, 512)
    quantkit.quantize(
        b.save(tmp_path / "m.onnx", kept=b.Compress(y, b.Reshape(b.Greater(y, 0.0), [-1]))), tmp_path / "q", bits=4
    )
    np.savez(tmp_path / "x.npz", **graphs.samples("mlp", 4))
    assert cli("eval", "--data", "x.npz").refused("'kept'", "differs in shape")
