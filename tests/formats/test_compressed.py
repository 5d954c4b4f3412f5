"""compressed-tensors folders, written and read back. test_compressed_peer.py has the package's own word on them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import quantkit
from quantkit.architectures.model import Model
from quantkit.backends import get_backend
from quantkit.formats.compressed.packing import pack_words, unpack_words
from quantkit.workflows.model_pair import open_pair
from support.tiny import write_model

IDS = np.arange(5, 25)[None]
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def exported(quantized, tmp_path):
    def make(kind="llama", **options):
        small = quantized(kind, target="compressed-tensors", **options)
        return quantkit.export_model(small, format="compressed-tensors", output=tmp_path / "out")

    return make


def edit(folder, change_settings=lambda settings: None, change_tensors=lambda tensors: None):
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    change_settings(config["quantization_config"])
    change_tensors(tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def test_packing():
    assert pack_words(np.int8([[-8, 7, 0]]), 4).tolist() == [[0x8F0]]
    assert pack_words(np.int8([[-128, 1, 0, -127, 127]]), 8).tolist() == [[0x01808100, 0xFF]]
    assert unpack_words(np.int32([[0b111_100_000]]), 3, 3).tolist() == [[-4, 0, 3]]


@pytest.mark.parametrize(
    ("kind", "options", "form"),
    [
        ("llama", {}, "pack-quantized"),
        ("qwen2", {"bits": 4, "affine": True}, "pack-quantized"),
        ("qwen3", {"granularity": "tensor", "exclude": ["down_proj"]}, "pack-quantized"),
        ("mistral", {"preset": "fast", "limit": 1}, "int-quantized"),
        ("llama", {"preset": "fast", "activations": "static", "affine_activations": True, "limit": 1}, "int-quantized"),
    ],
    ids=str,
)
def test_reading_an_export_gives_the_model_that_was_measured(exported, tmp_path, kind, options, form):
    folder = exported(kind, **options)
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["format"] == form
    read = Model(open_pair(folder, tmp_path / "float").quantized_network, get_backend("reference", 1))
    np.testing.assert_allclose(read(IDS), quantkit.load(tmp_path / "small", "reference")(IDS), atol=1e-4)


def test_groups_of_weights_with_inputs_quantized_per_token(exported, tmp_path):
    folder, inputs = exported(), {"num_bits": 8, "dynamic": True, "strategy": "token"}
    edit(folder, lambda settings: settings["config_groups"]["group_0"].update(input_activations=inputs))
    pair = open_pair(folder, tmp_path / "float")
    x = np.random.default_rng(0).normal(size=(3, 128)).astype(np.float32)
    scales = abs(x).max(axis=1, keepdims=True) / 127
    expected = quantkit.load(tmp_path / "small").network.blocks[0].mlp.down((x / scales).round() * scales)
    np.testing.assert_allclose(pair.quantized_network.blocks[0].mlp.down(x), expected, atol=1e-5)
    assert pair.arithmetic == "14 int8 group 32 matrices dequantized to float32, with dynamic int8 token inputs"


def test_columns_in_activation_order(exported, tmp_path):
    folder, order = exported(), np.random.default_rng(0).permutation(128)

    def shuffle(tensors):
        codes = unpack_words(tensors[f"{DOWN}.weight_packed"], 128, 8)
        tensors[f"{DOWN}.weight_packed"] = pack_words(codes[:, order], 8)
        tensors[f"{DOWN}.weight_g_idx"] = (order // 32).astype(np.int32)

    edit(folder, change_tensors=shuffle)
    expected = quantkit.load(tmp_path / "small").network.blocks[0].mlp.down.weight.dequantize()[:, order]
    np.testing.assert_array_equal(
        open_pair(folder, tmp_path / "float").quantized_network.blocks[0].mlp.down.weight, expected
    )


def weights(**changes):
    return lambda settings: settings["config_groups"]["group_0"]["weights"].update(changes)


def second_group(target):
    return lambda s: s["config_groups"].update(more=s["config_groups"]["group_0"] | {"targets": [target]})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda settings: settings.update(quant_method="hqq"), "'hqq'"),
        (lambda settings: settings.update(kv_cache_scheme={"num_bits": 8}), "KV cache"),
        (lambda settings: settings.update(transform_config={"config_groups": {"a": {"apply": [{}]}}}), "rotations"),
        (lambda settings: settings.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (lambda settings: settings.update(config_groups={}), "config_groups"),
        (weights(type="float"), "F8_E4M3"),
        (weights(group_size=64), "weight_scale"),
        (weights(num_bits=4), "weight_packed"),
        (weights(symmetric=False), "weight_zero_point"),
        (second_group("re:(.*)*x"), "repeats too much"),
        (second_group("re:("), "not a valid pattern"),
    ],
)
def test_what_cannot_be_run_faithfully_is_refused(cli, exported, change, words):
    edit(exported(), change)
    assert cli("eval", "out", "--against", "float").refused(words)


def test_a_model_of_other_layers_is_refused(cli, exported, tmp_path):
    other = write_model("llama", tmp_path / "other", num_hidden_layers=1)
    assert cli("eval", exported(), "--against", other).refused("layers differ")
