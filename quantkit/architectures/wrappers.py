"""Vision-language wrappers. Their language model runs on text, and their vision tower is carried along in float."""

from __future__ import annotations

from dataclasses import replace

from quantkit.architectures.config import Config

# By the wrapper's model type: its language model's, where `text_config` names none.
_LANGUAGE_MODELS = {
    **dict.fromkeys(("llava", "llava_next", "idefics3", "smolvlm"), "llama"),
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    **{
        name: f"{name}_text"
        for name in ("gemma3", "gemma4", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    },
}
GENERIC_TOKENIZERS = ("llava", "llava_next", "smolvlm")  # as `ModelType.generic_tokenizer`
# LLaVA's `text_config` leaves out the sizes that are transformers' defaults.
_7B = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_SIZES = {"llama": _7B | {"intermediate_size": 11008}, "mistral": _7B | {"intermediate_size": 14336}}


def language_model_config(config: Config) -> Config:
    """A wrapper's config as that of its language model. Any other config is returned as it is."""
    default_type = _LANGUAGE_MODELS.get(str(config.get("model_type")))
    if default_type is None:
        return config
    text = config.section("text_config") if config.get("text_config") else config
    model_type = default_type if default_type.endswith("_text") else str(text.get("model_type", default_type))
    values = {
        **_SIZES.get(model_type, {}),
        **text.values,
        "model_type": model_type,
        "architectures": [name.replace("ForConditionalGeneration", "ForCausalLM") for name in config.classes()],
        "eos_token_id": config.get("eos_token_id", text.get("eos_token_id")),
        **{key: config.get(key) for key in ("id2label", "problem_type", "auto_map")},
    }
    if config.get("model_type") == "gemma3":  # this wrapper applies its own head, with no soft cap
        values["final_logit_softcapping"] = None
    return replace(text, values=values | ({"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}))
