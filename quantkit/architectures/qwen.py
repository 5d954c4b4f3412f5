"""Qwen2, Qwen3 and Qwen3-MoE, and the language models inside Qwen-VL."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar

from quantkit import nn
from quantkit.architectures.config import Config
from quantkit.architectures.experts import ExpertsConfig, SparseMlp
from quantkit.architectures.llama import FULL, SLIDING, LlamaConfig
from quantkit.architectures.model_type import ModelType
from quantkit.architectures.rotary import Rope
from quantkit.architectures.weights import Weights


class Qwen2Config(LlamaConfig):
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096,
    }  # fmt: skip
    bias_keys: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.qkv_bias = self.attention_bias or not self.qk_norm

    @cached_property
    def layer_types(self) -> list[str]:
        if not self.config.flag("use_sliding_window", False):
            return [FULL] * self.num_hidden_layers
        full = self.config.count("max_window_layers", 28, low=0)
        default = [FULL if index < full else SLIDING for index in range(self.num_hidden_layers)]
        return self.config.per_layer("layer_types", (FULL, SLIDING), default)

    def gguf_settings(self) -> dict[str, Any]:
        if not self.qk_norm:
            self.require_square_queries()
        self.require_for_gguf(not self.attention_bias, "attention_bias")
        is_multimodal = "_vl" in self.config.get("model_type")
        return super().gguf_settings() | (mrope_sections(self.config) if is_multimodal else {})


class Qwen3Config(Qwen2Config):
    defaults: ClassVar = Qwen2Config.defaults | {"head_dim": 128}
    bias_keys = ("attention_bias",)
    qk_norm = True


class Qwen3MoeConfig(Qwen3Config):
    defaults: ClassVar = Qwen2Config.defaults | {"num_key_value_heads": 4, "num_experts_per_tok": 8}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config = self.config
        self.experts = ExpertsConfig.read(config, "moe_intermediate_size", self.hidden_act)
        self.norm_topk_prob = config.get("model_type") != "qwen3_moe" or config.flag("norm_topk_prob", False)
        dense, step = config.counts("mlp_only_layers", (), low=0), config.count("decoder_sparse_step", 1)
        self.sparse = [index not in dense and (index + 1) % step == 0 for index in range(self.num_hidden_layers)]

    @cached_property
    def layer_types(self) -> list[str]:
        return [SLIDING if self.config.flag("use_sliding_window", False) else FULL] * self.num_hidden_layers

    def read_mlp(self, weights: Weights, block: str, index: int) -> nn.Module:
        if not self.sparse[index]:
            return super().read_mlp(weights, block, index)
        c = self.experts
        experts = c.experts(c.read_projections(weights, f"{block}.mlp.experts"), self.norm_topk_prob)
        return SparseMlp(c.read_router(weights, f"{block}.mlp.gate"), experts)

    def gguf_settings(self) -> dict[str, Any]:
        self.require_for_gguf(all(self.sparse), "dense layers")
        self.require_for_gguf(self.norm_topk_prob, "norm_topk_prob off")
        return super().gguf_settings() | self.experts.gguf_settings()


def mrope_sections(config: Config, default: tuple[int, ...] | None = None) -> dict[str, list[int]]:
    """How multimodal RoPE shares its frequencies among time, height and width. On text, all three are the position."""
    sections = Rope(config, None).section.counts("mrope_section", default, low=0)
    return {"rope.dimension_sections": [*sections, 0, 0, 0, 0][:4]}


def _model_type(config_class: type[LlamaConfig], gguf_architecture: str, **options: Any) -> ModelType:
    return config_class.model_type("Qwen", config_class.gguf(gguf_architecture, **options), tokenizer_class="Qwen2")


MODEL_TYPES = {
    "qwen2": _model_type(Qwen2Config, "qwen2"),
    "qwen3": _model_type(Qwen3Config, "qwen3", tasks=("causal-lm", "embeddings")),
    "qwen3_moe": _model_type(Qwen3MoeConfig, "qwen3moe"),
    "qwen2_vl_text": _model_type(Qwen2Config, "qwen2vl"),
    "qwen2_5_vl_text": _model_type(Qwen2Config, "qwen2vl"),
    "qwen3_vl_text": _model_type(Qwen3Config, "qwen3vl"),
    "qwen3_vl_moe_text": _model_type(Qwen3MoeConfig, "qwen3vlmoe"),
}
