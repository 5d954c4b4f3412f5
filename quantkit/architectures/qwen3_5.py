"""Qwen3.5, dense or with experts. Three of its four layers are gated delta nets, and the fourth is gated attention."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture, Batch, leave_to_tracing
from quantkit.architectures.config import Config
from quantkit.architectures.decoder_block import SelfAttention
from quantkit.architectures.experts import ExpertsConfig, SparseMlp
from quantkit.architectures.llama import FULL, LlamaConfig
from quantkit.architectures.model_type import GgufOrder, ModelType
from quantkit.architectures.qwen import mrope_sections
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Tensor
from quantkit.backends.specs import AttentionSpec, DeltaNetSpec
from quantkit.graph import primitives

_LINEAR = "linear_attention"


class GatedAttention(SelfAttention):
    """Each head's queries are followed by a gate, whose sigmoid multiplies that head's output."""

    def attend(self, ops: Backend, qkv: Tensor, batch: Batch) -> Tensor:
        spec, width = self.mix.spec, self.mix.spec.heads * self.mix.spec.head_dim
        gated, keys_and_values = primitives.split(ops, qkv, [2 * width, spec.input_width - width])
        halves = primitives.split(ops, ops.reshape(gated, (-1, 2 * spec.head_dim)), [spec.head_dim] * 2)
        queries, gates = (ops.reshape(half, (-1, width)) for half in halves)
        attended = super().attend(ops, ops.concat([queries, keys_and_values]), batch)
        return ops.multiply(attended, ops.activate(gates, "sigmoid"))


class LinearAttention(nn.Module):
    def __init__(self, qkvz: nn.Fused, gates: nn.Fused, mix: nn.DeltaNet, output: nn.Linear) -> None:
        self.qkvz, self.gates, self.mix, self.output = qkvz, gates, mix, output

    def forward(self, ops: Backend, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        assert batch.sequences is not None
        projected, gates = self.qkvz.forward(ops, x), self.gates.forward(ops, x)
        mixed = self.mix.forward(ops, projected, gates, batch.sequences, batch.caches.get(self.mix))
        return self.output.forward(ops, mixed, residual=residual)


class SharedExpertMlp(nn.Module):
    """Routed experts, and one more that every token takes, weighted by the sigmoid of `shared_gate`."""

    def __init__(self, routed: SparseMlp, shared: nn.GatedMlp, shared_gate: nn.Linear) -> None:
        self.routed, self.shared, self.shared_gate = routed, shared, shared_gate

    def forward(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        shared = primitives.multiply(ops, self.shared.forward(ops, x), self.shared_gate.forward(ops, x, "sigmoid"))
        return ops.add(self.routed.forward(ops, x, residual), shared)


class Qwen35Config(LlamaConfig):
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25,
    }  # fmt: skip
    bias_keys = ("attention_bias",)
    zero_centered_norms = qk_norm = partial_rope = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        leave_to_tracing(f"the activation {self.hidden_act}", self.hidden_act != "silu")
        self.value_heads = config.count("linear_num_value_heads", 32)
        self.key_heads = config.divisor("linear_num_key_heads", self.value_heads, 16)
        self.key_dim, self.value_dim = (config.count(f"linear_{n}_head_dim", 128, high=1024) for n in ("key", "value"))
        self.taps = config.count("linear_conv_kernel_dim", 4)

    @cached_property
    def layer_types(self) -> list[str]:
        return self.read_layer_types(self.config.count("full_attention_interval", 4), _LINEAR)

    def read_qkv(self, weights: Weights, path: str, spec: AttentionSpec) -> nn.Fused | nn.Linear:
        with_gates = AttentionSpec(2 * spec.heads, spec.kv_heads, spec.head_dim, spec.scale)
        return super().read_qkv(weights, path, with_gates)

    def read_token_mixer(self, weights: Weights, block: str, index: int) -> nn.Module:
        if self.layer_types[index] == FULL:
            plain = self.read_attention(weights, f"{block}.self_attn", index)
            return GatedAttention(plain.qkv, plain.mix, plain.output)
        path, heads, width = f"{block}.linear_attn", self.value_heads, self.value_heads * self.value_dim
        channels = 2 * self.key_heads * self.key_dim + width
        sizes = {"in_proj_qkv": channels, "in_proj_z": width}
        qkvz = [weights.linear(f"{path}.{name}", size, self.hidden_size, False) for name, size in sizes.items()]
        # These two are tiny, and an error in a decay lasts for many tokens.
        gates = [weights.linear(f"{path}.in_proj_{n}", heads, self.hidden_size, False, keep_float=True) for n in "ba"]
        spec = DeltaNetSpec(
            self.key_heads,
            heads,
            self.key_dim,
            self.value_dim,
            np.ascontiguousarray(weights.array(f"{path}.conv1d.weight", (channels, 1, self.taps))[:, 0].T),
            np.exp(weights.array(f"{path}.A_log", (heads,))),
            weights.array(f"{path}.dt_bias", (heads,)),
            weights.array(f"{path}.norm.weight", (self.value_dim,)),
            self.rms_norm_eps,
        )
        output = weights.linear(f"{path}.out_proj", self.hidden_size, width, False)
        return LinearAttention(nn.Fused(qkvz), nn.Fused(gates), nn.DeltaNet(spec), output)

    def gguf_settings(self) -> dict[str, Any]:
        self.require_for_gguf(self.key_dim == self.value_dim, "linear keys and values of different sizes")
        self.require_for_gguf(self.value_dim % 32 == 0, "linear heads that are no multiple of 32 wide")
        self.require_for_gguf(not self.attention_bias, "attention_bias")
        return {
            **super().gguf_settings(),
            **mrope_sections(self.config, (11, 11, 10)),
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.key_dim,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * self.value_dim,
            "full_attention_interval": self.layer_types.index(FULL) + 1,
            "attention.recurrent_layers": [kind == _LINEAR for kind in self.layer_types],
        }

    def gguf_orders(self) -> dict[str, GgufOrder]:
        """llama.cpp takes value head i with key head i modulo their number."""
        heads = np.arange(self.value_heads).reshape(self.key_heads, -1).T.ravel()
        values = (heads[:, None] * self.value_dim + np.arange(self.value_dim)).ravel()
        keys = 2 * self.key_heads * self.key_dim
        return {
            "attn_qkv": GgufOrder(np.concatenate([np.arange(keys), keys + values])),
            "attn_gate": GgufOrder(values),
            "ssm_alpha": GgufOrder(heads),
            "ssm_beta": GgufOrder(heads),
            "ssm_out": GgufOrder(column_runs=heads),
        }

    def gguf_constants(self, network: Architecture) -> dict[str, np.ndarray]:
        heads, channels = (self.gguf_orders()[name].rows for name in ("ssm_alpha", "attn_qkv"))
        constants: dict[str, np.ndarray] = {}
        for index, block in enumerate(network.blocks):
            for spec in (module.spec for module in block.modules() if isinstance(module, nn.DeltaNet)):
                constants |= {
                    f"blk.{index}.ssm_conv1d.weight": spec.conv.T[channels],
                    f"blk.{index}.ssm_a": -spec.decay_rates[heads],
                    f"blk.{index}.ssm_dt.bias": spec.dt_bias[heads],
                    f"blk.{index}.ssm_norm.weight": spec.norm_weight,
                }
        return constants


class Qwen35MoeConfig(Qwen35Config):
    defaults: ClassVar = Qwen35Config.defaults | {"num_key_value_heads": 2, "num_experts_per_tok": 8}

    @cached_property
    def experts(self) -> ExpertsConfig:
        return ExpertsConfig.read(self.config, "moe_intermediate_size", self.hidden_act)

    @property
    def intermediate_size(self) -> int:
        return self.config.count("shared_expert_intermediate_size", 512)

    def read_mlp(self, weights: Weights, block: str, index: int) -> nn.Module:
        c, path = self.experts, f"{block}.mlp"
        routed = SparseMlp(
            c.read_router(weights, f"{path}.gate"), c.experts(c.read_projections(weights, f"{path}.experts"))
        )
        shared = self.read_gated_mlp(weights, f"{path}.shared_expert", self.intermediate_size)
        gate = weights.linear(f"{path}.shared_expert_gate", 1, self.hidden_size, False, keep_float=True)
        return SharedExpertMlp(routed, shared, gate)

    def gguf_settings(self) -> dict[str, Any]:
        shared = {"expert_shared_feed_forward_length": self.intermediate_size}
        return super().gguf_settings() | self.experts.gguf_settings() | shared


_GGUF_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "in_proj_qkv": "attn_qkv", "in_proj_z": "attn_gate", "in_proj_a": "ssm_alpha", "in_proj_b": "ssm_beta",
    "out_proj": "ssm_out", "shared_expert_gate": "ffn_gate_inp_shexp", "shared_expert.gate_proj": "ffn_gate_shexp",
    "shared_expert.up_proj": "ffn_up_shexp", "shared_expert.down_proj": "ffn_down_shexp",
}  # fmt: skip
_MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def _model_type(config_class: type[LlamaConfig], gguf_architecture: str) -> ModelType:
    gguf = config_class.gguf(gguf_architecture, _GGUF_NAMES, merged=_MERGED)
    return config_class.model_type("Qwen3.5", gguf, "layers.0.linear_attn.in_proj_qkv.weight")


MODEL_TYPES = {
    "qwen3_5_text": _model_type(Qwen35Config, "qwen35"),
    "qwen3_5_moe_text": _model_type(Qwen35MoeConfig, "qwen35moe"),
}
