"""SmolLM3: Llama with no RoPE in every fourth layer."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from quantkit.architectures.llama import FULL, SLIDING, LlamaConfig
from quantkit.backends.specs import AttentionSpec


class SmolLm3Config(LlamaConfig):
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True,
    }  # fmt: skip

    @cached_property
    def has_rope(self) -> list[int]:
        """For each layer. Despite its name, `no_rope_layers` has a 1 where there is RoPE."""
        default = self._all_but_every(self.config.count("no_rope_layer_interval", 4))
        return self.config.per_layer("no_rope_layers", (0, 1), default)

    def _all_but_every(self, period: int) -> list[int]:
        return [int((index + 1) % period != 0) for index in range(self.num_hidden_layers)]

    @cached_property
    def layer_types(self) -> list[str]:
        slides = self.config.flag("use_sliding_window", False)
        default = [SLIDING if slides and not rope else FULL for rope in self.has_rope]
        return self.config.per_layer("layer_types", (FULL, SLIDING), default)

    def attention_spec(self, index: int) -> AttentionSpec:
        spec = super().attention_spec(index)
        return spec if self.has_rope[index] else replace(spec, rotary=None)

    def gguf_settings(self) -> dict[str, Any]:
        self.require_for_gguf(self.has_rope == self._all_but_every(4), "other no_rope_layers than every fourth")
        self.require_for_gguf(not (self.attention_bias or self.mlp_bias), "biases")
        return super().gguf_settings()


_GGUF = SmolLm3Config.gguf("smollm3", permuted=("attn_q", "attn_k"))
MODEL_TYPES = {"smollm3": SmolLm3Config.model_type("SmolLM3", _GGUF)}
