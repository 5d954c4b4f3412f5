"""`--target` gives scales that the target's runtimes use as they are, and says where their kernels fall short."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import quantkit
from quantkit import QuantkitWarning
from quantkit.algorithms.folding import recorded_folds
from quantkit.architectures.model import Model
from quantkit.backends import get_backend
from quantkit.checkpoint import open_checkpoint
from quantkit.quant.scale_format import HALF_DTYPES, ScaleFormat
from quantkit.workflows.model_pair import open_pair
from support.tiny import write_model

IDS = np.arange(5, 25)[None]
DOWN = "model.layers.0.mlp.down_proj.weight"
NORM = "model.layers.0.input_layernorm.weight"
VLLM = "compressed-tensors"


def with_peak(folder, peak):
    """A Llama in which the largest weight of one matrix is `peak`."""
    file = write_model("llama", folder) / "model.safetensors"
    tensors = load_file(file)
    tensors[DOWN] *= peak / abs(tensors[DOWN]).max()
    save_file(tensors, file)
    return tensors[DOWN]


def exported(tmp_path, format=VLLM):
    return quantkit.export_model(tmp_path / "small", format=format, output=tmp_path / "out")


def assert_runs_as_measured(tmp_path):
    read = Model(open_pair(tmp_path / "out", tmp_path / "float").quantized_network, get_backend("reference", 1))
    np.testing.assert_allclose(read(IDS), quantkit.load(tmp_path / "small", "reference")(IDS), atol=1e-4)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_a_rounded_scale_is_exact_in_its_type_and_never_zero(dtype):
    scales = np.geomspace(1e-12, 6e4, 500, dtype=np.float32) * np.resize(np.float32([1, -1]), 500)
    rounded = ScaleFormat(dtype).round(scales)
    np.testing.assert_array_equal(rounded.astype(HALF_DTYPES[dtype]).astype(np.float32), rounded)
    assert (rounded / scales >= 1 - 2.0**-11).all()
    np.testing.assert_allclose(rounded, scales, rtol=2.0**-7, atol=2.0**-24)


@pytest.mark.parametrize("preset", ["plain", "fast", "accurate"])
@pytest.mark.parametrize(("peak", "bits"), [(5e-4, 8), (2e-5, 4)])
def test_tiny_weights_get_f16_scales_for_gguf(tmp_path, preset, peak, bits):
    weight = with_peak(tmp_path / "float", peak)
    options = {"preset": preset, "bits": bits, "limit": 1, "sequential": False}  # which would move the weights
    quantkit.quantize(tmp_path / "float", tmp_path / "small", target="gguf", **options)
    assert exported(tmp_path, "gguf").is_file()
    small = open_checkpoint(tmp_path / "small")
    restored = small.tensors[DOWN].load().dequantize()
    for fold in recorded_folds(small.record.notes):
        restored *= fold.smooth.multipliers if DOWN in fold.layers else 1
    assert np.linalg.norm(restored - weight) < (0.02 if bits == 8 else 0.2) * np.linalg.norm(weight)


@pytest.mark.parametrize("preset", ["plain", "accurate"])
def test_weights_too_large_for_f16_scales_stay_float_for_gguf(tmp_path, preset):
    weight = with_peak(tmp_path / "float", 1e8)
    with pytest.warns(QuantkitWarning, match="down_proj.*stays float"):
        quantkit.quantize(tmp_path / "float", tmp_path / "small", target="gguf", preset=preset, limit=1)
    np.testing.assert_array_equal(open_checkpoint(tmp_path / "small").tensors[DOWN].load(), weight)
    assert exported(tmp_path, "gguf").is_file()


@pytest.mark.parametrize(("dtype", "name"), [("bf16", "bfloat16"), ("f16", "float16"), ("f32", "float32")])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"granularity": "tensor", "affine": True},
        {"preset": "accurate", "bits": 4},
        {"preset": "fast", "activations": "static", "affine_activations": True},
    ],
    ids=str,
)
def test_compressed_tensors_keeps_the_float_models_type(quantized, tmp_path, dtype, name, options):
    quantized("llama", {"mlp_bias": True}, dtype, target=VLLM, limit=1, **options)
    folder = exported(tmp_path)
    assert json.loads((folder / "config.json").read_text())["dtype"] == name
    if dtype != "f32":
        assert {tensor.dtype for tensor in open_checkpoint(folder).stored.values()} <= {
            dtype.upper(),
            "I8",
            "I32",
            "I64",
        }
    assert_runs_as_measured(tmp_path)


def test_weights_are_quantized_against_the_norm_as_it_is_stored(quantized, tmp_path):
    """Rounding a folded bf16 norm afterwards would leave each input up to 0.4% from what its weights expect."""
    small = open_checkpoint(quantized(dtype="bf16", target=VLLM, preset="accurate", gptq=False, limit=1))
    original, name = open_checkpoint(tmp_path / "float").tensors, "model.layers.0.self_attn.q_proj.weight"
    multipliers = small.tensors[NORM].load().astype(np.float32) / original[NORM].load().astype(np.float32)
    assert multipliers.std() > 0.01
    weight = small.tensors[name].load()
    steps = original[name].load().astype(np.float32) / multipliers / np.repeat(weight.scales, 32, axis=1)
    assert abs(steps - weight.codes).max() <= 0.501
    (fold,) = (fold for fold in recorded_folds(small.record.notes) if name in fold.layers)
    np.testing.assert_allclose(fold.smooth.multipliers, multipliers, rtol=2.0**-11)


@pytest.mark.parametrize(
    ("dtype", "options"), [("bf16", {}), ("f16", {"smooth": True, "fold": True, "limit": 1})], ids=["scales", "norms"]
)
def test_values_that_16_bits_would_round_are_exported_as_float32(quantized, tmp_path, dtype, options):
    quantized("llama", {"tie_word_embeddings": True}, dtype, activations="float", exclude="embed_tokens", **options)
    with pytest.warns(QuantkitWarning, match="says float32.*--target compressed-tensors"):
        folder = exported(tmp_path)
    assert json.loads((folder / "config.json").read_text())["dtype"] == "float32"
    assert_runs_as_measured(tmp_path)


@pytest.mark.parametrize(
    "options", [{}, {"preset": "fast"}, {"preset": "accurate"}, {"granularity": "tensor"}], ids=str
)
def test_int4_scales_are_positive_for_compressed_tensors(quantized, tmp_path, options):
    quantized(target=VLLM, bits=4, limit=1, **options)
    scales = [value for key, value in load_file(exported(tmp_path) / "model.safetensors").items() if "_scale" in key]
    assert len(scales) == 14
    assert all((each > 0).all() for each in scales)


def test_positive_int4_scales_clip_nothing(quantized, tmp_path):
    weight = open_checkpoint(quantized(target=VLLM, bits=4)).tensors[DOWN].load()
    error = abs(weight.dequantize() - load_file(tmp_path / "float" / "model.safetensors")[DOWN])
    assert (error <= 0.501 * np.repeat(weight.scales, 32, axis=1)).all()
    assert (weight.codes.min(), weight.codes.max()) == (-8, 7)


def test_negative_int4_scales_export_with_a_warning(quantized, tmp_path):
    quantized(bits=4, activations="float", exclude="embed_tokens")
    with pytest.warns(QuantkitWarning, match="negative int4 scales"):
        exported(tmp_path)
    assert_runs_as_measured(tmp_path)


@pytest.mark.parametrize(
    ("flags", "said", "unsaid"),
    [
        ([], ["groups of 32", "no Machete", "uses Marlin", "block size of 64"], ["Blackwell"]),
        (["--block-size", 16], ["groups of 16", "no Machete", "no Marlin"], ["Blackwell"]),
        (["--block-size", 64], [], ["Machete", "Blackwell"]),
        (["--preset", "fast", "--limit", 1], ["Blackwell", "FP8"], ["Machete"]),
    ],
)
def test_schemes_that_vllm_runs_slowly_or_not_everywhere_get_a_note(cli, tmp_path, flags, said, unsaid):
    made = cli("quantize", write_model("llama", tmp_path / "float"), "-o", "small", "--target", VLLM, *flags)
    for outcome in (made, cli("export", "small", "--format", VLLM, "-o", "out")):
        assert outcome.status == 0
        assert [words for words in (*said, *unsaid) if words in outcome.err] == said
