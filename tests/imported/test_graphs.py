"""Imported ONNX graphs: their float outputs against ONNX Runtime's, and each command on them."""

import json
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper

import quantkit
from quantkit import nn
from quantkit.checkpoint import open_checkpoint
from support import onnx_graphs as graphs
from support.backends import backend_named, backend_params
from support.onnx_graphs import Builder, in_quantkit, in_runtime, largest_difference, left_to_runtime
from support.reports import valid

pytestmark = pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")
KINDS = list(graphs.MODELS)


@pytest.mark.parametrize("backend", backend_params())
@pytest.mark.parametrize("kind", KINDS)
def test_float_outputs_match_onnx_runtime_at_any_size(kind, backend, tmp_path):
    file, _ = graphs.with_data(kind, tmp_path)
    model = quantkit.load(file, backend_named(backend))
    for count, size in ((1, 4), (5, 18)):
        inputs = graphs.samples(kind, count, size=size)
        assert largest_difference(in_runtime(file, inputs), in_quantkit(model, inputs)) < 1e-5


@pytest.mark.parametrize("backend", backend_params()[1:])
@pytest.mark.parametrize("kind", KINDS)
def test_each_backend_calibrates_and_measures_as_the_reference_does(kind, backend, tmp_path):
    file, data = graphs.with_data(kind, tmp_path)

    def error(name):
        ops = backend_named(name)
        small = quantkit.quantize(file, tmp_path / name, preset="accurate", data=data, backend=ops)
        return quantkit.evaluate(small, data=data, backend=ops).metrics["relative_error"].value

    assert error(backend) == pytest.approx(error("reference"), rel=0.15)


@pytest.mark.parametrize(
    ("kind", "ours"),
    [
        ("mlp", "Gemm MatMul Add BatchNormalization Relu"),
        ("cnn", "Conv BatchNormalization Relu MaxPool Add Sigmoid GlobalAveragePool MatMul"),
        ("encoder", "Gather MatMul Softmax Erf ReduceMean Add Transpose"),
        ("recurrent", "LSTM GRU"),
    ],
)
def test_these_operators_run_on_our_kernels(kind, ours, tmp_path):
    assert left_to_runtime(quantkit.load(graphs.with_data(kind, tmp_path)[0]).network).isdisjoint(ours.split())


@pytest.mark.parametrize(
    "options",
    [{}, {"preset": "fast"}, {"preset": "accurate"}, {"bits": 4}, {"preset": "fast", "activations": "static"}],
    ids=str,
)
@pytest.mark.parametrize("kind", KINDS)
def test_the_export_has_the_error_that_eval_reports_and_the_graphs_interface(kind, options, tmp_path):
    file, data = graphs.with_data(kind, tmp_path)
    small = quantkit.quantize(file, tmp_path / "small", data=data, **options)
    exported = quantkit.export_model(small, format="onnx", output=tmp_path / "small.onnx")
    onnx.checker.check_model(exported)
    reported = quantkit.evaluate(small, data=data).metrics["relative_error"].value
    assert 1e-4 < reported < (0.4 if options.get("bits") else 0.06)
    measured = quantkit.evaluate(exported, against=file, data=data).metrics["relative_error"].value
    assert measured == pytest.approx(reported, rel=0.1)
    before, after = (onnx.load(each).graph for each in (file, exported))
    assert (list(after.input), list(after.output)) == (list(before.input), list(before.output))
    other = graphs.samples(kind, 3, seed=1, size=20)
    assert largest_difference(in_runtime(exported, other), in_quantkit(quantkit.load(small), other)) < reported


@pytest.mark.parametrize("kind", KINDS)
def test_every_matrix_is_quantized_and_its_float_export_has_its_own_shape(kind, tmp_path):
    file, _ = graphs.with_data(kind, tmp_path)
    small = quantkit.quantize(file, tmp_path / "small")
    shapes = {each.name: tuple(each.dims) for each in onnx.load(file).graph.initializer if len(each.dims) > 1}
    matrices = {name for name in shapes if not name.endswith(".b")}
    assert {name for name, tensor in open_checkpoint(small).tensors.items() if tensor.scheme} == matrices
    floats = open_checkpoint(quantkit.export_model(small, format="float", output=tmp_path / "f.safetensors")).tensors
    assert {name: floats[name].shape for name in shapes} == shapes


