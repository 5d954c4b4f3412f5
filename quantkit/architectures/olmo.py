"""OLMo 2 and 3. Their norms follow attention and the MLP, and their QK norm spans all heads."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar

from quantkit import nn
from quantkit.architectures.base import Batch
from quantkit.architectures.config import Config
from quantkit.architectures.decoder_block import NormNames, SelfAttention
from quantkit.architectures.llama import FULL, SLIDING, LlamaConfig
from quantkit.architectures.model_type import ModelType
from quantkit.architectures.rotary import Rope, of_layer_type
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Tensor
from quantkit.graph import primitives

_OLMO3_THETA = 500_000.0


class OlmoAttention(SelfAttention):
    def __init__(self, plain: SelfAttention, query_norm: nn.RMSNorm, key_norm: nn.RMSNorm) -> None:
        super().__init__(plain.qkv, plain.mix, plain.output)
        self.query_norm, self.key_norm = query_norm, key_norm

    def attend(self, ops: Backend, qkv: Tensor, batch: Batch) -> Tensor:
        spec = self.mix.spec
        q, k, v = primitives.split(ops, qkv, [n * spec.head_dim for n in (spec.heads, spec.kv_heads, spec.kv_heads)])
        normed = [self.query_norm.forward(ops, q), self.key_norm.forward(ops, k), v]
        return super().attend(ops, ops.concat(normed), batch)


class Olmo2Config(LlamaConfig):
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    bias_keys = ("attention_bias",)
    norm_names = NormNames(None, "post_attention_layernorm", None, "post_feedforward_layernorm")

    def read_attention(self, weights: Weights, path: str, index: int) -> SelfAttention:
        query_norm = self.read_norm(weights, f"{path}.q_norm", self.num_attention_heads * self.head_dim)
        key_norm = self.read_norm(weights, f"{path}.k_norm", self.num_key_value_heads * self.head_dim)
        return OlmoAttention(super().read_attention(weights, path, index), query_norm, key_norm)

    def gguf_settings(self) -> dict[str, Any]:
        self.require_square_queries()
        self.require_for_gguf(not self.attention_bias, "attention_bias")
        return super().gguf_settings()


class Olmo3Config(Olmo2Config):
    defaults: ClassVar = Olmo2Config.defaults | {"sliding_window": 4096}

    @cached_property
    def layer_types(self) -> list[str]:
        return self.read_layer_types(4)

    def rope_config(self, layer_type: str) -> Config:
        """As in transformers, an older config's `rope_theta` is that of full attention alone."""
        theta = self.config.get("rope_theta", _OLMO3_THETA) if layer_type == FULL else _OLMO3_THETA
        return of_layer_type(self.config, layer_type, theta)

    def gguf_settings(self) -> dict[str, Any]:
        sliding, full = (Rope(self.rope_config(kind), None) for kind in (SLIDING, FULL))
        self.require_for_gguf(sliding.kind == "default" and sliding.theta == full.theta, "this RoPE in sliding layers")
        return super().gguf_settings() | self.gguf_window_settings()


def _model_type(config_class: type[LlamaConfig]) -> ModelType:
    names = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
    return config_class.model_type(
        "OLMo", config_class.gguf("olmo2", names, tied_head=False, window_period=4), generic_tokenizer=True
    )


MODEL_TYPES = {"olmo2": _model_type(Olmo2Config), "olmo3": _model_type(Olmo3Config)}
