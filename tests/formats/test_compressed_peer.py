"""Exports in transformers with the compressed-tensors package, and that package's own models in `eval`."""

import numpy as np
import pytest

import quantkit
from quantkit.architectures.model import Model
from quantkit.backends import get_backend
from quantkit.checkpoint import open_checkpoint
from quantkit.data.preprocess.tokenizer import load_tokenizer
from quantkit.workflows.model_pair import open_pair
from support.tiny import write_model
from support.trained_tokenizers import TEXT

pytestmark = pytest.mark.peer

IDS = np.random.default_rng(0).integers(5, 300, (4, 64))
W8A8 = {"granularity": "channel", "activations": "dynamic"}


def their_logits(folder, ids):
    """In float32 whatever the config names, so that they show the stored values and not 16-bit arithmetic."""
    import torch
    from transformers import AutoModelForCausalLM

    model, found = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(found.values()), found
    model.register_forward_pre_hook(lambda *_: torch.nn.Module.float(model) and None)  # FP4 unpacks to bfloat16.
    with torch.no_grad():
        return model(torch.from_numpy(ids)).logits.numpy()


def kl(expected, actual):
    import torch

    p, q = (torch.from_numpy(logits).double().log_softmax(-1) for logits in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())


def assert_as_measured(original, tmp_path, ids, **options):
    small = quantkit.quantize(original, tmp_path / "small", target="compressed-tensors", **options)
    theirs = their_logits(quantkit.export_model(small, format="compressed-tensors", output=tmp_path / "out"), ids)
    exact, ours = (quantkit.load(model)(ids) for model in (original, small))
    errors = kl(exact, theirs), kl(exact, ours)
    print("KL by transformers, and by quantkit:", *errors)
    assert errors[0] == pytest.approx(errors[1], rel=0.25)
    return theirs, ours


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"bits": 4, "preset": "accurate", "limit": 1}),
        ("qwen2", {"bits": 4, "affine": True}),
        *(
            (kind, {"bits": 4})
            for kind in ("gemma2", "gemma3_text", "gemma4_text", "phi3", "olmo3", "granite", "smollm3")
        ),
        ("qwen3_5_text", {"bits": 4}),
        ("qwen3", {"granularity": "channel", "affine": True, "exclude": ["layers.0"]}),
    ],
    ids=str,
)
def test_weight_only_models_give_the_same_logits(tmp_path, kind, options):
    theirs, ours = assert_as_measured(write_model(kind, tmp_path / "float", dtype="bf16"), tmp_path, IDS, **options)
    np.testing.assert_allclose(theirs, ours, atol=1e-3)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "qwen3_5_moe_text"])
def test_experts(tmp_path, kind):
    """transformers rounds their dequantized weights to 16 bits, so only the errors are compared."""
    recipe = {"rules": [{"match": "self_attn", "bits": 8}]}
    assert_as_measured(write_model(kind, tmp_path / "float", dtype="bf16"), tmp_path, IDS, bits=4, recipe=recipe)


@pytest.mark.parametrize("kind", ["llava", "idefics3", "gemma3", "qwen2_vl", "qwen3_5"])
def test_wrappers(tmp_path, kind):
    import torch
    from transformers import AutoModelForImageTextToText

    whole = AutoModelForImageTextToText.from_pretrained(write_model(kind, tmp_path / "seeded"), dtype=torch.bfloat16)
    whole.save_pretrained(tmp_path / "float")  # with a whole vision tower
    small = quantkit.quantize(
        tmp_path / "float", tmp_path / "small", target="compressed-tensors", bits=4, exclude="layers.1"
    )
    out = quantkit.export_model(small, format="compressed-tensors", output=tmp_path / "out")
    model, found = AutoModelForImageTextToText.from_pretrained(out, dtype=torch.float32, output_loading_info=True)
    assert not any(found.values()), found
    with torch.no_grad():
        np.testing.assert_allclose(model(torch.from_numpy(IDS)).logits.numpy(), quantkit.load(small)(IDS), atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "fast", "limit": 1},
        W8A8 | {"affine_activations": True},
        W8A8 | {"activations": "static", "limit": 1},
        W8A8 | {"activations": "static", "affine_activations": True, "limit": 1},
    ],
    ids=str,
)
def test_w8a8(tmp_path, options):
    assert_as_measured(write_model("mistral", tmp_path / "float"), tmp_path, IDS, **options)


