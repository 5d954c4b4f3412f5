"""Gemma 4: per-layer embeddings, layers that reuse earlier keys and values, and experts beside the dense MLP."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from quantkit import nn
from quantkit.architectures import gemma
from quantkit.architectures.base import Architecture, Batch, leave_to_tracing
from quantkit.architectures.config import Config
from quantkit.architectures.decoder_block import scaled
from quantkit.architectures.experts import ExpertsConfig
from quantkit.architectures.llama import FULL, SLIDING, VLLM, Llama
from quantkit.architectures.rotary import Rope, of_layer_type
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Tensor
from quantkit.backends.specs import AttentionSpec
from quantkit.base.errors import InputError
from quantkit.graph import primitives

_ROPES = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}, SLIDING: {}}

State = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
"""The hidden states, the per-layer inputs, and the keys and values that sliding and full layers reuse."""


class Gemma4Attention(nn.Module):
    """Values are normalized, and may be the keys. A layer that reuses keys and values caches its own copy."""

    def __init__(self, c: Gemma4Config, weights: Weights, path: str, index: int) -> None:
        spec, source = c.attention_spec(index), c.kv_sources[index]
        heads = {"q_proj": spec.heads, "k_proj": spec.kv_heads, "v_proj": spec.kv_heads}
        if source != index:
            weights.ignore(re.compile(rf"(^|\.)layers\.{index}\.self_attn\.[kv]_(proj|norm)\."))
            del heads["k_proj"], heads["v_proj"]
        elif c.attention_k_eq_v and c.layer_types[index] == FULL:
            del heads["v_proj"]
        self.qkv = nn.Fused(
            [
                weights.linear(f"{path}.{name}", n * spec.head_dim, c.hidden_size, c.qkv_bias)
                for name, n in heads.items()
            ]
        )
        norms = f"{path}.q_norm", f"model.layers.{source}.self_attn.k_norm"
        query_norm, key_norm = (c.read_norm(weights, name, spec.head_dim).spec() for name in norms)
        self.mix = nn.Attention(replace(spec, query_norm=query_norm, key_norm=key_norm))
        self.value_norm = nn.RMSNorm(eps=c.rms_norm_eps)
        self.output = weights.linear(f"{path}.o_proj", c.hidden_size, spec.heads * spec.head_dim, c.attention_bias)

    def forward(self, ops: Backend, x: Tensor, batch: Batch, shared: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output, and the keys and values before the key norm and RoPE."""
        assert batch.sequences is not None
        queries, *own = primitives.split(ops, self.qkv.forward(ops, x), [layer.outputs for layer in self.qkv.layers])
        if own:
            values = self.value_norm.forward(ops, ops.reshape(own[-1], (-1, self.mix.spec.head_dim)))
            shared = ops.concat([own[0], ops.reshape(values, (-1, own[0].shape[1]))])
        attended = self.mix.forward(ops, ops.concat([queries, shared]), batch.sequences, batch.caches.get(self.mix))
        return self.output.forward(ops, attended), shared


class Gemma4Experts(nn.Module):
    """Adds the experts' output to the dense MLP's. Each has its own norms, and so has the router."""

    def __init__(self, c: Gemma4Config, experts: ExpertsConfig, weights: Weights, block: str) -> None:
        self.router_scale = weights.array(f"{block}.router.scale", (c.hidden_size,))
        self.router_norm = nn.RMSNorm(self.router_scale * c.hidden_size**-0.5, c.rms_norm_eps)
        self.router = experts.read_router(weights, f"{block}.router.proj")
        self.before = c.read_norm(weights, f"{block}.pre_feedforward_layernorm_2")
        scales = weights.array(f"{block}.router.per_expert_scale", (experts.num_experts,))
        self.experts = experts.experts(experts.read_projections(weights, f"{block}.experts")).copy_with(scales=scales)
        self.after_dense, self.after = (c.read_norm(weights, f"{block}.post_feedforward_layernorm_{n}") for n in (1, 2))

    def forward(self, ops: Backend, x: Tensor, dense: Tensor) -> Tensor:
        logits = self.router.forward(ops, self.router_norm.forward(ops, x))
        sparse = self.experts.forward(ops, self.before.forward(ops, x), logits)
        return ops.add(self.after_dense.forward(ops, dense), self.after.forward(ops, sparse))


