"""Codes as bytes: int8 as they are; int4 as two's-complement halves, the earlier code in the low half."""

from __future__ import annotations

import numpy as np

from quantkit.quant.scheme import Shape


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    if bits == 8:
        return codes
    halves = np.atleast_1d(codes).view(np.uint8) & np.uint8(15)
    packed = halves[..., ::2].copy()
    packed[..., : halves.shape[-1] // 2] |= halves[..., 1::2] << 4
    return packed if codes.ndim else packed.reshape(())


def unpack_codes(packed: np.ndarray, shape: Shape, bits: int) -> np.ndarray:
    if bits == 8:
        return packed
    signed = np.atleast_1d(packed).view(np.int8)
    codes = np.empty(shape or (1,), np.int8)
    codes[..., ::2] = (signed << 4) >> 4
    codes[..., 1::2] = signed[..., : codes.shape[-1] // 2] >> 4
    return codes.reshape(shape)