def test_each_output_has_its_own_figures(cli, tmp_path):
    file, data = graphs.with_data("cnn", tmp_path)
    assert cli("quantize", file, "--bits", 4).status == 0
    result = cli("eval", "--data", data, "--json", "--report", "r.html", "--report", "r.md")
    report, inputs = valid(result.json), graphs.samples("cnn", 48)
    before, after = in_runtime(file, inputs), quantkit.load("cnn-int4")(**inputs)
    errors = {
        name: np.linalg.norm(after[name] - before[name]) / np.linalg.norm(before[name]) for name in ("mask", "scores")
    }
    for name, error in errors.items():
        assert report["outputs"][name]["relative_error"]["value"] == pytest.approx(error, rel=1e-3)
        assert all(f"{name}: relative_error" in (tmp_path / each).read_text() for each in ("r.html", "r.md"))
    assert report["metrics"]["relative_error"]["value"] == pytest.approx(max(errors.values()), rel=1e-3)
    assert report["outputs"]["best"]["element_agreement"]["value"] == pytest.approx(
        (before["best"] == after["best"]).mean()
    )


def test_an_output_of_one_number_has_no_cosine_distance(tmp_path):
    b = Builder()
    hidden = b.linear(b.input("x", "batch", 32), "first", 32, 32)
    onnx.save(b.model(hidden=hidden, price=b.linear(hidden, "last", 32, 1)), tmp_path / "m.onnx")
    x = np.random.default_rng(0).standard_normal((400, 32))
    report = quantkit.evaluate(quantkit.quantize(tmp_path / "m.onnx", tmp_path / "small", bits=4), data=x).to_dict()
    assert set(report["outputs"]["price"]) == {"relative_error", "sqnr_db"}
    assert report["metrics"]["cosine_distance"] == report["outputs"]["hidden"]["cosine_distance"]


def test_arrays_that_could_mean_two_things_are_refused_and_unused_labels_named(tmp_path):
    small, x = quantkit.quantize(graphs.mlp(tmp_path / "m.onnx"), tmp_path / "small"), graphs.samples("mlp", 8)["x"]
    for data in ((x,), [(row, 1) for row in x], [[x, np.ones(8)]]):
        with pytest.raises(quantkit.InputError, match="a dict of arrays by input"):
            quantkit.evaluate(small, data=data)
    with pytest.raises(quantkit.InputError, match="takes arrays"):
        quantkit.load(small).predict("x.npz")
    with pytest.warns(quantkit.QuantkitWarning, match="labels are not used"):
        quantkit.evaluate(small, data={"x": x, "labels": np.arange(8)})


def test_a_classifier_of_arrays_gets_its_accuracy_on_request(cli, tmp_path):
    b = Builder()
    logits = b.linear(b.input("x", "batch", 32), "head", 32, 5)
    onnx.save(b.model(y=logits), "m.onnx")
    onnx.save(b.model(y=b.Softmax(logits)), "softmax.onnx")
    x = np.random.default_rng(0).standard_normal((400, 32), np.float32)
    before = in_runtime("m.onnx", {"x": x})["y"].argmax(axis=1)
    np.savez("x.npz", x=x, labels=(labels := np.where(np.arange(400) < 300, before, (before + 1) % 5)))
    small = quantkit.quantize("m.onnx", "small", bits=4)
    assert "--task classification" in " ".join(cli("eval", small, "--data", "x.npz").err.split())
    report = valid(cli("eval", small, "--data", "x.npz", "--task", "classification", "--json").json)
    after = quantkit.load(small)(x).argmax(axis=1)
    assert report["metrics"]["top1_agreement"]["value"] == pytest.approx((after == before).mean())
    assert report["metrics"]["accuracy_delta"]["value"] == pytest.approx((after == labels).mean() - 0.75)
    exported = quantkit.export_model(small, format="onnx", output="small.onnx")
    assert cli("eval", exported, "--against", "m.onnx", "--data", "x.npz", "--task", "classification").status == 0
    other = quantkit.quantize("softmax.onnx", "other")
    assert cli("eval", other, "--data", "x.npz", "--task", "classification").refused("softmax")


