"""Llama and Mistral. The later language models subclass `LlamaConfig`, and override what they do differently."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture, Batch
from quantkit.architectures.config import Config
from quantkit.architectures.decoder import Decoder
from quantkit.architectures.decoder_block import DecoderBlock, NormNames, SelfAttention, scaled
from quantkit.architectures.experts import PROJECTIONS
from quantkit.architectures.model_type import GgufMapping, GgufOrder, ModelType, VllmMapping, require_for_gguf
from quantkit.architectures.rotary import rotary
from quantkit.architectures.weights import Weights, unwrapped
from quantkit.backends import Backend, Tensor
from quantkit.backends.specs import AttentionSpec, Rotary

FULL, SLIDING = "full_attention", "sliding_attention"
GGUF_NAMES = {
    "embed_tokens": "token_embd", "norm": "output_norm",
    "input_layernorm": "attn_norm", "q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output",
    "q_norm": "attn_q_norm", "k_norm": "attn_k_norm", "post_attention_layernorm": "ffn_norm",
    "gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down", "gate": "ffn_gate_inp",
}  # fmt: skip
# What a vision-language wrapper, or the base model, may put before a tensor's name, in this order.
_PREFIXES = ("language_model.", "model.", "language_model.", "text_model.")
_FUSED_EXPERT = re.compile(r"(experts\.\w+_proj|\w+_linear\.weight)\.(?P<expert>\d+)(?P<suffix>\.gate|\.up)?$")
_NOT_RUN = re.compile(
    r"^(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|connector|image_newline|embed_vision"
    r"|audio_tower|embed_audio|mtp)(\.|$)"
)


class LlamaConfig:
    """A config.json's values, and how each layer is read. The class attributes say how model types differ."""

    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}  # transformers', for keys that are absent
    bias_keys: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")  # those that the model type reads
    activation_key = "hidden_act"
    norm_names = NormNames("input_layernorm", None, "post_attention_layernorm", None)
    zero_centered_norms = False
    qk_norm = False  # an RMS norm of each head's queries and keys
    partial_rope = False
    embedding_multiplier = residual_multiplier = logits_scaling = 1.0
    final_logit_softcapping: float | None = None
    gguf_activation = "silu"  # the one that llama.cpp runs

    def __init__(self, config: Config) -> None:
        self.config = config = config.with_defaults(self.defaults)
        self.hidden_size = config.count("hidden_size")
        self.num_attention_heads = heads = config.count("num_attention_heads")
        self.head_dim = config.count("head_dim", self.defaults.get("head_dim", self.hidden_size // heads), high=4096)
        self.num_key_value_heads = config.divisor("num_key_value_heads", heads, heads)
        self.num_hidden_layers = config.layer_count("num_hidden_layers")
        self.vocab_size = config.count("vocab_size")
        self.rms_norm_eps = config.number("rms_norm_eps", 1e-6)
        self.hidden_act = config.activation(self.activation_key, self.defaults.get(self.activation_key, "silu"))
        self.attention_bias, self.mlp_bias = (
            key in self.bias_keys and config.flag(key, False) for key in ("attention_bias", "mlp_bias")
        )
        self.qkv_bias = self.attention_bias
        self.tie_word_embeddings = config.flag("tie_word_embeddings", False)

    @property
    def intermediate_size(self) -> int:
        return self.config.count("intermediate_size")

    @cached_property
    def layer_types(self) -> list[str]:
        return [FULL] * self.num_hidden_layers

    def read_layer_types(self, period: int, others: str = SLIDING) -> list[str]:
        """The config's `layer_types`. By default every `period`th layer has full attention."""
        default = [others if (index + 1) % period else FULL for index in range(self.num_hidden_layers)]
        return self.config.per_layer("layer_types", (FULL, others), default)

    def rope_config(self, layer_type: str) -> Config:
        return self.config

    def rope(self, layer_type: str, head_dim: int) -> tuple[Rotary, int]:
        """The layer type's RoPE, and the longest sequence that it allows."""
        positions = self.config.count("max_position_embeddings", self.defaults["max_position_embeddings"])
        return rotary(self.rope_config(layer_type), head_dim, positions, self.partial_rope)

    def attention_spec(self, index: int) -> AttentionSpec:
        """A layer's attention, without its weights."""
        slides = self.layer_types[index] == SLIDING and self.config.get("sliding_window") is not None
        return AttentionSpec(
            self.num_attention_heads,
            self.num_key_value_heads,
            self.head_dim,
            self.head_dim**-0.5,
            causal=True,
            window=self.config.count("sliding_window") if slides else None,
            rotary=self.rope(self.layer_types[index], self.head_dim)[0],
        )

    def read_norm(self, weights: Weights, path: str, width: int | None = None) -> nn.RMSNorm:
        return weights.rms_norm(path, width or self.hidden_size, self.rms_norm_eps, self.zero_centered_norms)

    def read_qkv(self, weights: Weights, path: str, spec: AttentionSpec) -> nn.Fused | nn.Linear:
        heads = {"q_proj": spec.heads, "k_proj": spec.kv_heads, "v_proj": spec.kv_heads}
        return nn.Fused(
            [
                weights.linear(f"{path}.{name}", n * spec.head_dim, self.hidden_size, self.qkv_bias)
                for name, n in heads.items()
            ]
        )

    def read_attention(self, weights: Weights, path: str, index: int) -> SelfAttention:
        spec = self.attention_spec(index)
        qkv = self.read_qkv(weights, path, spec)
        if self.qk_norm:
            query, key = (self.read_norm(weights, f"{path}.{n}", spec.head_dim).spec() for n in ("q_norm", "k_norm"))
            spec = replace(spec, query_norm=query, key_norm=key)
        output = weights.linear(f"{path}.o_proj", self.hidden_size, spec.heads * spec.head_dim, self.attention_bias)
        return SelfAttention(qkv, nn.Attention(spec), output)

    def read_gated_mlp(self, weights: Weights, path: str, size: int) -> nn.GatedMlp:
        gate, up = (
            weights.linear(f"{path}.{n}", size, self.hidden_size, self.mlp_bias) for n in ("gate_proj", "up_proj")
        )
        down = weights.linear(f"{path}.down_proj", self.hidden_size, size, self.mlp_bias)
        return nn.GatedMlp(nn.Fused([gate, up], gated=True), down, self.hidden_act)

    def read_mlp(self, weights: Weights, block: str, index: int) -> nn.Module:
        return self.read_gated_mlp(weights, f"{block}.mlp", self.intermediate_size)

    def read_token_mixer(self, weights: Weights, block: str, index: int) -> nn.Module:
        return self.read_attention(weights, f"{block}.self_attn", index)

    def read_block(self, weights: Weights, block: str, index: int) -> nn.Module:
        norms = [self.read_norm(weights, f"{block}.{name}") if name else None for name in self.norm_names]
        attention, mlp = self.read_token_mixer(weights, block, index), self.read_mlp(weights, block, index)
        return DecoderBlock(attention, mlp, norms, self.residual_multiplier)

    def network(self, weights: Weights) -> Architecture:
        return Llama(self, weights)

    def gguf_settings(self) -> dict[str, Any]:
        """llama.cpp's hyperparameters. A model that it would run differently is refused."""
        self.require_for_gguf(self.hidden_act == self.gguf_activation, f"the activation {self.hidden_act}")
        return {
            "vocab_size": self.vocab_size,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count_kv": self.num_key_value_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": 2 * len(self.rope(FULL, self.head_dim)[0].frequencies),
        }

    def gguf_window_settings(self) -> dict[str, Any]:
        """The keys of an architecture in which llama.cpp follows sliding windows."""
        self.require_for_gguf(self.config.get("sliding_window") is not None, "no sliding_window")
        return {
            "attention.sliding_window": self.config.count("sliding_window"),
            "attention.sliding_window_pattern": [kind == SLIDING for kind in self.layer_types],
        }

    def gguf_constants(self, network: Architecture) -> dict[str, np.ndarray]:
        return {}

    def gguf_orders(self) -> dict[str, GgufOrder]:
        return {}

    def gguf_attention_scale(self) -> float:
        """The factor by which llama.cpp scales attention's scores."""
        return self.head_dim**-0.5

    def require_for_gguf(self, supported: bool, feature: str) -> None:
        require_for_gguf(self.config, supported, feature)

    def require_square_queries(self) -> None:
        is_square = self.num_attention_heads * self.head_dim == self.hidden_size
        self.require_for_gguf(is_square, "a head_dim other than hidden_size / num_attention_heads")

    @classmethod
    def gguf(cls, architecture: str, names: Mapping[str, str] | None = None, **options: Any) -> GgufMapping:
        """The mapping to a llama.cpp architecture. `names` are those that differ from Llama's."""
        return GgufMapping(
            architecture,
            {**GGUF_NAMES, **(names or {})},
            lambda config: cls(config).gguf_settings(),
            constants=lambda config, network: cls(config).gguf_constants(network),
            orders=lambda config: cls(config).gguf_orders(),
            attention_scale=lambda config: cls(config).gguf_attention_scale(),
            rope_config=lambda config: cls(config).rope_config(FULL),
            **options,
        )

    @classmethod
    def model_type(
        cls,
        family: str,
        gguf: GgufMapping | None,
        signature_tensor: str = "layers.0.mlp.gate_proj.weight",
        **options: Any,
    ) -> ModelType:
        vllm = options.pop("vllm", VLLM)
        return ModelType(family, partial(_network, cls), signature_tensor, gguf, vllm, **options)


class MistralConfig(LlamaConfig):
    defaults: ClassVar = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    bias_keys = ()

    @cached_property
    def layer_types(self) -> list[str]:
        return self.config.per_layer("layer_types", (FULL, SLIDING), [SLIDING] * self.num_hidden_layers)


class Llama(Decoder):
    def __init__(self, c: LlamaConfig, weights: Weights) -> None:
        weights.optional_prefixes(*_PREFIXES)
        weights.carry(_NOT_RUN)
        shape, positions = (c.vocab_size, c.hidden_size), c.rope(FULL, c.head_dim)[1]
        super().__init__(c.config, weights, "model.embed_tokens", shape, positions, c.tie_word_embeddings)
        if self.head is not None and c.final_logit_softcapping:
            self.head = self.head.copy_with(softcap=c.final_logit_softcapping)
        self.blocks = [c.read_block(weights, f"model.layers.{index}", index) for index in range(c.num_hidden_layers)]
        self.norm = c.read_norm(weights, "model.norm")
        self.embedding_multiplier = c.embedding_multiplier
        self.output_multiplier = 1 if self.head is None else 1 / c.logits_scaling

    def begin(self, ops: Backend, batch: Batch) -> Tensor:
        return scaled(ops, super().begin(ops, batch), self.embedding_multiplier)

    def finish(self, ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        return scaled(ops, super().finish(ops, x, batch), self.output_multiplier)


def _network(config_class: type[LlamaConfig], config: Config, weights: Weights) -> Architecture:
    return config_class(config).network(weights)


def vllm_name(stored: str, projections: tuple[str, ...] = PROJECTIONS) -> str:
    """Fused experts are named one by one. A wrapper's prefixes stay as they are, since its loader expects them."""
    name = unwrapped(stored)
    if fused := _FUSED_EXPERT.search(name):
        projection = projections[(".gate", ".up", None).index(fused["suffix"])]
        name = f"{name[: fused.start()]}experts.{fused['expert']}.{projection}.weight"
    if re.search(r"(^|\.)(language_model|text_model)\.", name) or _NOT_RUN.search(name):
        return name
    found = re.search(r"(?:^|\.)((?:layers\.\d+|embed_tokens|norm|lm_head)\..*)$", name)
    return stored if not found else found[1] if found[1].startswith("lm_head") else f"model.{found[1]}"


VLLM = VllmMapping(vllm_name, "model.embed_tokens", "lm_head")
INTERLEAVED_ROPE: dict[str, Any] = {"permuted": ("attn_q", "attn_k"), "rope_factors": True}
MODEL_TYPES = {
    "llama": LlamaConfig.model_type("Llama", LlamaConfig.gguf("llama", **INTERLEAVED_ROPE)),
    "mistral": MistralConfig.model_type(
        "Llama", MistralConfig.gguf("llama", **INTERLEAVED_ROPE), generic_tokenizer=True
    ),
}
