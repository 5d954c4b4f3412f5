"""Adapters that peft saves, beside peft's own model with the adapter not merged."""

import numpy as np
import pytest

import quantkit
from support.tiny_variants import variant_inputs, write_variant

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore::UserWarning")]

LM, EVERY = {"task_type": "CAUSAL_LM"}, {"target_modules": "all-linear"}
# By name: the base's variant, the class that it is loaded as if not its own, and the adapter's options.
CASES = {
    "plain": ("llama", None, LM),
    "bf16-base": ("llama-bf16", None, LM | EVERY),
    "rslora": ("qwen2", None, EVERY | {"use_rslora": True}),
    "patterns": ("llama", None, EVERY | {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 3}}),
    "some-layers": ("llama", None, {"layers_to_transform": [1], "exclude_modules": ["v_proj"]}),
    "dora": ("llama", None, EVERY | {"use_dora": True}),
    "biases": ("llama-biases", None, EVERY | {"bias": "all", "lora_bias": True, "init_lora_weights": True}),
    "saved-norms": ("gemma2", None, {"modules_to_save": ["input_layernorm"]}),
    "embedding": ("llama-untied", None, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "tied-embedding": ("llama", None, {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied-head": ("llama", None, {"target_modules": ["lm_head"]}),
    "kept-tied": ("llama", None, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved-head": ("llama", None, {"modules_to_save": ["lm_head"]}),
    "saved-and-tied": ("llama", None, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "more-tokens": ("llama", None, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "more-tokens-untrained": ("llama", None, {}),
    "conv1d": ("gpt2", None, EVERY | {"use_dora": True}),
    "fused-projections": ("phi3", None, EVERY),
    "delta-net": ("qwen3_5_text", None, EVERY),
    "beside-experts": ("granitemoe", None, {"target_modules": ["q_proj", "o_proj"]}),
    "wrapper": ("llava", None, {"target_modules": r".*language_model.*\.(q|down)_proj"}),
    "new-classifier": ("bert", "AutoModelForSequenceClassification", {"task_type": "SEQ_CLS"}),
    "classifier-on-embedder": ("bert-embeddings", "AutoModelForSequenceClassification", {"task_type": "SEQ_CLS"}),
    "renamed-modules": ("vit", None, EVERY),
    "renamed-attention": ("dinov2-oblong", None, {"target_modules": ["q_proj", "o_proj"]}),
    "new-tagger": ("roberta-masked-lm", "AutoModelForTokenClassification", {"task_type": "TOKEN_CLS"}),
    "decoder-as-classifier": ("llama-untied", "AutoModelForSequenceClassification", {"task_type": "SEQ_CLS"}),
    "t5": ("t5-original", None, {"task_type": "SEQ_2_SEQ_LM"}),
    "whisper": ("whisper", None, {"target_modules": ["k_proj", "fc2"]}),
    "convolution": ("clip", None, {"target_modules": ["patch_embedding", "v_proj"], "use_dora": True}),
}


def trained(model, options, torch):
    import peft

    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    with torch.no_grad():
        for parameter in (each for each in adapted.parameters() if each.requires_grad):
            parameter += 0.05 * torch.randn_like(parameter)
    return adapted.eval()


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_gives_what_peft_gives(tmp_path, case):
    import torch
    import transformers

    from support.references import reference_model

    variant, auto_class, options = CASES[case]
    base, inputs = write_variant(variant, tmp_path / "base"), variant_inputs(variant)
    torch.manual_seed(0)
    if auto_class:
        model = getattr(transformers, auto_class).from_pretrained(
            base, num_labels=3, pad_token_id=int("roberta" in variant)
        )
    else:
        model = reference_model(base).model
    if case.startswith("more-tokens"):
        model.resize_token_embeddings(333)
    adapted = trained(model, options, torch)
    adapted.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        output = adapted(**{name: torch.as_tensor(array) for name, array in inputs.items()})
    expected = output["logits_per_image" if variant == "clip" else "logits"].numpy()
    if expected.ndim == 3:
        expected = expected * inputs.get("decoder_attention_mask", inputs.get("attention_mask"))[..., None]

    np.testing.assert_allclose(quantkit.load(tmp_path / "adapter")(**inputs), expected, rtol=0, atol=2e-4)
    alone = quantkit.load(base)(**inputs)
    assert alone.shape != expected.shape or np.abs(alone - expected).max() > 0.01
    quantized = quantkit.quantize(base, tmp_path / "int8", adapter=tmp_path / "adapter")
    assert np.abs(quantkit.load(quantized)(**inputs) - expected).mean() < 0.1 * np.abs(expected).mean()