@pytest.mark.parametrize(("dtype", "name"), [("bf16", "bfloat16"), ("f16", "float16")])
@pytest.mark.parametrize(
    "options", [{"preset": "accurate", "bits": 4}, {"preset": "fast", "activations": "static"}], ids=str
)
def test_a_16_bit_model_loads_in_its_type_with_no_value_rounded(tmp_path, dtype, name, options):
    import torch
    from transformers import AutoModelForCausalLM

    original = write_model("llama", tmp_path / "float", dtype=dtype)
    assert_as_measured(original, tmp_path, IDS, limit=1, **options)
    model, ours = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), open_checkpoint(tmp_path / "small").tensors
    held = {key: value for key, value in model.state_dict().items() if value.is_floating_point()}
    assert {value.dtype for value in held.values()} == {getattr(torch, name)}
    for key, source in ours.items():
        if source.scheme is None:
            np.testing.assert_array_equal(held[key].float(), source.load().astype(np.float32))
            continue
        np.testing.assert_array_equal(held[f"{key}_scale"].float(), source.load().scales)
        if source.plan.scale:
            assert held[key.replace(".weight", ".input_scale")].item() == source.plan.scale
    with torch.no_grad():
        logits = model(torch.from_numpy(IDS)).logits.float().numpy()
    exact = quantkit.load(original)(IDS)
    assert kl(exact, logits) == pytest.approx(kl(exact, quantkit.load(tmp_path / "small")(IDS)), rel=0.3)


@pytest.mark.parametrize("preset", ["plain", "accurate"])
@pytest.mark.parametrize("name", ["FP8", "FP8_BLOCK", "NVFP4", "MXFP4", "W4A16", "W8A8"])
def test_named_schemes(tmp_path, name, preset):
    original = write_model(
        "llama", tmp_path / "float", dtype="bf16", hidden_size=256, intermediate_size=256, head_dim=64
    )
    assert_as_measured(original, tmp_path, IDS, scheme=name, preset=preset, limit=1)


def test_a_rotation_is_the_package_s_own(tmp_path):
    import torch
    from compressed_tensors.transform import TransformConfig, apply_transform_config
    from transformers import AutoModelForCausalLM

    small = quantkit.quantize(write_model("llama", tmp_path / "float"), tmp_path / "small", scheme="W8A16", rotate=True)
    out = quantkit.export_model(small, format="compressed-tensors", output=tmp_path / "out")
    config = TransformConfig(**open_checkpoint(out).config["quantization_config"]["transform_config"])
    config.config_groups["v"].apply.pop()  # the weights are rotated already
    apply_transform_config(model := AutoModelForCausalLM.from_pretrained(out), config)
    with torch.no_grad():
        np.testing.assert_allclose(model(torch.from_numpy(IDS)).logits.numpy(), quantkit.load(small)(IDS), atol=1e-3)


def test_several_schemes_in_one_model(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        '[[rules]]\nmatch = "down_proj"\nbits = 4\n'
        '[[rules]]\nmatch = "o_proj"\ngranularity = "channel"\nactivations = "dynamic"\n'
    )
    assert_as_measured(write_model("llama", tmp_path / "float"), tmp_path, IDS, recipe=recipe)
    assert open_pair(tmp_path / "out", tmp_path / "float").arithmetic.count(" int") == 5


@pytest.mark.hub
@pytest.mark.parametrize("options", [W8A8, {"bits": 4}], ids=str)
def test_a_real_model(tmp_path, options):
    hub_id = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = load_tokenizer(quantkit.checkpoint.locate(hub_id).folder).encode(TEXT)
    assert_as_measured(hub_id, tmp_path, np.reshape(ids[:512], (2, 256)), **options)


def their_model(original, folder, schemes):
    """Quantized by MinMax with the package's own code, and saved as llm-compressor saves."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(original)
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            runs = module.weight.detach().reshape(*module.weight_scale.shape, -1)
            scale, zero_point = calculate_qparams(runs.amin(-1), runs.amax(-1), scheme.weights)
            module.weight_scale.data = scale
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero_point
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def scheme(targets=("Linear",), inputs=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


TOKENS = {"strategy": "token", "dynamic": True}


@pytest.mark.parametrize(
    ("schemes", "exact"),
    [
        ([scheme(num_bits=4, group_size=32, symmetric=False)], True),
        ([scheme(num_bits=3, group_size=16)], True),
        ([scheme(["re:.*self_attn.*_proj$"], strategy="tensor"), scheme(num_bits=4, group_size=64)], True),
        ([scheme(inputs=TOKENS, strategy="channel")], False),
        ([scheme(inputs=TOKENS, num_bits=4, group_size=32)], False),
        ([scheme(inputs=TOKENS | {"type": "float"}, strategy="channel", type="float")], False),
    ],
    ids=["W4A16 affine", "W3A16", "mixed", "W8A8", "W4A8", "FP8"],
)
def test_eval_runs_their_models_as_they_do(tmp_path, schemes, exact):
    original = write_model("llama", tmp_path / "float")
    folder = their_model(original, tmp_path / "theirs", {f"group_{index}": s for index, s in enumerate(schemes)})
    theirs, ours = their_logits(folder, IDS), Model(open_pair(folder, original).quantized_network, get_backend())(IDS)
    if exact:
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    expected = quantkit.load(original)(IDS)
    assert kl(expected, ours) == pytest.approx(kl(expected, theirs), rel=0.1)