class PerLayerInput(nn.Module):
    def __init__(self, c: Gemma4Config, weights: Weights, block: str, index: int) -> None:
        self.start, self.activation = index * c.per_layer_size, c.hidden_act
        self.gate = weights.linear(f"{block}.per_layer_input_gate", c.per_layer_size, c.hidden_size, False)
        self.projection = weights.linear(f"{block}.per_layer_projection", c.hidden_size, c.per_layer_size, False)
        self.norm = c.read_norm(weights, f"{block}.post_per_layer_input_norm")

    def forward(self, ops: Backend, x: Tensor, inputs: Tensor) -> Tensor:
        own = primitives.narrow(ops, inputs, self.start, self.gate.outputs)
        gated = ops.multiply(self.gate.forward(ops, x, self.activation), own)
        return ops.add(x, self.norm.forward(ops, self.projection.forward(ops, gated)))


class Gemma4Block(nn.Module):
    def __init__(self, c: Gemma4Config, weights: Weights, block: str, index: int) -> None:
        self.norms = [c.read_norm(weights, f"{block}.{name}") for name in c.norm_names]
        self.attention = Gemma4Attention(c, weights, f"{block}.self_attn", index)
        self.mlp = c.read_gated_mlp(weights, f"{block}.mlp", c.intermediate_sizes[index])
        self.experts = c.experts and Gemma4Experts(c, c.experts, weights, block)
        self.per_layer = PerLayerInput(c, weights, block, index) if c.per_layer_size else None
        self.layer_scalar = float(weights.array(f"{block}.layer_scalar", (1,))[0])
        self.kv_slot = 2 if c.layer_types[index] == SLIDING else 3  # in the `State`
        self.keeps_kv = c.kv_sources[index] in c.kv_sources[index + 1 :]

    def forward(self, ops: Backend, state: State, batch: Batch) -> tuple[Tensor | None, ...]:
        (before_attention, after_attention, before_mlp, after_mlp), x, kept = self.norms, state[0], list(state)
        attended, kv = self.attention.forward(ops, before_attention.forward(ops, x), batch, state[self.kv_slot])
        x = ops.add(x, after_attention.forward(ops, attended))
        y = self.mlp.forward(ops, before_mlp.forward(ops, x))
        x = ops.add(x, after_mlp.forward(ops, self.experts.forward(ops, x, y) if self.experts else y))
        x = self.per_layer.forward(ops, x, state[1]) if self.per_layer else x
        kept[0], kept[self.kv_slot] = scaled(ops, x, self.layer_scalar), kv if self.keeps_kv else None
        return tuple(kept)


class Gemma4(Llama):
    def __init__(self, c: Gemma4Config, weights: Weights) -> None:
        super().__init__(c, weights)
        self.per_layer_size = size = c.per_layer_size
        if size:
            width = c.num_hidden_layers * size
            self.per_layer_embedding = weights.embedding("model.embed_tokens_per_layer", c.vocab_size, width)
            self.per_layer_projection = weights.linear("model.per_layer_model_projection", width, c.hidden_size, False)
            self.per_layer_norm = c.read_norm(weights, "model.per_layer_projection_norm", size)

    def begin(self, ops: Backend, batch: Batch) -> State:
        x, size = super().begin(ops, batch), self.per_layer_size
        if not size:
            return x, None, None, None
        embedded = ops.scale(self.per_layer_embedding.forward(ops, batch.values), size**0.5)
        projected = ops.scale(self.per_layer_projection.forward(ops, x), 1 / self.embedding_multiplier)
        normed = self.per_layer_norm.forward(ops, ops.reshape(projected, (-1, size)))
        return x, ops.scale(ops.add(embedded, ops.reshape(normed, (-1, embedded.shape[1]))), 0.5**0.5), None, None

    def finish(self, ops: Backend, x: State, batch: Batch) -> Tensor:
        return super().finish(ops, x[0], batch)


