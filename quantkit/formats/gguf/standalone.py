"""A GGUF file with no float model beside it, as the float side of `eval` or as a model to run.

Its config and tokenizer are rebuilt as transformers would have them. The file is then audited against those and read
like any other, so one that llama.cpp would run differently is refused.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.architectures import Config
from quantkit.architectures.build import LoadedModel, build
from quantkit.architectures.from_gguf import GGUF_MODEL_TYPES, family_config
from quantkit.architectures.model_type import ModelType
from quantkit.architectures.registry import MODEL_TYPES
from quantkit.base import atomic
from quantkit.base.errors import InputError, brief
from quantkit.checkpoint import Checkpoint, Location
from quantkit.checkpoint.borrowing import copy_to_cache
from quantkit.checkpoint.stored import ComputedTensor
from quantkit.formats.gguf.container import Container, GgufTensor, read_container
from quantkit.formats.gguf.layout import ROPE_FACTORS
from quantkit.formats.gguf.reader import FLOAT_KINDS, dequantize, open_gguf
from quantkit.formats.gguf.tokenizer_files import tokenizer_files

_CONFIG_KEYS = {
    "block_count": "num_hidden_layers", "context_length": "max_position_embeddings", "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size", "expert_feed_forward_length": "moe_intermediate_size",
    "expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim", "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier", "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier", "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping", "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta", "rope.freq_base_swa": "rope_local_base_freq",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}  # fmt: skip
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
_ATTENTION_PARTS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "q_norm", "k_norm")


@dataclass(frozen=True, slots=True)
class _Dequantized(ComputedTensor):
    """A tensor of the file, or one expert's part of it, in the file's own order."""

    entry: GgufTensor
    first_row: int

    def rows(self, span: slice) -> np.ndarray:
        data, (start, stop) = self.entry.data, (0, 1) if len(self.shape) == 1 else (span.start, span.stop)
        values = dequantize(
            data.read((self.first_row + start) * data.shape[1], (stop - start, data.shape[1])), self.entry.kind
        )
        return values[0, span] if len(self.shape) == 1 else values


def stands_alone(path: Path) -> bool:
    return str(read_container(path).metadata.get("general.architecture")) in GGUF_MODEL_TYPES


def load_gguf(path: Path, require_float: bool = False) -> LoadedModel:
    """The file's model. Its `checkpoint` serves for names, sizes and the content hash, and not for the values."""
    container = read_container(path)
    if require_float and (kinds := {each.kind for each in container.tensors.values()}.difference(FLOAT_KINDS)):
        raise InputError(f"{path}: already quantized ({', '.join(sorted(kinds))}). Give an F16, BF16 or F32 file.")
    if (architecture := str(container.metadata.get("general.architecture"))) not in GGUF_MODEL_TYPES:
        raise InputError(
            f"{path}: by itself, quantkit reads a GGUF file of the architectures {', '.join(GGUF_MODEL_TYPES)}, "
            f"and this is {brief(architecture)}. Name its safetensors model with --against."
        )
    config = _config(path, container, architecture)
    files = {"config.json": config} | tokenizer_files(path, container.metadata)
    with atomic.temporary_folder() as scratch:
        for name, content in files.items():
            (scratch / name).write_text(json.dumps(content), encoding="utf-8")
        folder = copy_to_cache({name: scratch / name for name in files})
    tensors: dict[str, Any] = dict(_tensors(container, MODEL_TYPES[config["model_type"]]))
    stored = {name: entry.data for name, entry in container.tensors.items()}
    parts = tuple(dict.fromkeys(data.file for data in stored.values()))
    loaded = build(Checkpoint(Location(path, folder, path.stem), parts, tensors, stored, None, {}))
    return replace(loaded, architecture=open_gguf(path, loaded).network)


def _config(path: Path, container: Container, architecture: str) -> dict[str, Any]:
    keys = {key.removeprefix(f"{architecture}."): value for key, value in container.metadata.items()}
    keys = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in keys.items()}
    stated, tensors = Config(keys, where=str(path)), container.tensors
    if "token_embd.weight" not in tensors:
        raise InputError(f"{path}: has no token_embd.weight, so it is not a whole language model.")
    heads = stated.count("attention.head_count")
    head_dim = stated.count("attention.key_length", stated.count("embedding_length") // heads)
    config: dict[str, Any] = {"num_key_value_heads": heads, "head_dim": head_dim, "rope_theta": 10000.0}
    config |= {name: keys[key] for key, name in _CONFIG_KEYS.items() if keys.get(key)}
    config |= family_config(architecture, keys, stated.count("embedding_length") // heads, head_dim)
    if isinstance(pattern := keys.get("attention.sliding_window_pattern"), list):
        config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    ends = (keys.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom"))
    return config | {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "partial_rotary_factor": stated.count("rope.dimension_count", head_dim) / head_dim,
        "norm_topk_prob": True,
        "rope_scaling": _rope_scaling(stated, tensors),
        "eos_token_id": list(dict.fromkeys(index for index in ends if index is not None)),
    }


def _rope_scaling(stated: Config, tensors: dict[str, GgufTensor]) -> dict[str, Any] | None:
    def factors(name: str) -> list[float]:
        return list(dequantize(tensors[name].data.load(), tensors[name].kind).ravel().tolist())

    gain = stated.number("rope.scaling.attn_factor", 1)
    if {"rope_factors_long.weight", "rope_factors_short.weight"} <= tensors.keys():
        lists = {f"{length}_factor": factors(f"rope_factors_{length}.weight") for length in ("long", "short")}
        return {"rope_type": "longrope", "attention_factor": gain, **lists}
    if ROPE_FACTORS in tensors:
        return _LLAMA3_ROPE | {"factor": max(factors(ROPE_FACTORS))}
    kind, factor = stated.get("rope.scaling.type", "linear"), stated.number("rope.scaling.factor", 1)
    if kind == "none" or factor in (0, 1):
        return None
    yarn = {"attention_factor": gain * (1 + 0.1 * math.log(factor))} if kind == "yarn" else {}
    return {"rope_type": kind, "factor": factor, **yarn}


def _tensors(container: Container, model_type: ModelType) -> Iterator[tuple[str, _Dequantized]]:
    """The file's tensors under transformers' names. The audit refuses a file that has any other."""
    assert model_type.gguf and model_type.vllm
    endings = {name: ending for ending, name in model_type.gguf.tensor_names.items()} | {"output": "lm_head"}
    for name, entry in container.tensors.items():
        *block, kind, last = ["", *name.split(".")]
        if (ending := endings.get(kind.removesuffix("_exps"))) is None:
            continue
        layer = f"model.layers.{block[-1]}." if block[1:] else "model." * (ending != "lm_head")
        parent = "self_attn." if ending in _ATTENTION_PARTS else "mlp." * (ending.endswith("_proj") or ending == "gate")
        parent = "block_sparse_moe." if model_type.family == "Granite" and kind.endswith(("_exps", "_inp")) else parent
        data = entry.data
        if not kind.endswith("_exps"):
            yield (
                f"{layer}{parent}{ending}.{last}",
                _Dequantized(data.file, data.stamp, 0, "F32", entry.shape, entry, 0),
            )
            continue
        ending = (
            {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}[ending]
            if model_type.family == "Mixtral"
            else ending
        )
        for expert in range(entry.shape[0] if len(entry.shape) == 3 else 0):
            matrix = _Dequantized(data.file, data.stamp, 0, "F32", entry.shape[1:], entry, expert * entry.shape[1])
            yield f"{layer}{parent}experts.{expert}.{ending}.{last}", matrix
