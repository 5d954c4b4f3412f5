"""Every variant of every family as a tiny model, with inputs. scripts/make_golden.py runs them through transformers."""

from pathlib import Path

import numpy as np

from support import tiny, tiny_decoders, tiny_encoders, tiny_seq2seq, tiny_tokenizers

GOLDEN = Path(__file__).parents[1] / "architectures" / "golden.npz"
NEW_TOKENS = 12
_KEPT_VALUES = 256

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_SLIDING = {"use_sliding_window": True, "sliding_window": 6}
_LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + n / 4 for n in range(6)],
    "long_factor": [1.0 + n for n in range(6)],
}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA4_LARGE = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
_ALL_POOLINGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")

# By name: a kind of `tiny`, and what its config changes.
VARIANTS = {kind: (kind, {}) for kind in tiny.KINDS} | {
    **{
        f"{f}-{head}": (f"{f}-{head}", {})
        for f in (*tiny_encoders.FAMILIES, "modernbert")
        for head in tiny_encoders.HEADS
    },
    "llama-theta": ("llama", {"rope_theta": 500.0}),
    "llama-linear-rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama-dynamic-rope": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama-llama3-rope": ("llama", {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}}),
    "llama-nested-rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3}}),
    "qwen2-yarn": ("qwen2", {"rope_scaling": _YARN}),
    "qwen2-yarn-tuned": (
        "qwen2",
        {"rope_scaling": _YARN | {"beta_fast": 8, "attention_factor": 1.5, "truncate": False}},
    ),
    "llama-wide-heads": ("llama", {"head_dim": 24}),
    "llama-null-head-dim": ("llama", {"head_dim": None}),
    "llama-8-heads-over-2": ("llama", {"num_attention_heads": 8}),
    "llama-one-kv-head": ("llama", {"num_key_value_heads": 1}),
    "llama-null-kv-heads": ("llama", {"num_key_value_heads": None}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-untied": ("llama", {"tie_word_embeddings": False}),
    "llama-epsilon": ("llama", {"rms_norm_eps": 0.1}),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
    "llama-odd-sizes": ("llama", {"hidden_size": 72, "intermediate_size": 99, "vocab_size": 331}),
    "llama-bf16": ("llama", {"dtype": "bf16"}),
    "llama-f16": ("llama", {"dtype": "f16"}),
    "llama-classifier": ("llama", {"head": "classifier"}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2-unused-window": ("qwen2", {"sliding_window": 6, "max_window_layers": 1}),
    "qwen2-sliding": ("qwen2", _SLIDING | {"max_window_layers": 1}),
    "qwen3-layer-types": ("qwen3", _SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3-embeddings": ("qwen3", {"head": "embeddings"}),
    **{kind: (kind, {}) for kind in tiny_decoders.WRAPPERS},
    "llava-untied": ("llava", {"tie_word_embeddings": False}),
    "gemma2-other-scale": ("gemma2", {"query_pre_attn_scalar": 8, "final_logit_softcapping": None}),
    "gemma2-classifier": ("gemma2", {"head": "classifier"}),
    "gemma3-linear-rope": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3-nested-rope": (
        "gemma3_text",
        {"rope_parameters": {"full_attention": {"rope_theta": 300.0}, "sliding_attention": {"rope_theta": 50.0}}},
    ),
    "gemma4-experts": ("gemma4_text", _GEMMA4_EXPERTS | _GEMMA4_LARGE | {"num_global_key_value_heads": 1}),
    "gemma4-per-layer-config": ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 64}, "3": {"head_dim": 64}}}),
    "phi3-sliding": ("phi3", {"sliding_window": 6}),
    "phi4-mini": (
        "phi3",
        {"partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE, "tie_word_embeddings": True}
        | {"original_max_position_embeddings": 256},
    ),
    "olmo2-biases": ("olmo2", {"attention_bias": True}),
    "olmo3-yarn": ("olmo3", {"rope_scaling": _YARN}),
    "granite-biases": ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "granitemoe-fused": ("granitemoe", {"stored": "fused", "dtype": "bf16"}),
    "smollm3-sliding": ("smollm3", _SLIDING | {"no_rope_layers": [1, 0, 0, 1]}),
    "mixtral-fused": ("mixtral", {"stored": "fused", "sliding_window": 6}),
    "qwen3-moe-unnormalized": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0], "stored": "fused"}),
    "gpt-oss-other-limit": ("gpt_oss", {"swiglu_limit": 3.0, "swiglu_alpha": 1.2, "dtype": "bf16"}),
    "qwen3.5-odd-sizes": (
        "qwen3_5_text",
        {
            "linear_key_head_dim": 12,
            "linear_value_head_dim": 21,
            "linear_num_key_heads": 4,
            "linear_conv_kernel_dim": 7,
        },
    ),
    "qwen3.5-experts-one-by-one": ("qwen3_5_moe_text", {"stored": "one by one"}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 64, "activation_function": "relu"}),
    "gpt2-scaled-by-depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.1}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False}),
    "gpt2-classifier": ("gpt2", {"head": "classifier"}),
    "bert-gelu-new": ("bert-masked-lm", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
    "bert-relu": ("bert-masked-lm", {"hidden_act": "relu"}),
    "bert-untied": ("bert-masked-lm", {"tie_word_embeddings": False}),
    "bert-one-type": ("bert-classifier", {"type_vocab_size": 1}),
    "bert-bf16": ("bert-classifier", {"dtype": "bf16"}),
    "bert-cls-pooling": ("bert-embeddings", {"pooling": ("cls_token",), "normalize": False}),
    "bert-all-poolings": ("bert-embeddings", {"pooling": _ALL_POOLINGS, "normalize": False}),
    "bert-dense": ("bert-embeddings", {"pooling": ("cls_token", "mean_tokens"), "dense": 24}),
    "bert-long-pipeline": ("bert-embeddings", {"dense": 48, "extras": True}),
    "roberta-relu": ("roberta-masked-lm", {"hidden_act": "relu"}),
    "roberta-other-padding": ("roberta-tagger", {"pad_token_id": 0, "type_vocab_size": 2}),
    "camembert": (
        "roberta-classifier",
        {"model_type": "camembert", "architectures": ["CamembertForSequenceClassification"]},
    ),
    "distilbert-relu": ("distilbert-masked-lm", {"activation": "relu"}),
    "mpnet-long": ("mpnet-tagger", {"max_position_embeddings": 202}),
    "modernbert-biases": (
        "modernbert-classifier",
        {f"{key}_bias": True for key in ("attention", "mlp", "norm", "classifier")} | {"classifier_pooling": "mean"},
    ),
    "modernbert-thetas": ("modernbert-tagger", {"global_rope_theta": 300.0, "local_rope_theta": 20.0}),
    "t5-original": ("t5", {"feed_forward_proj": "relu", "tie_word_embeddings": True, "num_decoder_layers": 3}),
    "t5-few-buckets": ("t5", {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}),
    "t5-long": ("t5", {}),
    "bart-scaled": ("bart", {"scale_embedding": True, "activation_function": "relu", "decoder_attention_heads": 2}),
    "whisper-shallow-decoder": ("whisper", {"decoder_layers": 1, "num_mel_bins": 24, "seconds": 1}),
    "dinov2-own-size": ("dinov2", {"image_size": 32, "qkv_bias": False}),
    "dinov2-oblong": ("dinov2", {"use_swiglu_ffn": True, "architectures": ["Dinov2ForImageClassification"]}),
    "clip-end-token": ("clip", {"text": {"eos_token_id": 319, "hidden_act": "gelu"}}),
    "vit-oblong": ("vit", {"image_size": [24, 40], "patch_size": [8, 4], "num_channels": 1, "qkv_bias": False}),
    "vit-bare": ("vit", {"architectures": ["ViTModel"]}),
    "resnet-basic": ("resnet", {"layer_type": "basic", "hidden_sizes": [32, 48], "hidden_act": "silu"}),
    "resnet-early-strides": ("resnet", {"downsample_in_first_stage": True, "downsample_in_bottleneck": True}),
    "resnet-bare": ("resnet", {"architectures": ["ResNetModel"], "num_channels": 1}),
    "resnet-timm-bottleneck": (
        "resnet-timm",
        {"architecture": "resnet50", "layer_type": "bottleneck", "hidden_sizes": [64] * 4},
    ),
    "resnet-timm-grouped": (
        "resnet-timm",
        {"architecture": "resnext50_32x4d", "layer_type": "bottleneck", "groups": 4},
    ),
    "resnet-timm-bare": ("resnet-timm", {"num_classes": 0}),
    "wav2vec2-stable": ("wav2vec2", {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}),
    "wav2vec2-parametrized": ("wav2vec2", {"parametrized": True, "num_conv_pos_embeddings": 7}),
}


