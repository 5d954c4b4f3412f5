"""A GGUF file with no float model: as `--against`, and in `run`."""

import gguf
import numpy as np
import pytest

import quantkit
from quantkit.data.preprocess.tokenizer import load_tokenizer
from quantkit.formats.gguf.standalone import load_gguf
from support import trained_tokenizers as trained
from support.gguf_files import rewritten
from support.tiny import write_model
from support.tiny_variants import VARIANTS

IDS = np.arange(5, 45)[None]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
KINDS = ("qwen2", "qwen3", "qwen3_moe", "mixtral", "granite", "granitemoe", "gemma2", "gemma3_text", "phi3", "smollm3")


def as_f16(name, data, kind):
    is_quantized = kind == gguf.GGMLQuantizationType.Q8_0
    return (
        (gguf.dequantize(data, kind).astype(np.float16), gguf.GGMLQuantizationType.F16)
        if is_quantized
        else (data, kind)
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in (*KINDS, "olmo2", "olmo3")),
        ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}, "attention_bias": True}),
        *(VARIANTS[name] for name in ("gemma3-linear-rope", "phi4-mini", "olmo3-yarn")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_runs_by_itself_as_its_model_does(quantized, tmp_path, kind, settings):
    small = quantized(kind, settings, target="gguf")
    file = rewritten(quantkit.export_model(small, format="gguf", output=tmp_path / "ours.gguf"), tmp_path / "m.gguf")
    expected = quantkit.load(small, "reference")(IDS)
    np.testing.assert_allclose(quantkit.load(file, "reference")(IDS), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "sentencepiece"])
def test_the_rebuilt_tokenizer_gives_the_same_tokens(tmp_path, name):
    folder = write_model("llama", tmp_path / "float", vocab_size=trained.SIZE)
    trained.write_sentencepiece(folder, converted=False) if name == "sentencepiece" else trained.write_byte_level(
        folder, name
    )
    rebuilt = load_gguf(quantkit.quantize(folder, tmp_path / "m.gguf")).folder
    assert load_tokenizer(rebuilt).encode(trained.TEXT, False) == load_tokenizer(folder).encode(trained.TEXT, False)


def test_a_16_bit_file_is_the_float_side(cli, quantized, tmp_path):
    eight = quantkit.export_model(quantized(target="gguf"), format="gguf", output=tmp_path / "eight.gguf")
    quantkit.export_model(tmp_path / "small", format="float", output=tmp_path / "same")
    halves = rewritten(eight, tmp_path / "f16.gguf", as_f16)
    cli("quantize", "same", "--scheme", "Q4_0", "--preset", "plain", "-o", "own")
    cli("export", "own", "--format", "gguf", "-o", "four.gguf")
    expected = cli("eval", "own", "--limit", 2, "--json").json["metrics"]["kl"]["value"]
    for model in ("four.gguf", "own"):
        report = cli("eval", model, "--against", halves, "--limit", 2, "--json").json
        assert report["metrics"]["kl"]["value"] == pytest.approx(expected, rel=0.02)
        assert report["float"]["bytes"] == halves.stat().st_size
    assert cli("eval", "four.gguf", "--against", eight).refused("already quantized (Q8_0)")
    assert cli("quantize", halves).refused("safetensors")


def test_another_architecture_needs_its_float_model(cli, quantized, tmp_path):
    ours = quantkit.export_model(quantized("gpt2", target="gguf"), format="gguf", output=tmp_path / "ours.gguf")
    run = ("--prompt", "Hello", "--max-new-tokens", 3)
    theirs, expected = rewritten(ours, tmp_path / "theirs.gguf"), cli("run", "small", *run).out
    assert cli("run", theirs, *run).refused("--against")
    assert cli("run", ours, *run).out == cli("run", theirs, "--against", "float", *run).out == expected
