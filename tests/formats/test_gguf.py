"""GGUF files, as the gguf package reads and writes them. scripts/check_llama_cpp.py runs them in llama.cpp."""

import json
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import quantkit
from quantkit import InputError
from quantkit.architectures.model import Model
from quantkit.backends import get_backend
from quantkit.formats.gguf.container import read_container
from quantkit.workflows.model_pair import open_pair
from support.gguf_files import fields, rewritten
from support.tiny import write_model

IDS = np.arange(5, 12)[None]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
Type = gguf.GGMLQuantizationType


@pytest.fixture
def exported(quantized, tmp_path):
    def make(kind="llama", settings=None, **options):
        small = quantized(kind, settings, target="gguf", **options)
        return quantkit.export_model(small, format="gguf", output=tmp_path / "model.gguf")

    return make


def logits(file, original):
    return Model(open_pair(file, original).quantized_network, get_backend("reference", 1))(IDS)


@pytest.mark.parametrize(("bits", "kind"), [(8, Type.Q8_0), (4, Type.Q4_0)])
def test_values_and_scales_arrive_unchanged_with_rotary_halves_interleaved(exported, tmp_path, bits, kind):
    file = exported(settings={"num_attention_heads": 8}, bits=bits)
    floats = quantkit.export_model(tmp_path / "small", format="float", output=tmp_path / "floats.safetensors")
    ours, theirs = load_file(floats), {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    assert "output.weight" not in theirs
    for name, stored, heads in (("attn_q", "q_proj", 8), ("attn_k", "k_proj", 2), ("attn_v", "v_proj", 0)):
        tensor, expected = theirs[f"blk.1.{name}.weight"], ours[f"model.layers.1.self_attn.{stored}.weight"]
        if heads:
            expected = expected.reshape(heads, 2, -1, 64).swapaxes(1, 2).reshape(-1, 64)
        assert tensor.tensor_type == kind
        np.testing.assert_array_equal(gguf.dequantize(tensor.data, kind), expected)


def test_settings_and_tokenizer(exported, tmp_path):
    found = fields(exported())
    spec = json.loads((tmp_path / "float/tokenizer.json").read_text())
    assert found["tokenizer.ggml.tokens"] == list(spec["model"]["vocab"])
    assert found["tokenizer.ggml.merges"] == [" ".join(pair) for pair in spec["model"]["merges"]]
    assert found["tokenizer.ggml.token_type"][:4] == [3, 3, 3, 1]
    assert "<|im_start|>" in found["tokenizer.chat_template"]
    expected = {
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "llama.attention.head_count_kv": 2,
        "llama.context_length": 1024,
        "general.file_type": gguf.LlamaFileType.MOSTLY_Q8_0,
    }
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("changes", [{}, {"factor": "4.0", "beta_fast": "32"}, {"factor": None, "truncate": None}])
def test_yarn_is_exported_however_the_config_spells_it(exported, changes):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256} | changes
    found = fields(exported("qwen2", {"rope_scaling": yarn}))
    scaling = {key.rpartition(".")[2]: value for key, value in found.items() if ".rope.scaling." in key}
    assert scaling == {"type": "yarn", "factor": 4, "original_context_length": 256}


@pytest.mark.filterwarnings("error::quantkit.QuantkitWarning")
def test_linear_scaling_leaves_the_context_as_the_config_gives_it(exported):
    found = fields(exported(settings={"rope_scaling": {"rope_type": "linear", "factor": 4.0}}))
    keys = ("context_length", "rope.scaling.type", "rope.scaling.factor")
    assert [found[f"llama.{key}"] for key in keys] == [1024, "linear", 4]


def test_generation_settings_and_named_templates_reach_the_file(tmp_path):
    original = write_model("llama", tmp_path / "float")
    sampling = {"temperature": 1, "top_k": 20, "top_p": 0.5, "repetition_penalty": 1.25, "min_p": "low"}
    (original / "generation_config.json").write_text(json.dumps(sampling | {"eos_token_id": [7, 2]}))
    (original / "additional_chat_templates").mkdir()
    (original / "additional_chat_templates/tool-use.jinja").write_text("tools")
    (original / "chat_template.jinja").write_text("plain")
    small = quantkit.quantize(original, tmp_path / "small", target="gguf")
    with pytest.warns(quantkit.QuantkitWarning, match="min_p is 'low'"):
        file = quantkit.export_model(small, format="gguf", output=tmp_path / "model.gguf")
    found = {key: (field.contents(), field.types[0].name) for key, field in gguf.GGUFReader(file).fields.items()}
    assert {key: value for key, value in found.items() if "sampling" in key or "template" in key} == {
        "general.sampling.temp": (1, "FLOAT32"),
        "general.sampling.top_k": (20, "INT32"),
        "general.sampling.top_p": (0.5, "FLOAT32"),
        "general.sampling.penalty_repeat": (1.25, "FLOAT32"),
        "tokenizer.chat_template": ("plain", "STRING"),
        "tokenizer.chat_template.tool_use": ("tools", "STRING"),
        "tokenizer.chat_templates": (["tool_use"], "ARRAY"),
    }
    assert [found[f"tokenizer.ggml.{role}_token_id"][0] for role in ("eos", "eot", "eom")] == [2, 2, 7]


def test_a_sliding_window_cuts_the_context(exported):
    with pytest.warns(quantkit.QuantkitWarning, match="sliding window"):
        assert fields(exported("mistral"))["llama.context_length"] == 8


