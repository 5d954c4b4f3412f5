"""Mixtures of experts and vision-language wrappers, through the commands."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import quantkit
from quantkit import nn
from quantkit.algorithms.calibration import pipeline
from quantkit.architectures.registry import MODEL_TYPES
from quantkit.checkpoint import open_checkpoint
from quantkit.nn.experts import record_routing
from quantkit.quant.matrices import effective_weight
from support.calibrating import main_error, quantized_tensors, token_rows, weight_bytes
from support.files import edit_tensors
from support.tiny import write_model

IDS = np.random.default_rng(0).integers(3, 200, (8, 64))


def routes(model):
    with record_routing() as routing:
        quantkit.load(model, threads=1)(IDS)
    return np.concatenate([runs[0] for runs in routing.values()])


def test_routers_stay_float_and_the_report_counts_changed_routes(tmp_path):
    model, data = write_model("mixtral", tmp_path / "float"), token_rows(tmp_path / "rows.npz")
    small = quantkit.quantize(model, tmp_path / "small", bits=4)
    names = quantized_tensors(small)
    assert sum(".experts." in name for name in names) == 2 * 4 * 3
    assert not [name for name in names if name.endswith("gate.weight")]
    changed = np.mean(
        [len(set(before) - set(after)) / 2 for before, after in zip(routes(model), routes(small), strict=True)]
    )
    assert changed > 0.01
    for _ in ("computed", "cached"):
        report = quantkit.evaluate(small, data=data, threads=1, require="routing_change<0.001")
        assert report.metrics["routing_change"].value == pytest.approx(changed, abs=0.002)
        assert "choices of an expert changed" in report.summary
        assert not report.passed
    assert quantkit.evaluate(small, data=data, threads=1, baseline=report).passed


def test_a_dense_model_has_no_routing_figure(tmp_path):
    small = quantkit.quantize(write_model("llama", tmp_path / "float"), tmp_path / "small")
    with pytest.raises(quantkit.InputError, match="routing_change"):
        quantkit.evaluate(small, require="routing_change<0.1")


def test_only_the_experts_that_get_a_token_are_read(tmp_path):
    model = quantkit.load(write_model("qwen3_moe", tmp_path, num_experts=128, num_hidden_layers=1), threads=1)
    model([[5]])
    mlps = [module for module in model.network.modules() if isinstance(module, nn.GatedMlp)]
    assert (len(mlps), sum("_packed" in vars(mlp.down) for mlp in mlps)) == (128, 2)


def test_an_expert_that_calibration_never_reaches_is_calibrated_on_near_misses(tmp_path, monkeypatch):
    def shut_out_and_correlate(tensors):
        tensors["model.layers.0.mlp.router.bias"][0] = -50
        tensors["model.layers.0.post_attention_layernorm.weight"][::8] *= 20

    model = write_model("gpt_oss", tmp_path / "float", num_hidden_layers=1)
    edit_tensors(model, shut_out_and_correlate)
    name, data = "model.layers.0.mlp.experts.gate_up_proj.0.gate", token_rows(tmp_path / "rows.npz", rows=64, seed=1)
    exact, seen = load_file(model / "model.safetensors")["model.layers.0.mlp.experts.gate_up_proj"][0, :, ::2].T, []
    with nn.observe(lambda layers, x: seen.append(x) if layers[0].path.endswith("router.weight") else None):
        quantkit.load(model, threads=1)(IDS)
    assert 0 not in routes(model)

    def error(output):
        tensor = open_checkpoint(quantkit.quantize(model, output, preset="accurate", bits=4, data=data)).tensors[name]
        return np.square(seen[0] @ (effective_weight(tensor.load(), tensor.plan, 1) - exact).T).mean()

    calibrated = error(tmp_path / "calibrated")
    monkeypatch.setattr(pipeline, "_MIN_EXPERT_TOKENS", 0)
    assert calibrated < 0.5 * error(tmp_path / "unreached")


def test_experts_give_the_same_bytes_on_any_number_of_threads(tmp_path):
    model, data = write_model("granitemoe", tmp_path / "float"), token_rows(tmp_path / "rows.npz", rows=32)
    outputs = [quantkit.quantize(model, tmp_path / f"{n}", preset="accurate", data=data, threads=n) for n in (1, 3)]
    assert weight_bytes(outputs[0]) == weight_bytes(outputs[1])


@pytest.mark.parametrize("kind", ["granitemoe", "gpt_oss", "qwen3_vl_moe", "mixtral"])
def test_a_float_export_has_the_float_models_names_and_shapes(kind, tmp_path):
    model = write_model(kind, tmp_path / "float")
    small = quantkit.quantize(model, tmp_path / "small.safetensors", exclude="layers.1")
    exported = load_file(quantkit.export_model(small, format="float", output=tmp_path / "out.safetensors"))
    original = load_file(model / "model.safetensors")
    assert exported.keys() == original.keys()
    for name, values in original.items():
        np.testing.assert_allclose(exported[name], values, atol=0 if "layers.1" in name else np.abs(values).max() / 200)


@pytest.mark.parametrize("kind", ["granitemoe", "mixtral"])
def test_diagnose_names_a_layers_experts_by_a_pattern_that_excludes_them(kind, tmp_path):
    model, data = write_model(kind, tmp_path / "float"), token_rows(tmp_path / "rows.npz")
    small = quantkit.quantize(model, tmp_path / "small", bits=4)
    stacks = [layer.name for layer in quantkit.diagnose(small, data=data, threads=1).layers if "*" in layer.name]
    assert len(stacks) == 2 * 3
    fewer = quantkit.quantize(model, tmp_path / "fewer", bits=4, exclude=stacks[0])
    assert len(quantized_tensors(small)) - len(quantized_tensors(fewer)) == 4


def test_gguf_needs_one_type_for_a_layers_experts(tmp_path, cli):
    model = write_model("mixtral", tmp_path / "float")
    assert cli("quantize", model, "--target", "gguf", "--exclude", "experts.2").refused("llama.cpp runs them as one")


def test_a_model_whose_experts_were_quantized_as_one_tensor_still_opens(tmp_path, monkeypatch):
    model = write_model("granitemoe", tmp_path / "float")
    with monkeypatch.context() as before_the_family:
        before_the_family.delitem(MODEL_TYPES, "granitemoe")
        before_the_family.setattr("quantkit.workflows.tracing.trace_library_model", lambda loaded, *_: loaded)
        with pytest.warns(quantkit.QuantkitWarning, match="No known architecture"):
            small = quantkit.quantize(model, tmp_path / "small")
    report = quantkit.evaluate(small)
    assert report.task == "weights"
    assert report.metrics["weight_sqnr_db"].value > 40


@pytest.mark.parametrize("kind", ["llava", "idefics3", "qwen2_vl", "qwen3_5"])
def test_a_vision_tower_is_carried_through_in_float(kind, tmp_path, cli):
    model = write_model(kind, tmp_path / "float")
    done = cli("quantize", model, "-o", "small")
    assert "stay float and are not run" in done.err
    original, stored = load_file(model / "model.safetensors"), open_checkpoint(tmp_path / "small").tensors
    (tower,) = (name for name in original if name.endswith("projection.weight"))
    np.testing.assert_array_equal(stored[tower].load(), original[tower])
    report = quantkit.evaluate(tmp_path / "small", limit=1, window=64)
    assert "runs on text alone" in report.summary
    assert 0 < report.metrics["kl"].value < 0.05


@pytest.mark.parametrize(
    "kind", ["gemma2", "gemma4_text", "phi3", "olmo3", "granitemoe", "gpt_oss", "qwen3_5_moe_text", "llava"]
)
@pytest.mark.parametrize("format", ["gguf", "compressed-tensors"])
def test_an_export_measures_as_its_source_does(kind, format, tmp_path, cli):
    model, data = write_model(kind, tmp_path / "float"), token_rows(tmp_path / "rows.npz", rows=16)
    options = {"target": format, "bits": 4, "preset": "fast", "data": data, "block_size": 32}
    if (kind, format) == ("gpt_oss", "compressed-tensors"):
        assert cli("quantize", model, "--target", format).refused("'gpt_oss'")
        return
    small = quantkit.quantize(model, tmp_path / "small", **options)
    exported = quantkit.export_model(
        small, format=format, output=tmp_path / ("out.gguf" if format == "gguf" else "out")
    )
    assert main_error(exported, against=model, data=data) == pytest.approx(main_error(small, data=data), rel=0.02)


@pytest.mark.parametrize("kind", ["bert-embeddings", "qwen3"])
def test_an_embedder_goes_to_gguf_with_its_pooling(kind, tmp_path):
    from gguf import GGUFReader

    model = write_model(kind, tmp_path / "float", **({"head": "embeddings"} if kind == "qwen3" else {}))
    small = quantkit.quantize(model, tmp_path / "small", target="gguf")
    file = quantkit.export_model(small, format="gguf", output=tmp_path / "out.gguf")
    architecture = kind.partition("-")[0]
    assert GGUFReader(file).fields[f"{architecture}.pooling_type"].contents() == {"bert": 1, "qwen3": 3}[architecture]
    assert main_error(file, against=model, limit=16) == pytest.approx(main_error(small, limit=16), rel=0.02)


def test_an_embedder_with_a_dense_layer_is_refused_by_gguf(tmp_path, cli):
    model = write_model("bert-embeddings", tmp_path / "float", dense=24)
    assert cli("quantize", model, "--target", "gguf").refused("layers after its pooling")
