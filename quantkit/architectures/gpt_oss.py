"""gpt-oss: attention with sinks and alternating sliding windows, and experts with biases and a clamped SwiGLU."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture
from quantkit.architectures.config import Config
from quantkit.architectures.decoder_block import SelfAttention
from quantkit.architectures.experts import ExpertsConfig, SparseMlp
from quantkit.architectures.llama import LlamaConfig
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Tensor
from quantkit.graph import primitives

_ALPHA, _LIMIT = 1.702, 7.0
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class ClampedMlp(nn.GatedMlp):
    def __init__(self, gate: nn.Linear, up: nn.Linear, down: nn.Linear, alpha: float, limit: float) -> None:
        super().__init__(nn.Fused([gate, up]), down, None)
        self.alpha, self.limit = alpha, limit

    def combine(self, ops: Backend, projected: Tensor) -> Tensor:
        gate, up = primitives.split(ops, primitives.minimum(ops, projected, self.limit), [self.down.inputs] * 2)
        gated = ops.multiply(gate, ops.activate(ops.scale(gate, self.alpha), "sigmoid"))
        return ops.multiply(gated, primitives.add(ops, primitives.maximum(ops, up, -self.limit), 1.0))


class GptOssConfig(LlamaConfig):
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
        "rms_norm_eps": 1e-5, "rope_theta": 150_000.0, "rope_parameters": _YARN, "attention_bias": True,
        "num_experts": 128, "num_experts_per_tok": 4,
    }  # fmt: skip
    bias_keys = ("attention_bias",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.experts = ExpertsConfig.read(self.config, "intermediate_size", self.hidden_act)
        self.swiglu = config.number("swiglu_alpha", _ALPHA), config.number("swiglu_limit", _LIMIT)

    @cached_property
    def layer_types(self) -> list[str]:
        return self.read_layer_types(2)

    def read_attention(self, weights: Weights, path: str, index: int) -> SelfAttention:
        plain, sinks = (
            super().read_attention(weights, path, index),
            weights.array(f"{path}.sinks", (self.num_attention_heads,)),
        )
        return plain.copy_with(mix=nn.Attention(replace(plain.mix.spec, sinks=sinks)))

    def read_mlp(self, weights: Weights, block: str, index: int) -> nn.Module:
        c, path = self.experts, f"{block}.mlp.experts"
        stacks = c.stacks(f"{path}.gate_up_proj", f"{path}.down_proj", transposed=True, interleaved=True)
        projections = c.read_projections(weights, path, stacks=stacks)
        if weights.has(f"{path}.down_proj_bias"):
            gate_up, down = (weights.array(f"{stack.name}_bias", (c.num_experts, stack.shape[2])) for stack in stacks)
            biases: Any = zip(gate_up[:, ::2].copy(), gate_up[:, 1::2].copy(), down, strict=True)
        else:
            biases = (
                [weights.bias(each.path.removesuffix(".weight"), each.outputs) for each in own] for own in projections
            )
        mlps = []
        for layers, own in zip(projections, biases, strict=True):
            gate, up, down_projection = (layer.copy_with(bias=bias) for layer, bias in zip(layers, own, strict=True))
            mlps.append(ClampedMlp(gate, up, down_projection, *self.swiglu))
        return SparseMlp(c.read_router(weights, f"{block}.mlp.router", True), nn.Experts(mlps, c.num_experts_per_tok))

    def gguf_settings(self) -> dict[str, Any]:
        self.require_for_gguf(self.swiglu == (_ALPHA, _LIMIT), "another swiglu_alpha or swiglu_limit")
        self.require_for_gguf(self.attention_bias, "no attention_bias")
        return super().gguf_settings() | self.experts.gguf_settings() | self.gguf_window_settings()

    def gguf_constants(self, network: Architecture) -> dict[str, np.ndarray]:
        sinks = (module.spec.sinks for module in network.modules() if isinstance(module, nn.Attention))
        return {f"blk.{index}.attn_sinks.weight": np.asarray(values) for index, values in enumerate(sinks)}


_GGUF = GptOssConfig.gguf(
    "gpt-oss",
    {"post_attention_layernorm": "post_attention_norm", "router": "ffn_gate_inp"},
    tied_head=False,
    window_period=2,
    truncates_yarn=False,
)
# vLLM loads its experts only as floats, FP8 or MXFP4.
MODEL_TYPES = {"gpt_oss": GptOssConfig.model_type("gpt-oss", _GGUF, "layers.0.self_attn.sinks", vllm=None)}