def test_a_model_that_llama_cpp_would_run_differently_is_refused(exported):
    with pytest.raises(InputError, match="the activation gelu"):
        exported(settings={"hidden_act": "gelu"})


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {"attention_bias": True, "rope_scaling": LLAMA3}, {"bits": 4}),
        ("llama", {"intermediate_size": 100}, {"preset": "accurate", "limit": 1}),
        ("qwen2", {}, {"exclude": ["k_proj"]}),
        ("qwen3", {}, {}),
        ("gpt2", {}, {"bits": 4}),
    ],
    ids=str,
)
def test_reading_an_export_gives_the_model_that_was_measured(exported, tmp_path, kind, settings, options):
    file = exported(kind, settings, **options)
    expected = quantkit.load(tmp_path / "small", "reference")(IDS)
    np.testing.assert_allclose(logits(file, tmp_path / "float"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "block"), [(Type.Q5_0, 32), (Type.Q4_1, 32), (Type.TQ2_0, 256), (Type.BF16, None)], ids=str
)
def test_inputs_are_quantized_as_in_llama_cpp(exported, tmp_path, kind, block):
    decoded = {}

    def change(name, data, old):
        if "ffn_down" not in name:
            return data, old
        data = gguf.quantize(gguf.dequantize(data, old), kind)
        decoded[name] = gguf.dequantize(data, kind)
        return data, kind

    other = rewritten(exported(settings={"intermediate_size": 512}), tmp_path / "other.gguf", change)
    pair = open_pair(other, tmp_path / "float")
    x = np.random.default_rng(0).normal(size=(3, 512)).astype(np.float32)
    runs = x.reshape(-1, block or 1)
    scales = abs(runs).max(axis=1, keepdims=True) / 127
    expected = ((runs / scales).round() * scales).reshape(x.shape) @ decoded["blk.1.ffn_down.weight"].T
    np.testing.assert_allclose(pair.quantized_network.blocks[1].mlp.down(x), expected, atol=1e-5)
    kernel = {32: "on int8 kernels", 256: "dequantized to float32", None: "in float32"}[block]
    assert f"2 {kind.name} matrices {kernel}" in pair.arithmetic


def test_a_fused_matmul_of_mixed_types(exported, tmp_path):
    def change(name, data, old):
        mixed = "attn_v" in name or "ffn_gate" in name
        return (gguf.quantize(gguf.dequantize(data, old), Type.Q5_1), Type.Q5_1) if mixed else (data, old)

    file = exported()
    report = quantkit.evaluate(rewritten(file, tmp_path / "other.gguf", change), against=tmp_path / "float", limit=1)
    own = quantkit.evaluate(file, against=tmp_path / "float", limit=1)
    assert 2 < report.metrics["kl"].value / own.metrics["kl"].value < 50


def test_eval_gates_a_file_and_says_what_ran(cli, exported):
    file = exported()
    assert cli("eval", rewritten(file, file.with_name("theirs.gguf"))).refused("--against")
    outcome = cli("eval", file, "--against", "float", "--limit", 1, "--json", "--require", "kl<=1e-9")
    assert outcome.status == 1
    assert outcome.json["quantized"]["bytes"] == file.stat().st_size
    assert outcome.json["quantized"]["arithmetic"].startswith("15 Q8_0 matrices on int8 kernels")
    assert outcome.json["metrics"]["kl"] == cli("eval", "small", "--limit", 1, "--json").json["metrics"]["kl"]


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (lambda name, *rest: None if "1.ffn_up" in name else rest, {}, "blk.1.ffn_up.weight is missing"),
        (lambda name, data, kind: (data[:32], kind), {}, "token_embd.weight is [32, 64], not [320, 64]"),
        (lambda name, *rest: rest, {"general.architecture": "gemma"}, "'gemma'"),
    ],
)
def test_a_file_of_another_model_is_refused(cli, exported, tmp_path, change, settings, words):
    other = rewritten(exported(), tmp_path / "other.gguf", change, **settings)
    assert cli("eval", other, "--against", "float").refused(words, "--against")


def test_our_own_file_knows_its_float_model(cli, exported, tmp_path):
    assert cli("eval", exported(), "--against", write_model("llama", tmp_path / "other", seed=1)).refused("differs")


def test_parts_are_read_as_one_file(exported, tmp_path):
    file = exported()
    for number, keeps in ((1, lambda name: "blk.1" not in name), (2, lambda name: "blk.1" in name)):
        part = tmp_path / f"m-0000{number}-of-00002.gguf"
        rewritten(file, part, lambda name, *rest, keeps=keeps: keeps(name) and rest, **{"split.count": 2})
    whole = logits(tmp_path / "m-00001-of-00002.gguf", tmp_path / "float")
    np.testing.assert_array_equal(whole, logits(file, tmp_path / "float"))
    with pytest.raises(InputError, match="Name the first"):
        read_container(part)


def header(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (lambda data: data[:-40], "truncated"),
        (lambda data: data[:1000], "ends inside its header"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "little-endian"),
        (lambda data: header(2**40, 0), "limit"),
        (lambda data: header(0, 1) + struct.pack("<Q", 2**60), "ends inside"),
        (lambda data: header(0, 1) + struct.pack("<QIIQ", 0, 9, 8, 2**40), "tokens and merges"),
        (lambda data: header(0, 2) + struct.pack("<QIB", 0, 0, 1) * 2, "repeats a key"),
        (lambda data: header(1, 0) + struct.pack("<QIQIQ", 0, 1, 32, 999, 0), "type 999"),
    ],
)
def test_a_damaged_file_is_refused(cli, exported, damage, words):
    file = exported()
    file.write_bytes(damage(file.read_bytes()))
    assert cli("eval", file, "--against", "float").refused("model.gguf", words)
