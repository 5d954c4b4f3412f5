"""Argument checks that all backends share, so that their error messages match."""

from __future__ import annotations

import numpy as np

from quantkit.backends.protocol import Tensor
from quantkit.base.errors import InputError


def host_tensor(array: np.ndarray) -> np.ndarray:
    """A contiguous array of int32 for integers, and of float32 for all else."""
    array = np.asarray(array)
    if array.dtype.kind not in "iu":
        return np.require(array, np.float32, ["C", "A"])
    if array.size and not -(2**31) <= array.min() <= array.max() < 2**31:
        raise InputError("An index does not fit in 32 bits.")
    return np.require(array, np.int32, ["C", "A"])


def reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    try:
        return x.reshape(shape)
    except ValueError:
        raise InputError(f"Shape {list(x.shape)} cannot become {list(shape)}.") from None


def check_matrix(x: Tensor, width: int) -> None:
    if len(x.shape) != 2 or x.shape[1] != width:
        raise InputError(f"This layer takes rows of {width} values, not shape {list(x.shape)}.")


def check_rank(x: Tensor, rank: int) -> None:
    if len(x.shape) != rank:
        raise InputError(f"Expected a tensor with {rank} axes, not shape {list(x.shape)}.")


def check_shape(x: Tensor | None, shape: tuple[int, ...]) -> None:
    if x is not None and tuple(x.shape) != tuple(shape):
        raise InputError(f"Expected a tensor of shape {list(shape)}, not {list(x.shape)}.")


def check_key_counts(key_counts: Tensor | None, count: int, supported: bool) -> None:
    check_shape(key_counts, (count,))
    if key_counts is not None and not supported:
        raise InputError("Key counts are for attention with no cache, causal mask or window.")


def check_indices(indices: np.ndarray, size: int, what: str) -> None:
    outside = (indices < 0) | (indices >= size)
    if outside.any():
        raise InputError(f"{what} {indices[outside][0]} is outside the range 0 to {size - 1}.")


def check_groups(offsets: np.ndarray, groups: int, rows: int) -> None:
    if (
        not groups
        or offsets.shape != (groups + 1,)
        or offsets[0]
        or offsets[-1] != rows
        or (np.diff(offsets) < 1).any()
    ):
        raise InputError(f"The offsets must share these {rows} rows among {groups} layers, with some for each.")
