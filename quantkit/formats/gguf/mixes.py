"""Choosing each tensor's type for a GGUF scheme, within the size of llama.cpp's own file of that name."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from quantkit import nn
from quantkit.algorithms.search.knapsack import Option, best_within
from quantkit.formats.gguf.layout import GgufLayout
from quantkit.quant.ggml_layout import GGML_TYPES
from quantkit.quant.named_schemes import main_type
from quantkit.quant.settings import Settings

# Each type's squared error on Gaussian weights, relative to theirs, with that of the inputs' rounding.
NOISE = {
    "Q8_0": 5.5e-5, "Q6_K": 3.4e-4, "Q5_1": 1.17e-3, "Q5_K": 1.27e-3, "Q5_0": 1.68e-3, "Q4_1": 4.83e-3,
    "Q4_K": 4.95e-3, "IQ4_NL": 5.42e-3, "IQ4_XS": 5.54e-3, "Q4_0": 6.69e-3, "Q3_K": 2.07e-2, "Q2_K": 6.7e-2,
}  # fmt: skip
# What the same noise costs the model's output in one tensor of each kind, as a multiple of its cost in attn_q.
_SENSITIVITY = {
    "attn_q": 1, "attn_k": 0.8, "attn_v": 3.5, "attn_qkv": 5.3, "attn_output": 1, "ffn_gate": 1.8, "ffn_up": 2.6,
    "ffn_down": 3,
}  # fmt: skip
_HEAD_SENSITIVITY, _EMBEDDING_SENSITIVITY = 4.6, 0.3  # for each of the model's layers
_OTHER_SENSITIVITY = 2
_FALLBACKS = {"IQ4_XS": "IQ4_NL", "Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_HEADER_SLACK = 4096  # our header may be longer than llama.cpp's


@dataclass(frozen=True)
class _GgufMatrix:
    """One tensor of the file, which may hold all of a layer's experts."""

    name: str
    members: tuple[str, ...]
    rows: int
    width: int
    run: int  # the columns that must hold whole blocks: all, unless the file has them in another order
    is_head: bool

    @property
    def kind(self) -> str:
        return re.sub(r"^blk\.\d+\.|_(exps|shexp)$", "", self.name)

    @property
    def layer(self) -> int:
        return int(self.name.split(".")[1]) if self.name.startswith("blk.") else 0

    def size(self, type_name: str) -> int:
        return self.rows * GGML_TYPES[type_name].row_bytes(self.width)

    def holds(self, type_name: str) -> bool:
        return self.run % GGML_TYPES[type_name].row_multiple == 0


def with_types(layout: GgufLayout, scheme: str, chosen: Mapping[str, Settings]) -> dict[str, Settings]:
    """`chosen`, with a type for each tensor. A name such as Q4_0 keeps to that type, which people pick for speed."""
    matrices, depth = _matrices(layout, chosen), len(layout.loaded.network.blocks)
    types = [_llama_cpp_type(layout, scheme, matrix) for matrix in matrices]
    budget = sum(matrix.size(kind) for matrix, kind in zip(matrices, types, strict=True)) - _HEADER_SLACK
    if GGML_TYPES[main_type(scheme)].row_multiple > 32:
        allowed = [[kind for kind in NOISE if matrix.holds(kind)] for matrix in matrices]
        options = [
            [Option(matrix.size(kind), _sensitivity(matrix, depth) * NOISE[kind]) for kind in kinds]
            for matrix, kinds in zip(matrices, allowed, strict=True)
        ]
        types = [kinds[index] for kinds, index in zip(allowed, best_within(options, budget), strict=True)]
    elif scheme != "Q8_0":
        types = [kind if matrix.is_head else scheme for matrix, kind in zip(matrices, types, strict=True)]
    typed: dict[str, Settings] = {}
    for matrix, kind in zip(matrices, types, strict=True):
        number_format = GGML_TYPES[kind].format
        changes = {"bits": number_format.bits, "number_format": number_format.name}
        typed |= {name: replace(chosen[name], **changes) for name in matrix.members}  # type: ignore[arg-type]
    return typed


