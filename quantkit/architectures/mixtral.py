"""Mixtral: Mistral with a mixture of experts."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from quantkit import nn
from quantkit.architectures.experts import ExpertsConfig, SparseMlp
from quantkit.architectures.llama import INTERLEAVED_ROPE, VLLM, MistralConfig, vllm_name
from quantkit.architectures.weights import Weights

_PROJECTIONS = ("w1", "w3", "w2")


class MixtralConfig(MistralConfig):
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5,
        "num_experts": 8, "num_experts_per_tok": 2,
    }  # fmt: skip

    @cached_property
    def experts(self) -> ExpertsConfig:
        return ExpertsConfig.read(self.config, "intermediate_size", self.hidden_act)

    def read_mlp(self, weights: Weights, block: str, index: int) -> nn.Module:
        # The first is transformers 5's name in memory, and so in what a plain state_dict() saves.
        c, path = (
            self.experts,
            f"{block}.mlp" if weights.has(f"{block}.mlp.gate.weight") else f"{block}.block_sparse_moe",
        )
        experts = c.experts(c.read_projections(weights, f"{path}.experts", _PROJECTIONS))
        return SparseMlp(c.read_router(weights, f"{path}.gate"), experts)

    def gguf_settings(self) -> dict[str, Any]:
        return super().gguf_settings() | self.experts.gguf_settings()


def _vllm_name(stored: str) -> str:
    return vllm_name(stored, _PROJECTIONS).replace(".mlp.", ".block_sparse_moe.")


_VLLM = replace(VLLM, tensor_name=_vllm_name)
_GGUF = MixtralConfig.gguf("llama", **INTERLEAVED_ROPE)
MODEL_TYPES = {
    "mixtral": MixtralConfig.model_type(
        "Mixtral", _GGUF, "block_sparse_moe.gate.weight", vllm=_VLLM, generic_tokenizer=True
    )
}
