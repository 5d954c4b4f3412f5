"""Reading a stored tensor a few rows at a time, so that an export's memory does not grow with a tensor's size."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from quantkit.checkpoint.format import StoredQTensor
from quantkit.checkpoint.stored import StoredTensor
from quantkit.checkpoint.streaming import CHUNK_ELEMENTS
from quantkit.quant import QTensor
from quantkit.quant.matrices import Weight, effective_weight, from_blocks, per_output
from quantkit.quant.sources import WeightSource

_COPIES = 5


def row_chunks(source: WeightSource, multiple: int = 1) -> Iterator[Weight]:
    """The tensor in chunks of a `multiple` of rows. A quantized chunk has scales for each row."""
    if not isinstance(source, StoredTensor | StoredQTensor) or not source.shape or 0 in source.shape:
        whole = source.load()
        yield per_output(whole) if isinstance(whole, QTensor) else whole
        return
    count = source.shape[0]
    step = max(CHUNK_ELEMENTS // math.prod(source.shape[1:]) // multiple, 1) * multiple
    for start in range(0, count, step):
        stop = min(start + step, count)
        yield _rows(source, start, stop) if isinstance(source, StoredTensor) else _quantized_rows(source, start, stop)


def float_chunks(source: WeightSource) -> Iterator[np.ndarray]:
    """The tensor in chunks of rows, dequantized to float32, with SmoothQuant and Hadamard rotations undone."""
    axis = source.description.input_axis if isinstance(source, StoredQTensor) else 1
    # A transform along the first axis mixes rows, so it needs the whole tensor.
    for chunk in row_chunks(source, source.shape[0] if axis == 0 and source.plan.transforms else 1):
        yield effective_weight(chunk, source.plan, axis) if isinstance(chunk, QTensor) else chunk


def _rows(tensor: StoredTensor, start: int, stop: int) -> np.ndarray:
    return tensor.read(start * math.prod(tensor.shape[1:]), (stop - start, *tensor.shape[1:]))


def _quantized_rows(source: StoredQTensor, start: int, stop: int) -> QTensor:
    if "blocks" in source.parts:
        if source.description.input_axis == 0:
            return source.load()[start:stop]
        return from_blocks(_rows(source.parts["blocks"], start, stop), source.scheme)
    extent, *others = source.description.block_shape
    scale_rows = np.arange(start, stop) // extent

    def per_row(suffix: str) -> np.ndarray:
        return _rows(source.parts[suffix], int(scale_rows[0]), int(scale_rows[-1]) + 1)[scale_rows - scale_rows[0]]

    scheme = source.scheme
    codes = scheme.format.unpack(_rows(source.parts["codes"], start, stop), (stop - start, *source.shape[1:]))
    return QTensor(codes, per_row("scales"), per_row("zero_points") if scheme.affine else None, scheme, (1, *others))


def working_bytes(source: StoredTensor | StoredQTensor, whole: bool) -> int:
    """The estimated peak memory for exporting a tensor, temporary copies included."""
    count = math.prod(source.shape)
    if isinstance(source, StoredQTensor) and source.description.input_axis == 0:
        return _COPIES * 4 * count
    chunked = _COPIES * 4 * min(count, max(CHUNK_ELEMENTS, math.prod(source.shape[1:])))
    return max(chunked, _COPIES * count * (1 if source.scheme else 4)) if whole else chunked
