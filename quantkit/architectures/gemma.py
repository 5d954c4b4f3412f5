"""Gemma 2 and 3: scaled embeddings, norms on both sides of each layer, soft caps, and sliding windows."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from quantkit.architectures.base import leave_to_tracing
from quantkit.architectures.config import Config
from quantkit.architectures.decoder_block import NormNames
from quantkit.architectures.llama import FULL, SLIDING, LlamaConfig
from quantkit.architectures.rotary import Rope, of_layer_type
from quantkit.backends.specs import AttentionSpec

GGUF_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
SIGNATURE_TENSOR = "layers.0.pre_feedforward_layernorm.weight"


class GemmaConfig(LlamaConfig):
    """What Gemma 2, 3 and 4 share. A wrapper's `text_config` may leave out any size, so all have defaults."""

    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 4096,
        "max_position_embeddings": 131072, "tie_word_embeddings": True,
    }  # fmt: skip
    bias_keys = ("attention_bias",)
    activation_key, gguf_activation = "hidden_activation", "gelu_tanh"
    norm_names = NormNames("input_layernorm", *GGUF_NAMES)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        leave_to_tracing("use_bidirectional_attention", config.get("use_bidirectional_attention") in (True, "all"))
        self.embedding_multiplier = self.hidden_size**0.5
        self.final_logit_softcapping = self.config.optional_number("final_logit_softcapping")

    def gguf_settings(self) -> dict[str, Any]:
        self.require_for_gguf(not self.attention_bias, "attention_bias")
        softcap = {"final_logit_softcapping": self.final_logit_softcapping or 0.0}
        return super().gguf_settings() | self.gguf_window_settings() | softcap

    def gguf_sliding_rope(self) -> dict[str, Any]:
        sliding = Rope(self.rope_config(SLIDING), None)
        self.require_for_gguf(sliding.kind == "default", "scaled RoPE in sliding layers")
        return {"rope.freq_base_swa": sliding.theta}


class Gemma2Config(GemmaConfig):
    defaults: ClassVar = GemmaConfig.defaults | {
        "vocab_size": 256000, "max_position_embeddings": 8192,
        "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0,
    }  # fmt: skip
    zero_centered_norms = True

    @cached_property
    def layer_types(self) -> list[str]:
        return self.read_layer_types(2)

    def attention_spec(self, index: int) -> AttentionSpec:
        softcap = self.config.optional_number("attn_logit_softcapping")
        return replace(super().attention_spec(index), scale=_query_scale(self.config), softcap=softcap)

    def gguf_settings(self) -> dict[str, Any]:
        softcap = self.attention_spec(0).softcap
        self.require_for_gguf(bool(softcap and self.final_logit_softcapping), "no soft cap")
        return super().gguf_settings() | {"attn_logit_softcapping": softcap}

    def gguf_attention_scale(self) -> float:
        return _gguf_query_scale(self, layers_of_27b=46)


class Gemma3Config(GemmaConfig):
    defaults: ClassVar = GemmaConfig.defaults | {"vocab_size": 262208}
    zero_centered_norms = qk_norm = True

    @cached_property
    def layer_types(self) -> list[str]:
        return self.read_layer_types(self.config.count("sliding_window_pattern", 6))

    def rope_config(self, layer_type: str) -> Config:
        key, theta = ("rope_theta", 1e6) if layer_type == FULL else ("rope_local_base_freq", 1e4)
        return of_layer_type(self.config, layer_type, self.config.get(key, theta))

    def attention_spec(self, index: int) -> AttentionSpec:
        return replace(super().attention_spec(index), scale=_query_scale(self.config))

    def gguf_settings(self) -> dict[str, Any]:
        self.require_for_gguf(Rope(self.rope_config(FULL), None).kind != "yarn", "YaRN")
        return super().gguf_settings() | self.gguf_sliding_rope()

    def gguf_attention_scale(self) -> float:
        return _gguf_query_scale(self, layers_of_27b=62)


def _query_scale(config: Config) -> float:
    return float(config.number("query_pre_attn_scalar", 256, positive=True) ** -0.5)


def _gguf_query_scale(c: GemmaConfig, layers_of_27b: int) -> float:
    """GGUF has no key for it. llama.cpp knows the 27B model, which differs, by its number of layers."""
    is_27b = c.num_hidden_layers == layers_of_27b
    return float((c.hidden_size // c.num_attention_heads if is_27b else c.head_dim) ** -0.5)


MODEL_TYPES = {
    "gemma2": Gemma2Config.model_type(
        "Gemma",
        Gemma2Config.gguf("gemma2", GGUF_NAMES, tied_head=True, window_period=2),
        SIGNATURE_TENSOR,
        tokenizer_class="Gemma",
    ),
    "gemma3_text": Gemma3Config.model_type(
        "Gemma", Gemma3Config.gguf("gemma3", GGUF_NAMES, window_period=6), SIGNATURE_TENSOR, tokenizer_class="Gemma"
    ),
}