def test_a_baseline_catches_a_regression_with_several_outputs(tmp_path):
    file, data = graphs.with_data("recurrent", tmp_path)
    good, bad = (quantkit.quantize(file, tmp_path / str(bits), bits=bits) for bits in (8, 4))
    quantkit.evaluate(good, data=data, report=tmp_path / "base.json")
    assert [quantkit.evaluate(each, data=data, baseline=tmp_path / "base.json").passed for each in (good, bad)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_diagnose_finds_the_layer_at_4_bits_and_search_meets_its_budget(kind, tmp_path):
    file, data = graphs.with_data(kind, tmp_path, 96)
    name = {"mlp": "second.weight", "cnn": "block.0.weight", "encoder": "down.weight", "recurrent": "gru.w"}[kind]
    small = quantkit.quantize(file, tmp_path / "small", recipe={"rules": [{"match": name, "bits": 4}]})
    assert quantkit.diagnose(small, data=data).layers[0].name == name
    found = quantkit.search(file, tmp_path / "mixed", data=data, require="relative_error<=0.04")
    assert found.passed
    assert quantkit.evaluate(found.output, data=data).metrics["relative_error"].value < 0.05


def test_the_bytes_and_figures_do_not_depend_on_threads_or_streaming(tmp_path):
    from quantkit.evaluation.runners import NetworkRunner

    file, data = graphs.with_data("cnn", tmp_path)
    outputs = [quantkit.quantize(file, tmp_path / str(n), preset="accurate", data=data, threads=n) for n in (1, 2)]
    assert len({(each / "quantized.safetensors").read_bytes() for each in outputs}) == 1
    model, inputs = quantkit.load(outputs[0]), graphs.samples("cnn", 4)
    (streamed,) = NetworkRunner(pickle.loads(pickle.dumps(model.network)), True).outputs(model.backend, [inputs], float)
    assert all(map(np.array_equal, streamed, model(**inputs).values()))


@pytest.mark.parametrize("batch", [1, 5])
def test_a_fixed_batch_size_gives_the_figures_of_a_free_one(batch, tmp_path):
    free, data = graphs.with_data("mlp", tmp_path)
    fixed = graphs.mlp(tmp_path / "fixed.onnx", batch=batch)
    reports = [quantkit.evaluate(quantkit.quantize(each, each.with_suffix("")), data=data) for each in (free, fixed)]
    assert reports[0].metrics["sqnr_db"].value == pytest.approx(reports[1].metrics["sqnr_db"].value, abs=1e-3)
    inputs = graphs.samples("mlp", 7)
    np.testing.assert_allclose(quantkit.load(fixed)(**inputs), in_runtime(free, inputs)["y"], atol=1e-4)
    assert (
        quantkit.evaluate(quantkit.quantize(fixed, tmp_path / "fast", preset="fast", data=data), data=data).samples
        == 48
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_another_float_type_runs_in_float32_and_keeps_its_interface(dtype, tmp_path):
    reference, _ = graphs.with_data("mlp", tmp_path)
    file, inputs = graphs.mlp(tmp_path / "other.onnx", dtype), graphs.samples("mlp", 4)
    assert largest_difference(in_runtime(reference, inputs), in_quantkit(quantkit.load(file), inputs)) < 5e-3
    exported = quantkit.export_model(quantkit.quantize(file, tmp_path / "q"), format="onnx", output=tmp_path / "q.onnx")
    assert in_runtime(exported, {"x": inputs["x"].astype(dtype)})["y"].dtype == dtype


@pytest.mark.parametrize("form", ["one file", "a file each", "constants", "float_data", "listed as inputs"])
def test_each_way_to_store_weights_gives_the_same_tensors(form, tmp_path):
    file, _ = graphs.with_data("mlp", tmp_path)
    (other := tmp_path / "other").mkdir()
    model = onnx.load(file)
    graph = model.graph
    for tensor in list(graph.initializer):
        if form == "constants":
            graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
            graph.initializer.remove(tensor)
        elif form == "float_data":
            tensor.CopyFrom(helper.make_tensor(tensor.name, 1, tensor.dims, onnx.numpy_helper.to_array(tensor).ravel()))
        elif form == "listed as inputs":
            graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    external = {
        "save_as_external_data": "file" in form,
        "all_tensors_to_one_file": form == "one file",
        "size_threshold": 0,
    }
    onnx.save(model, other / "model.onnx", **external)
    inputs = graphs.samples("mlp", 3)
    first, second = (
        quantkit.load(quantkit.quantize(each, tmp_path / f"{each.stem}-q"))(**inputs) for each in (file, other)
    )
    assert np.array_equal(first, second)


def test_other_operators_subgraphs_and_functions_still_run(tmp_path):
    b = Builder(18)
    x = b.linear(b.input("x", "batch", 32), "first", 32, 64)
    outer = b.weight("outer.weight", 64, 64)
    ends = [helper.make_tensor_value_info(name, 1, None) for name in ("then", "else")]
    branches = {
        "then_branch": helper.make_graph([helper.make_node("MatMul", [x, outer], ["then"])], "t", [], ends[:1]),
        "else_branch": helper.make_graph([helper.make_node("Neg", [x], ["else"])], "e", [], ends[1:]),
    }
    parts = b.SplitToSequence(b.If(b.Greater(b.Size(x), np.int64(64)), **branches), np.array([32, 32]), axis=1)
    y = b.linear(b.Mish(b.SequenceAt(parts, np.int64(0))), "second", 32, 32)
    y = b.Double(b.Add(b.linear(y, "third", 32, 32), b.Cos(b.SequenceAt(parts, np.int64(1)))), domain="local")
    model = _with_function(b, y)
    onnx.save(model, file := tmp_path / "m.onnx")
    small = quantkit.quantize(file, tmp_path / "small")
    assert [
        name for name, each in open_checkpoint(small).tensors.items() if len(each.shape) == 2 and not each.scheme
    ] == [outer]
    exported = quantkit.export_model(small, format="onnx", output=tmp_path / "small.onnx")
    for count in (1, 3):
        inputs = {"x": np.random.default_rng(0).standard_normal((count, 32), np.float32)}
        assert largest_difference(in_runtime(file, inputs), in_quantkit(quantkit.load(file), inputs)) < 1e-5
        assert largest_difference(in_runtime(file, inputs), in_runtime(exported, inputs)) < 0.03


def _with_function(b, y):
    standard = [helper.make_opsetid("", b.opset)]
    double = helper.make_function(
        "local", "Double", ["a"], ["b"], [helper.make_node("Add", ["a", "a"], ["b"])], standard
    )
    graph = helper.make_graph(
        b.nodes, "g", b.inputs, [helper.make_tensor_value_info(y, 1, ["batch", 32])], b.initializers
    )
    opsets = [*standard, helper.make_opsetid("local", 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=[double], ir_version=9)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((8, 32, 3), {"pads": [2, 0], "dilations": [2]}),
        ((8, 32, 3, 2), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((8, 32, 2, 2), {"auto_pad": "SAME_LOWER"}),
        ((8, 32, 2, 3, 3), {"pads": [0, 1, 1, 1, 0, 1], "strides": [1, 2, 1]}),
    ],
)
def test_each_kind_of_convolution_is_quantized(shape, attributes, tmp_path):
    b = Builder()
    x = b.input("x", "batch", 32, *"abc"[: len(shape) - 2])
    file = b.save(
        tmp_path / "m.onnx", y=b.batch_norm(b.Conv(x, b.weight("w", *shape), b.weight("b", 8), **attributes), "n", 8)
    )
    inputs = {"x": np.random.default_rng(0).standard_normal((2, 32, *(7, 6, 5)[: len(shape) - 2]), np.float32)}
    expected, small = in_runtime(file, inputs), quantkit.quantize(file, tmp_path / "small")
    assert largest_difference(expected, in_quantkit(quantkit.load(file), inputs)) < 1e-5
    exported = quantkit.export_model(small, format="onnx", output=tmp_path / "small.onnx")
    assert 1e-4 < largest_difference(expected, in_runtime(exported, inputs)) < 0.03


@pytest.mark.parametrize("shape", [("batch", 32, 1, 1), (1, 32, "h", "w"), ("batch", 32, "h", "w")])
def test_an_addition_that_broadcasts_is_not_taken_for_a_residual(shape, tmp_path):
    b = Builder()
    y = b.Conv(b.input("x", "batch", 32, "h", "w"), b.weight("w", 32, 32, 1, 1))
    file = b.save(tmp_path / "m.onnx", y=b.Relu(b.Add(y, b.input("z", *shape))))
    sizes, random = {"batch": 2, "h": 3, "w": 5}, np.random.default_rng(0)
    inputs = {
        "x": random.random((2, 32, 3, 5), np.float32),
        "z": random.random([sizes.get(n, n) for n in shape], np.float32),
    }
    assert largest_difference(in_runtime(file, inputs), in_quantkit(quantkit.load(file), inputs)) < 1e-5


@pytest.mark.parametrize("mask", ["causal", "soft", "empty row"])
def test_attention_under_any_mask_matches(mask, tmp_path):
    b = Builder()
    q, k, v = (
        b.Transpose(b.Reshape(b.linear("x", name, 32, 32), [0, 0, 2, 16]), perm=order)
        for name, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    b.input("x", "batch", 6, 32)
    scores = b.Add(b.Mul(b.MatMul(q, k), 0.25), b.input("mask", "batch", 1, "rows", 6))
    file = b.save(tmp_path / "m.onnx", y=b.Transpose(b.MatMul(b.Softmax(scores), v), perm=[0, 2, 1, 3]))
    values = {"causal": np.triu(np.full((6, 6), -1e9), 1), "soft": [[0, -2, 0, 0, -1, 0]], "empty row": [[-1e9] * 6]}[
        mask
    ]
    inputs = {
        "x": np.random.default_rng(0).standard_normal((1, 6, 32), np.float32),
        "mask": np.float32(values)[None, None],
    }
    assert largest_difference(in_runtime(file, inputs), in_quantkit(quantkit.load(file), inputs)) < 1e-5


@pytest.mark.parametrize("preset", ["plain", "fast"])
def test_a_tied_embedding_is_exported_once(preset, tmp_path):
    file, data = graphs.encoder(tmp_path / "m.onnx", 8000, tied_head=True), graphs.samples("encoder", 16)
    small = quantkit.quantize(file, tmp_path / "small", preset=preset, data=data)
    exported = quantkit.export_model(small, format="onnx", output=tmp_path / "small.onnx")
    assert exported.stat().st_size < 0.35 * file.stat().st_size
    assert largest_difference(in_runtime(file, data), in_runtime(exported, data)) < 0.03


def test_a_weight_that_another_node_reads_stays_float(tmp_path):
    b = Builder()
    y = b.MatMul(b.linear(b.input("x", "batch", 32), "first", 32, 32), shared := b.weight("shared", 32, 32))
    small = quantkit.quantize(b.save(tmp_path / "m.onnx", y=b.Add(y, b.ReduceMax(shared))), tmp_path / "small")
    assert [name for name, tensor in open_checkpoint(small).tensors.items() if tensor.scheme] == ["first.weight"]


def test_an_anonymous_weight_is_named_after_its_node_and_matches_either_name(tmp_path):
    b = Builder()
    x = b.MatMul(b.input("x", "batch", 32), b.weight("onnx::MatMul_7", 32, 32), name="/layer.0/query/MatMul")
    file = b.save(tmp_path / "m.onnx", y=b.linear(x, "last", 32, 32))
    for index, pattern in enumerate(("query", "onnx::MatMul_7")):
        tensors = open_checkpoint(quantkit.quantize(file, tmp_path / str(index), exclude=pattern)).tensors
        assert tensors["layer.0.query.weight"].scheme is None


def detector(file, gain):
    """Its boxes are a small difference of large terms where `gain` is large, so their layer is sensitive."""
    b = Builder()
    x = b.Tanh(b.linear(b.Tanh(b.linear(b.input("x", "batch", 256), "body.0", 256, 256)), "body.1", 256, 256))
    x = b.Concat(x, b.Add(b.Mul(x, 0.0), 1.0), axis=1)
    weights = b.random.standard_normal((512, 4)).astype(np.float32) / 16
    weights[256::2] += gain
    weights[257::2] -= gain
    return b.save(file, boxes=b.MatMul(x, b.constant(weights, "boxes.weight")), classes=b.linear(x, "classes", 512, 4))


def test_a_sensitive_head_stays_float_unless_the_recipe_names_it(tmp_path):
    file, data = detector(tmp_path / "m.onnx", 8), np.random.default_rng(0).standard_normal((32, 256))
    named = {"rules": [{"match": "boxes", "bits": 8}]}
    chosen, forced = (
        quantkit.quantize(file, tmp_path / str(n), data=data, recipe=each) for n, each in enumerate((None, named))
    )
    floats = [
        [name for name, t in open_checkpoint(each).tensors.items() if len(t.shape) == 2 and not t.scheme]
        for each in (chosen, forced)
    ]
    assert floats == [["boxes.weight"], []]
    errors = [quantkit.evaluate(each, data=data).metrics["relative_error"].value for each in (chosen, forced)]
    assert errors[0] < errors[1] / 4
    again = quantkit.quantize(file, tmp_path / "again", recipe=chosen)
    assert open_checkpoint(again).checksums == open_checkpoint(chosen).checksums


def test_a_layer_after_relu_gets_affine_inputs_and_no_rotation(tmp_path):
    file, data = graphs.with_data("mlp", tmp_path)
    network = quantkit.load(quantkit.quantize(file, tmp_path / "small", preset="fast", data=data)).network
    plans = {layer.path: layer.plan for layer in network.modules() if isinstance(layer, nn.Linear)}
    found = [(plans[name].affine, len(plans[name].transforms)) for name in ("first.weight", "second.weight")]
    assert found == [(False, 2), (True, 1)]


def test_a_bare_eval_uses_the_data_of_quantize_and_says_if_that_calibrated_it(cli, tmp_path):
    file, data = graphs.with_data("mlp", tmp_path)
    for preset, warned in (("plain", False), ("fast", True)):
        assert cli("quantize", file.name, "--data", data.name, "--preset", preset, "--force").status == 0
        report = cli("eval", "--json").json
        assert report["data"]["name"] == data.name
        assert any("calibrated on it" in each for each in report["warnings"]) == warned
    data.unlink()
    assert cli("eval").refused("--data", "holds x")


def test_run_bench_inspect_and_batch_take_a_graph(cli, tmp_path):
    file, data = graphs.with_data("cnn", tmp_path)
    first = {name: array[:1] for name, array in graphs.samples("cnn", 48).items()}
    output = cli("run", file, "--input", data, "--json").json["output"]
    np.testing.assert_allclose(output["scores"], in_runtime(file, first)["scores"][0], atol=1e-4)
    assert cli("bench", file, "--data", data, "--repeats", 1, "--json").json["results"][0]["quantized"] > 0
    assert cli("inspect", file, "--json").json["task"] == "tensors"
    (tmp_path / "jobs.toml").write_text(f"model = {json.dumps(file.name)}\ndata = {json.dumps(data.name)}\n")
    assert cli("batch", "jobs.toml").status == 0
