"""The model types that can be rebuilt from a GGUF file alone, and what their configs need beyond the file's keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_SAME_NAMES = ("llama", "qwen2", "qwen3", "granite", "granitemoe", "gemma2", "phi3", "olmo2", "smollm3")
GGUF_MODEL_TYPES = {name: name for name in _SAME_NAMES} | {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}


def family_config(architecture: str, keys: Mapping[str, Any], width_per_head: int, head_dim: int) -> dict[str, Any]:
    """`keys` are the file's, without the architecture's prefix. llama.cpp knows Gemma 27B by its number of layers."""
    window, kind = keys.get("attention.sliding_window"), GGUF_MODEL_TYPES[architecture]
    kind = (
        "mixtral" if kind == "llama" and keys.get("expert_count") else "olmo3" if kind == "olmo2" and window else kind
    )
    is_gemma_27b = (kind, keys.get("block_count")) in (("gemma2", 46), ("gemma3_text", 62))
    return {
        "model_type": kind,
        "sliding_window": window if window and kind != "phi3" else None,
        "query_pre_attn_scalar": width_per_head if is_gemma_27b else head_dim,
    }
