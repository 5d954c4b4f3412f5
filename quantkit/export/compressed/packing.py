"""Codes packed densely into int32 words along the last axis: each plus 2^(bits - 1), the earliest in the low bits."""

from __future__ import annotations

import numpy as np


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def pack_words(codes: np.ndarray, bits: int) -> np.ndarray:
    """For 8 or 4 bits."""
    rows, count = codes.shape
    unsigned = np.zeros((rows, words_for(count, bits) * 32 // bits), np.uint8)
    unsigned[:, :count] = codes.astype(np.int16) + 2 ** (bits - 1)
    return (unsigned if bits == 8 else unsigned[:, ::2] | (unsigned[:, 1::2] << 4)).view("<i4")


def unpack_words(words: np.ndarray, count: int, bits: int) -> np.ndarray:
    """For any width up to 8 bits."""
    data = np.pad(np.ascontiguousarray(words).view(np.uint8), ((0, 0), (0, 1)))
    first, shift = np.divmod(np.arange(count) * bits, 8)
    both = data[:, first] | (data[:, first + 1].astype(np.uint16) << 8)
    unsigned = (both >> shift.astype(np.uint16)) & (2**bits - 1)
    return np.ascontiguousarray(unsigned.astype(np.int16) - 2 ** (bits - 1), np.int8)
