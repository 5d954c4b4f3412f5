"""Exporting dequantized weights under their own names, for any code that loads the float model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.base.errors import InputError, brief
from quantkit.checkpoint import Checkpoint
from quantkit.checkpoint.stacks import ExpertStack, recorded_stacks
from quantkit.checkpoint.stored import DTYPES, StoredTensor
from quantkit.formats.chunks import float_chunks
from quantkit.formats.folder import TensorGroup, write_file, write_folder
from quantkit.quant.sources import WeightSource

FLOAT_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def write_floats(checkpoint: Checkpoint, place: Path, dtype: str = "f32") -> None:
    """`place` is a staged folder, or a staged file for the weights alone."""
    sources = checkpoint.tensors | {copy: checkpoint.tensors[kept] for copy, kept in _tied(checkpoint).items()}
    by_name = {name: float_group(name, source, dtype.upper()) for name, source in sources.items()}
    for stack in recorded_stacks(checkpoint.record.notes if checkpoint.record else {}, sources):
        by_name[stack.name] = _fused(stack, [[by_name.pop(n) for n in stack.names(e)] for e in range(stack.count)])
    groups = [group for _, group in sorted(by_name.items())]
    if checkpoint.graph is not None:
        groups = _in_graph_shapes(groups, checkpoint.graph, checkpoint.location.weights)
    if place.is_dir():
        write_folder(checkpoint, place, groups, FLOAT_TYPES[dtype])
    else:
        write_file(checkpoint, place, groups)


def _fused(stack: ExpertStack, experts: list[list[TensorGroup]]) -> TensorGroup:
    def values() -> Iterator[tuple[str, np.ndarray]]:
        for matrices in experts:
            yield stack.name, stack.join([np.concatenate([chunk for _, chunk in each.values()]) for each in matrices])

    ((dtype, _),) = experts[0][0].tensors.values()
    return TensorGroup({stack.name: (dtype, stack.shape)}, values)


def _in_graph_shapes(groups: list[TensorGroup], graph: bytes, where: Path) -> list[TensorGroup]:
    """An imported model stores weights such as a transposed convolution's as matrices. Its graph has their shapes."""
    from quantkit.architectures.imported.onnx_graph import parse_graph

    parsed = parse_graph(graph, where)
    shapes: dict[str, Any] = {parsed.tensor_names[name]: dims for name, dims in parsed.weights.items()}
    return [
        replace(
            group, tensors={name: (dtype, shapes.get(name, shape)) for name, (dtype, shape) in group.tensors.items()}
        )
        for group in groups
    ]


def _tied(checkpoint: Checkpoint) -> dict[str, str]:
    tied = checkpoint.record.tied if checkpoint.record else {}
    if absent := next((kept for kept in tied.values() if kept not in checkpoint.tensors), None):
        raise InputError(f"{checkpoint.location.weights}: ties a tensor to {brief(absent)}, which it does not hold.")
    return tied


def float_group(name: str, source: WeightSource, dtype: str) -> TensorGroup:
    """One tensor as `dtype`. Integers keep their type, and so does float64 unless `dtype` has 16 bits."""
    if isinstance(source, StoredTensor) and source.dtype not in ("F32", "F16", "BF16", *(["F64"] * (dtype != "F32"))):
        dtype = source.dtype

    def values() -> Iterator[tuple[str, np.ndarray]]:
        for chunk in float_chunks(source):
            with np.errstate(over="ignore", invalid="ignore"):
                cast = chunk.astype(DTYPES[dtype], copy=False)
            if cast.itemsize <= min(chunk.itemsize, 2) and (np.isinf(cast) & np.isfinite(chunk)).any():
                raise InputError(f"{brief(name)} has values too large for {dtype.lower()}. Export as f32.")
            yield name, cast

    return TensorGroup({name: (dtype, source.shape)}, values)
