"""Phi-3 and Phi-4: Llama with one matrix for q, k and v and one for the gate and up, and with LongRoPE."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture
from quantkit.architectures.config import Config
from quantkit.architectures.llama import FULL, SLIDING, LlamaConfig
from quantkit.architectures.rotary import Rope
from quantkit.architectures.weights import Weights
from quantkit.backends.specs import AttentionSpec


class Phi3Config(LlamaConfig):
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    bias_keys = ()
    partial_rope = True

    @cached_property
    def layer_types(self) -> list[str]:
        return [SLIDING] * self.num_hidden_layers

    def rope_config(self, layer_type: str) -> Config:
        """The first configs call LongRoPE "su" or "yarn". The original length outside the section has the last word."""
        section, key = dict(Rope(self.config, None).section.values), "original_max_position_embeddings"
        if section.get("rope_type", section.get("type")) in ("su", "yarn"):
            section["rope_type"] = "longrope"
        return self.config.with_values(rope_scaling=section | {key: self.config.get(key, 4096)})

    def read_qkv(self, weights: Weights, path: str, spec: AttentionSpec) -> nn.Fused | nn.Linear:
        return weights.linear(f"{path}.qkv_proj", spec.input_width, self.hidden_size, False)

    def read_mlp(self, weights: Weights, block: str, index: int) -> nn.Module:
        gate_up = weights.linear(f"{block}.mlp.gate_up_proj", 2 * self.intermediate_size, self.hidden_size, False)
        down = weights.linear(f"{block}.mlp.down_proj", self.hidden_size, self.intermediate_size, False)
        return nn.GatedMlp(nn.Fused([gate_up], gated=True), down, self.hidden_act)

    def gguf_settings(self) -> dict[str, Any]:
        self.require_square_queries()
        return super().gguf_settings()

    def gguf_constants(self, network: Architecture) -> dict[str, np.ndarray]:
        rope, count = Rope(self.rope_config(FULL), None), len(self.rope(FULL, self.head_dim)[0].frequencies)
        lengths = ("long", "short") if rope.kind == "longrope" else ()
        return {f"rope_factors_{length}.weight": rope.longrope_factors(f"{length}_factor", count) for length in lengths}


_GGUF = Phi3Config.gguf("phi3", {"qkv_proj": "attn_qkv", "gate_up_proj": "ffn_up"}, longrope=True)
MODEL_TYPES = {
    "phi3": Phi3Config.model_type("Phi-3", _GGUF, "layers.0.self_attn.qkv_proj.weight", generic_tokenizer=True)
}
