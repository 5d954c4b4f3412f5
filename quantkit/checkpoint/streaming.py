"""Copying or RTN-quantizing one tensor from file to file in chunks, so that memory does not grow with its size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from quantkit.base.errors import InputError, brief
from quantkit.base.words import counted
from quantkit.checkpoint.container import Slot, SlotWriter
from quantkit.checkpoint.format import QTensorMetadata, StoredQTensor
from quantkit.checkpoint.stored import StoredTensor
from quantkit.quant import QTensor, quantization
from quantkit.quant.arrays import Shape
from quantkit.quant.matrices import to_blocks, transform_weight
from quantkit.quant.qtensor import count_non_finite
from quantkit.quant.scheme import grid_shape
from quantkit.quant.sources import WeightSource

CHUNK_ELEMENTS = 1 << 20

Slices = tuple[slice, ...]


@dataclass(frozen=True)
class WriteTask:
    """One tensor to write. With no `description` it is copied, and with no `slots` it is only checksummed."""

    name: str
    source: WeightSource
    description: QTensorMetadata | None
    slots: dict[str, Slot]
    quantizer: quantization.BlockQuantizer | None = None


@dataclass(frozen=True)
class WriteResult:
    checksums: dict[str, str]  # by slot
    source_checksum: str | None = None  # None if the source was already quantized
    needs_f32: bool = False  # the tensor was not written, as f16 cannot hold its scales


def write_tensor(task: WriteTask) -> WriteResult:
    source, description = task.source, task.description
    writers = {suffix: SlotWriter(slot) for suffix, slot in task.slots.items()}
    checksum: str | None = None
    if description is None:
        checksum = _copy(source, writers.get(""))
    elif isinstance(source, StoredQTensor):
        for suffix in source.parts.keys() - description.multipliers().keys():
            _copy(source.parts[suffix], writers[suffix])
    elif source.scheme is not None:
        weight = source.load()
        assert isinstance(weight, QTensor)
        if "blocks" in writers:
            writers["blocks"].append(to_blocks(weight if description.input_axis else weight.transpose()))
        else:
            _write_scales(writers, weight.scales, weight.zero_points)
            writers["codes"].append(weight.scheme.format.pack(weight.codes))
    elif (
        checksum := _ChunkedQuantization(task.name, source, description, task.quantizer or quantization).write(writers)
    ) is None:
        return WriteResult({}, needs_f32=True)
    for suffix, values in description.multipliers().items() if description else ():
        writers[suffix].append(values)
    return WriteResult({suffix: writer.finish() for suffix, writer in writers.items()}, checksum)


def _copy(source: WeightSource, writer: SlotWriter | None) -> str:
    digest = xxhash.xxh3_64()
    for block in source.byte_blocks() if isinstance(source, StoredTensor) else [np.asarray(source.load())]:
        digest.update(_as_bytes(block))
        if writer:
            writer.append(block)
    return digest.hexdigest()


def _as_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _write_scales(writers: dict[str, SlotWriter], scales: np.ndarray, zero_points: np.ndarray | None) -> None:
    writers["scales"].append(scales)
    if zero_points is not None:
        writers["zero_points"].append(zero_points)


def chunk_slices(shape: Shape, block_shape: Shape, whole_from: int) -> Iterator[Slices]:
    """Cut a tensor into contiguous chunks. Along each axis, a chunk is whole blocks or lies inside one block.

    Axes from `whole_from` on are never cut.
    """
    if whole_from == 0:
        yield tuple(slice(0, size) for size in shape)
        return
    axis = next((a for a in range(whole_from) if math.prod(shape[a + 1 :]) <= CHUNK_ELEMENTS), whole_from - 1)
    unit = block_shape[axis] if block_shape[axis] < shape[axis] else 1
    if axis == len(shape) - 1:
        unit *= 8  # so that quantized values of any width fill whole bytes
    step = max(CHUNK_ELEMENTS // math.prod(shape[axis + 1 :]) // unit, 1) * unit
    rest = tuple(slice(0, size) for size in shape[axis + 1 :])
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        yield (*(slice(i, i + 1) for i in outer), slice(start, min(start + step, shape[axis])), *rest)


class _ChunkedQuantization:
    def __init__(
        self, name: str, source: WeightSource, description: QTensorMetadata, quantizer: quantization.BlockQuantizer
    ) -> None:
        self.name, self.source, self.description, self.quantizer = name, source, description, quantizer
        whole_from = description.input_axis if description.plan.transforms else len(source.shape)
        self.chunks = list(
            chunk_slices(source.shape, description.block_shape, whole_from if isinstance(source, StoredTensor) else 0)
        )

    def write(self, writers: dict[str, SlotWriter]) -> str | None:
        """Quantize and write, and return the source's checksum. Return None as soon as f16 cannot hold a scale."""
        scheme, block_shape = self.description.scheme, self.description.block_shape
        shared = self._shared_ranges()
        digest = xxhash.xxh3_64()
        for index, chunk in enumerate(self.chunks):
            raw = self._read(chunk)
            digest.update(_as_bytes(raw))
            values = self._transformed(raw)
            if shared is None or index == 0:
                low, high = shared or self._ranges(values)
                scales = quantization.stored_scales(quantization.scales_for(low, high, scheme), scheme)
                if scheme.scale_dtype == "f16" and scales.dtype != np.float16:
                    return None
                zero_points = quantization.zero_points_for(low, scales, scheme)
                _write_scales(writers, scales, zero_points)
            at = self._scale_slices(chunk) if shared else ...
            points = None if zero_points is None else zero_points[at]
            codes = self.quantizer.quantize_blocks(values, scales[at], points, block_shape, scheme)
            writers["codes"].append(scheme.format.pack(codes))
        return digest.hexdigest()

    def _shared_ranges(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Every block's range, from a first pass, if a block spans several chunks. Otherwise None."""
        grid = grid_shape(self.source.shape, self.description.block_shape)
        if sum(
            math.prod(span.stop - span.start for span in self._scale_slices(chunk)) for chunk in self.chunks
        ) == math.prod(grid):
            return None
        low, high = np.zeros(grid, np.float32), np.zeros(grid, np.float32)
        for chunk in self.chunks:
            at = self._scale_slices(chunk)
            chunk_low, chunk_high = self._ranges(self._transformed(self._read(chunk)))
            low[at], high[at] = np.minimum(low[at], chunk_low), np.maximum(high[at], chunk_high)
        return low, high

    def _scale_slices(self, chunk: Slices) -> Slices:
        """The slices of the scales that belong to a chunk."""
        pairs = zip(chunk, self.description.block_shape, strict=True)
        return tuple(slice(span.start // block, -(-span.stop // block)) for span, block in pairs)

    def _read(self, chunk: Slices) -> np.ndarray:
        if not isinstance(self.source, StoredTensor):
            return np.asarray(self.source.load())
        start = int(np.ravel_multi_index([span.start for span in chunk], self.source.shape))
        return self.source.read(start, tuple(span.stop - span.start for span in chunk))

    def _transformed(self, raw: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = raw.astype(np.float32) if raw.dtype == np.float64 else raw
            return transform_weight(values, self.description.plan, self.description.input_axis)

    def _ranges(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.quantizer.min_max(values, self.description.block_shape)
        if np.isfinite(low).all() and np.isfinite(high).all():
            return low, high
        with np.errstate(over="ignore"):
            count = sum(count_non_finite(self._read(chunk)) for chunk in self.chunks)
        where = f"{self.source.file}: " if isinstance(self.source, StoredTensor) else ""
        fault = f"has {counted(count, 'NaN or infinite value')}" if count else "overflows when it is transformed"
        raise InputError(f"{where}{brief(self.name)} {fault}. Fix the model, or --exclude this tensor.")