class Gemma4Config(gemma.GemmaConfig):
    defaults: ClassVar = gemma.GemmaConfig.defaults | {
        "vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512, "rope_parameters": _ROPES,
    }  # fmt: skip
    partial_rope = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        layers = self.num_hidden_layers
        self.attention_k_eq_v = config.flag("attention_k_eq_v", False)
        self.per_layer_size = config.count("hidden_size_per_layer_input", 256, low=0)
        per_layer_vocabulary = config.count("vocab_size_per_layer_input", 262144, low=0)
        leave_to_tracing(
            "another vocab_size_per_layer_input", self.per_layer_size and per_layer_vocabulary != self.vocab_size
        )
        self.shared_layers = config.count("num_kv_shared_layers", 0, low=0, high=layers)
        first_shared, growth = layers - self.shared_layers, 1 + config.flag("use_double_wide_mlp", False)
        last_own = {kind: index for index, kind in enumerate(self.layer_types[:first_shared])}
        if last_own.keys() != set(self.layer_types):
            raise InputError(f"{config.where}: 'num_kv_shared_layers' leaves some layers no keys and values to reuse.")
        self.kv_sources = [
            index if index < first_shared else last_own[kind] for index, kind in enumerate(self.layer_types)
        ]
        self.intermediate_sizes = [self.intermediate_size * (1 if n < first_shared else growth) for n in range(layers)]
        has_experts = config.flag("enable_moe_block", False)
        self.experts = (
            ExpertsConfig.read(self.config, "moe_intermediate_size", self.hidden_act, "top_k_experts")
            if has_experts
            else None
        )

    @cached_property
    def layer_types(self) -> list[str]:
        return [*self.read_layer_types(6)[:-1], FULL]

    @cached_property
    def overrides(self) -> dict[int, Config]:
        """The head sizes and counts of the layers that have their own, which older configs give as `global` keys."""
        config = self.config
        if "per_layer_config" not in config.values:
            kv_heads = config.get("num_global_key_value_heads") if self.attention_k_eq_v else None
            own = config.with_values(head_dim=config.get("global_head_dim", 512), num_key_value_heads=kv_heads)
            return {index: own for index, kind in enumerate(self.layer_types) if kind == FULL}
        listed = config.section("per_layer_config")
        overrides = {int(key): listed.section(key) for key in listed.values if key.isdecimal() and len(key) < 10}
        others = {key for own in overrides.values() for key in own.values} - {"head_dim", "num_key_value_heads"}
        leave_to_tracing("this per_layer_config", others or len(overrides) < len(listed.values))
        return overrides

    def rope_config(self, layer_type: str) -> Config:
        return of_layer_type(self.config, layer_type, 1e4)

    def attention_spec(self, index: int) -> AttentionSpec:
        own = self.overrides.get(index, self.config)
        head_dim = own.count("head_dim", self.head_dim, high=4096)
        kv_heads = own.divisor("num_key_value_heads", self.num_attention_heads, self.num_key_value_heads)
        window = self.config.count("sliding_window") if self.layer_types[index] == SLIDING else None
        rope = self.rope(self.layer_types[index], head_dim)[0]
        return AttentionSpec(self.num_attention_heads, kv_heads, head_dim, 1.0, True, window, rope)

    def read_block(self, weights: Weights, block: str, index: int) -> nn.Module:
        return Gemma4Block(self, weights, block, index)

    def network(self, weights: Weights) -> Architecture:
        return Gemma4(self, weights)

    def gguf_settings(self) -> dict[str, Any]:
        specs, first_shared = (
            list(map(self.attention_spec, range(self.num_hidden_layers))),
            len(self.kv_sources) - self.shared_layers,
        )
        sources = [first_shared - 1 - (kind == SLIDING) for kind in self.layer_types[first_shared:]]
        self.require_for_gguf(sources == self.kv_sources[first_shared:], "these shared keys and values")
        self.require_for_gguf(Rope(self.rope_config(FULL), None).kind == "proportional", "this RoPE in full layers")
        sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return {
            **super().gguf_settings(),
            **self.gguf_sliding_rope(),
            **dict.fromkeys(sizes, specs[-1].head_dim),
            **{f"{key}_swa": self.head_dim for key in sizes},
            **(self.experts.gguf_settings() if self.experts else {}),
            "feed_forward_length": self.intermediate_sizes,
            "attention.head_count_kv": [spec.kv_heads for spec in specs],
            "attention.shared_kv_layers": self.shared_layers,
            "embedding_length_per_layer_input": self.per_layer_size,
        }

    def gguf_constants(self, network: Architecture) -> dict[str, np.ndarray]:
        constants = {}
        for index, block in enumerate(network.blocks):
            assert isinstance(block, Gemma4Block)
            constants[f"blk.{index}.layer_output_scale.weight"] = np.array([block.layer_scalar], np.float32)
            if block.experts:
                constants[f"blk.{index}.ffn_gate_inp.scale"] = block.experts.router_scale
                constants[f"blk.{index}.ffn_down_exps.scale"] = np.asarray(block.experts.experts.scales)
        return constants

    def gguf_attention_scale(self) -> float:
        return 1.0


_GGUF_NAMES = gemma.GGUF_NAMES | {
    "embed_tokens_per_layer": "per_layer_token_embd", "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm", "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj", "post_per_layer_input_norm": "post_norm", "router.proj": "ffn_gate_inp",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2", "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}  # fmt: skip
_GGUF = Gemma4Config.gguf("gemma4", _GGUF_NAMES, rope_factors=True, window_period=6, tokenizer_model="gemma4")
_VLLM = replace(VLLM, experts_in_transformers=False)
MODEL_TYPES = {
    "gemma4_text": Gemma4Config.model_type("Gemma", _GGUF, gemma.SIGNATURE_TENSOR, vllm=_VLLM, tokenizer_class="Gemma")
}