def _matrices(layout: GgufLayout, chosen: Mapping[str, Settings]) -> list[_GgufMatrix]:
    loaded, members = layout.loaded, dict[str, list[str]]()
    for path in (path for path in chosen if loaded.tensors[path].role != "other"):
        is_own_head = loaded.tensors[path].role == "head" and not loaded.tensors[path].aliases
        members.setdefault(layout.name_of(path, loaded.network.head if is_own_head else None), []).append(path)
    matrices = []
    for name, paths in members.items():
        tensor, runs = loaded.tensors[paths[0]], layout.order(name).column_runs
        width, is_head = tensor.shape[tensor.input_axis], tensor.role == "head"
        is_head |= name == "token_embd" and loaded.network.head is None  # llama.cpp takes it for a tied one
        rows = len(paths) * math.prod(tensor.shape) // width
        matrices.append(
            _GgufMatrix(name, tuple(paths), rows, width, width // (1 if runs is None else len(runs)), is_head)
        )
    return matrices


def _sensitivity(matrix: _GgufMatrix, depth: int) -> float:
    if not matrix.name.startswith("blk."):
        return depth * (_HEAD_SENSITIVITY if matrix.is_head else _EMBEDDING_SENSITIVITY)
    return _SENSITIVITY.get(matrix.kind, _OTHER_SENSITIVITY)


def _llama_cpp_type(layout: GgufLayout, scheme: str, matrix: _GgufMatrix) -> str:
    """The type that llama-quantize gives a tensor: the smaller one, where that depends on an importance matrix."""
    kind = main_type(scheme)
    if matrix.is_head:
        kind = "Q8_0" if kind == "Q8_0" or matrix.width % GGML_TYPES[kind].row_multiple else "Q6_K"
    elif kind != "Q8_0":
        kind = _upgrades(layout, matrix).get(scheme, kind)
    return kind if matrix.width % GGML_TYPES[kind].row_multiple == 0 else _FALLBACKS[kind]


def _upgrades(layout: GgufLayout, matrix: _GgufMatrix) -> dict[str, str]:
    """The schemes under which llama.cpp gives this tensor more bits than the main type has, and its type then."""
    network, layer = layout.loaded.network, matrix.layer
    depth, many_queries = len(network.blocks), layout.attention.heads >= 4 * layout.attention.kv_heads
    has_eight_experts = any(
        isinstance(each, nn.Experts) and len(each.mlps) == 8 for each in network.blocks[layer].modules()
    )
    is_favoured = layer < depth // 8 or layer >= 7 * depth // 8 or (layer - depth // 8) % 3 == 2
    found = dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K") if is_favoured else {}
    if matrix.kind in ("attn_k", "attn_v") and has_eight_experts:
        return {scheme: "Q8_0" for kind in GGML_TYPES for scheme in (kind, f"{kind}_S", f"{kind}_M", f"{kind}_L")}
    if matrix.kind in ("attn_v", "attn_qkv"):
        found |= {"Q2_K": "Q4_K" if many_queries else "Q3_K", "Q3_K_M": "Q5_K" if layer < 2 else "Q4_K"}
        found |= {"Q3_K_L": "Q5_K"} | ({"Q4_K_S": "Q5_K"} if layer < 4 else {})
        return found | dict.fromkeys(("IQ4_XS", "IQ4_NL") if many_queries else (), "Q5_K")
    if matrix.kind == "ffn_down":
        found |= {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if layer < depth // 16 else "Q4_K", "Q3_K_L": "Q5_K"}
        return found | ({"Q4_K_S": "Q5_K"} if layer < depth // 8 else {})
    if matrix.kind == "attn_output":
        if has_eight_experts:
            return dict.fromkeys(("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_XS", "IQ4_NL"), "Q5_K")
        return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
    return {}
