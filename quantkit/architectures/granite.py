"""Granite and Granite-MoE: Llama with multipliers for the embeddings, attention, residuals and logits."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from quantkit import nn
from quantkit.architectures.config import Config
from quantkit.architectures.experts import ExpertsConfig, SparseMlp
from quantkit.architectures.llama import INTERLEAVED_ROPE, VLLM, LlamaConfig
from quantkit.architectures.weights import Weights
from quantkit.backends.specs import AttentionSpec


class GraniteConfig(LlamaConfig):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding_multiplier = config.number("embedding_multiplier", 1, positive=True)
        self.attention_multiplier = config.number("attention_multiplier", 1, positive=True)
        self.residual_multiplier = config.number("residual_multiplier", 1, positive=True)
        self.logits_scaling = config.number("logits_scaling", 1, positive=True)

    def attention_spec(self, index: int) -> AttentionSpec:
        return replace(super().attention_spec(index), scale=self.attention_multiplier)

    def gguf_settings(self) -> dict[str, Any]:
        return super().gguf_settings() | {
            "attention.scale": self.attention_multiplier,
            "embedding_scale": self.embedding_multiplier,
            "residual_scale": self.residual_multiplier,
            "logit_scale": self.logits_scaling,
        }

    def gguf_attention_scale(self) -> float:
        return self.attention_multiplier


class GraniteMoeConfig(GraniteConfig):
    defaults: ClassVar = GraniteConfig.defaults | {"num_experts": 8, "num_experts_per_tok": 2}

    @cached_property
    def experts(self) -> ExpertsConfig:
        return ExpertsConfig.read(self.config, "intermediate_size", self.hidden_act)

    def read_mlp(self, weights: Weights, block: str, index: int) -> nn.Module:
        c, path = self.experts, f"{block}.block_sparse_moe"
        is_published = weights.has(f"{path}.router.layer.weight")  # and not as transformers 5 has it in memory
        stacks = c.stacks(f"{path}.input_linear.weight", f"{path}.output_linear.weight") if is_published else None
        experts = c.experts(c.read_projections(weights, f"{path}.experts", stacks=stacks))
        return SparseMlp(c.read_router(weights, f"{path}.router.layer" if is_published else f"{path}.router"), experts)

    def gguf_settings(self) -> dict[str, Any]:
        return super().gguf_settings() | self.experts.gguf_settings()


_MOE_GGUF = GraniteMoeConfig.gguf(
    "granitemoe", dict.fromkeys(("router.layer", "router"), "ffn_gate_inp"), **INTERLEAVED_ROPE
)
_MOE_VLLM = replace(VLLM, experts_in_transformers=False)
MODEL_TYPES = {
    "granite": GraniteConfig.model_type(
        "Granite", GraniteConfig.gguf("granite", **INTERLEAVED_ROPE), generic_tokenizer=True
    ),
    "granitemoe": GraniteMoeConfig.model_type(
        "Granite", _MOE_GGUF, "router.layer.weight", vllm=_MOE_VLLM, generic_tokenizer=True
    ),
}