def write_variant(name, folder):
    kind, overrides = VARIANTS[name]
    return tiny.write_model(kind, folder, **overrides)


def variant_inputs(name):
    """Texts are of three lengths, padded on the right, and one holds a padding id that its mask does not hide."""
    kind, overrides = VARIANTS[name]
    random = np.random.RandomState(1)
    if kind == "wav2vec2":
        return {"input_values": random.standard_normal((2, 7001)).astype(np.float32)}
    if kind.startswith(("vit", "resnet")):
        size = overrides.get("image_size", (32, 32) if kind == "vit" else (45, 38))
        return {"pixel_values": random.standard_normal((2, overrides.get("num_channels", 3), *size)).astype(np.float32)}
    if kind == "dinov2":
        size = (75, 42) if name == "dinov2-oblong" else (32, 32)
        return {"pixel_values": random.standard_normal((2, 3, *size)).astype(np.float32)}
    longest = 200 if name.endswith("-long") else 37
    mask = (np.arange(longest) < np.array([[longest], [5], [18]])).astype(np.int64)
    inputs = {"input_ids": random.randint(3, tiny_tokenizers.VOCABULARY, mask.shape) * mask, "attention_mask": mask}
    if kind.endswith("tagger"):
        inputs["input_ids"][2, 4] = overrides.get("pad_token_id", 1)
    if kind.startswith("bert") and "type_vocab_size" not in overrides:
        inputs["token_type_ids"] = (np.arange(longest) > 2) * mask
    if kind in ("bart-classifier", "clip"):
        inputs["input_ids"][np.arange(3), mask.sum(axis=1) - 1] = 319 if name == "clip-end-token" else 2
    if kind in ("clip", "siglip"):
        inputs["pixel_values"] = random.standard_normal((2, 3, 32, 32)).astype(np.float32)
    if kind == "siglip":  # it was trained on padded texts, with no mask
        del inputs["attention_mask"]
    if kind == "whisper":
        shape = (3, overrides.get("num_mel_bins", 16), overrides.get("seconds", 8) * tiny_seq2seq.WHISPER_FRAMES)
        inputs = {"input_features": random.standard_normal(shape).astype(np.float32)}
    if kind in ("t5", "bart", "whisper"):
        target_mask = np.roll(mask, 1, axis=0)
        inputs["decoder_input_ids"] = random.randint(3, tiny_tokenizers.VOCABULARY, mask.shape) * target_mask
        inputs["decoder_attention_mask"] = target_mask
    return inputs


def encoder_inputs(name):
    """What `generate` takes: the first input, and its mask if it has one."""
    inputs = variant_inputs(name)
    return inputs.get("input_features", inputs.get("input_ids")), inputs.get("attention_mask")


def thinned(output):
    """The values of an output that the golden file keeps."""
    return output.ravel()[np.random.RandomState(0).permutation(output.size)[:_KEPT_VALUES]]
