"""Q8_0 and Q4_0, the two GGUF types that are quantkit's own schemes in another byte order."""

from __future__ import annotations

import numpy as np

from quantkit.export.capacity import GGUF_BLOCK
from quantkit.quant import QTensor, Scheme

BITS = {"Q8_0": 8, "Q4_0": 4}
_HALF = GGUF_BLOCK // 2


def scheme_of(kind: str) -> Scheme:
    return Scheme("block", GGUF_BLOCK, BITS[kind], scale_dtype="f16")


def encode(weight: QTensor) -> np.ndarray:
    """[rows, bytes]: each block is its f16 scale and then its codes."""
    codes = weight.codes.reshape(len(weight.codes), -1, GGUF_BLOCK)
    if weight.scheme.bits == 4:
        codes = (codes + 8).view(np.uint8)
        codes = codes[..., :_HALF] | (codes[..., _HALF:] << 4)
    scales = np.ascontiguousarray(weight.scales, "<f2")[..., None].view(np.uint8)
    return np.concatenate([scales, codes.view(np.uint8)], axis=2).reshape(len(codes), -1)


def decode(data: np.ndarray, kind: str) -> QTensor:
    blocks = data.reshape(len(data), -1, 2 + GGUF_BLOCK * BITS[kind] // 8)
    scales, codes = blocks[..., :2].copy().view("<f2")[..., 0], blocks[..., 2:].copy().view(np.int8)
    if BITS[kind] == 4:
        codes = np.concatenate([codes & 15, (codes >> 4) & 15], axis=2) - 8
    return QTensor(codes.reshape(len(data), -1), scales, None, scheme_of(kind), (1, GGUF_BLOCK))
