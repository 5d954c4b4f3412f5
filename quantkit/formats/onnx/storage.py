"""Weights as ONNX initializers, and the nodes that unpack them, which a runtime constant-folds."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quantkit.formats.onnx.builder import FLOAT, INT32, GraphBuilder
from quantkit.quant import InputPlan, QTensor, Rotate, Smooth
from quantkit.quant.arrays import Shape
from quantkit.quant.inputs import Transform
from quantkit.quant.matrices import Weight
from quantkit.quant.number_formats import INT8, NumberFormat


@dataclass(frozen=True)
class StoredWeight:
    """The names of a weight's initializers. With no `scales`, `codes` are its float values."""

    codes: str
    shape: Shape
    scales: str = ""
    zero_points: str = ""
    block_shape: Shape = ()
    format: NumberFormat = INT8

    @classmethod
    def of(cls, g: GraphBuilder, path: str, weight: Weight) -> StoredWeight:
        if not isinstance(weight, QTensor):
            return cls(g.weight(path, weight), weight.shape)
        points, number_format = weight.zero_points, weight.scheme.format
        return cls(
            g.weight(f"{path}.codes", number_format.pack(weight.codes)),
            weight.shape,
            g.weight(f"{path}.scales", weight.scales),
            "" if points is None else g.weight(f"{path}.zero_points", points),
            weight.block_shape,
            number_format,
        )

    def int8(self, g: GraphBuilder, rows: str | None = None) -> str:
        """The quantized values as int8, for all rows or for `rows`."""
        codes = _rows(g, self.codes, rows)
        if (count := 8 // self.format.bits) == 1:
            return codes
        of_each_byte = self.format.unpack(np.arange(256, dtype=np.uint8)[:, None], (256, count))
        unpacked = g("Gather", of_each_byte, g("Cast", codes, to=INT32))
        codes = g("Reshape", unpacked, [0] * (len(self.shape) - 1) + [-1])
        return g("Slice", codes, [0], [self.shape[-1]], [-1]) if self.shape[-1] % count else codes

    def floats(self, g: GraphBuilder, rows: str | None = None) -> str:
        """The dequantized weight. ONNX Runtime would fuse DequantizeLinear into a matmul that quantizes its inputs."""
        values = g("Cast", self.int8(g, rows), to=FLOAT)
        if self.zero_points:
            values = g("Sub", values, self._spread(g, self.zero_points, rows))
        return g("Mul", values, self._spread(g, self.scales, rows)) if self.scales else values

    def _spread(self, g: GraphBuilder, grid: str, rows: str | None) -> str:
        grid = g("Cast", _rows(g, grid, rows), to=FLOAT)
        for axis, (size, extent) in enumerate(zip(self.shape, self.block_shape, strict=True)):
            if 1 < extent < size:
                grid = g("Gather", grid, np.arange(size) // extent, axis=axis)
        return grid


def _rows(g: GraphBuilder, tensor: str, rows: str | None) -> str:
    return tensor if rows is None else g("Gather", tensor, rows)


def transformed(g: GraphBuilder, x: str, plan: InputPlan, undo: bool = False) -> str:
    """Apply `plan`'s SmoothQuant scales and Hadamard rotations. For an embedding, `undo` reverses their order."""
    for step in reversed(plan.transforms) if undo else plan.transforms:
        x = _transform(g, x, step)
    return x


def _transform(g: GraphBuilder, x: str, step: Transform) -> str:
    if isinstance(step, Smooth):
        return g("Mul", x, step.multipliers)
    assert isinstance(step, Rotate)
    hadamard = step.on_inputs(np.eye(step.size, dtype=np.float32))
    return g("Reshape", g("MatMul", g("Reshape", x, [-1, step.size]), hadamard), g("Shape", x))
