"""Experts that are fused into one stored tensor, split into a matrix for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.base.errors import InputError
from quantkit.checkpoint.stored import ComputedTensor, StoredTensor
from quantkit.quant.arrays import Shape
from quantkit.quant.sources import WeightSource


@dataclass(frozen=True)
class ExpertStack:
    """The layout of a tensor of [experts, projections x outputs, inputs]."""

    name: str
    count: int
    matrix_shape: tuple[int, int]  # of one projection, [outputs, inputs]
    suffixes: tuple[str, ...] = ("",)  # one for each projection, such as ".gate" and ".up"
    transposed: bool = False  # each expert is stored as [inputs, outputs]
    interleaved: bool = False  # the projections' outputs alternate

    @property
    def shape(self) -> Shape:
        outputs, inputs = len(self.suffixes) * self.matrix_shape[0], self.matrix_shape[1]
        return (self.count, inputs, outputs) if self.transposed else (self.count, outputs, inputs)

    def names(self, expert: int | str) -> list[str]:
        """The names of an expert's matrices, as a quantized model stores them."""
        return [f"{self.name}.{expert}{suffix}" for suffix in self.suffixes]

    def outputs_of(self, projection: int) -> slice:
        outputs = self.matrix_shape[0]
        if self.interleaved:
            return slice(projection, None, len(self.suffixes))
        return slice(projection * outputs, (projection + 1) * outputs)

    def split(self, tensor: StoredTensor) -> dict[str, StoredTensor]:
        """Each matrix by name. None is read yet."""
        matrices: dict[str, StoredTensor] = {}
        size = tensor.nbytes // (self.count * len(self.suffixes))
        is_contiguous = type(tensor) is StoredTensor and not (self.transposed or self.interleaved)
        for expert in range(self.count):
            for projection, name in enumerate(self.names(expert)):
                place = tensor.file, tensor.stamp, tensor.offset + size * len(matrices), tensor.dtype, self.matrix_shape
                matrices[name] = (
                    StoredTensor(*place) if is_contiguous else _StridedMatrix(*place, tensor, self, expert, projection)
                )
        return matrices

    def join(self, matrices: Sequence[np.ndarray]) -> np.ndarray:
        """One expert's part of the tensor, from its matrices."""
        joined = np.stack(matrices, axis=int(self.interleaved)).reshape(-1, self.matrix_shape[1])
        return np.ascontiguousarray(joined.T if self.transposed else joined)


def recorded_stacks(notes: Mapping[str, Any], tensors: Mapping[str, WeightSource]) -> list[ExpertStack]:
    """The stacks that a quantized model's float model has. Each of their matrices is among `tensors`."""
    try:
        stacks = [
            ExpertStack(**entry | {key: tuple(entry[key]) for key in ("matrix_shape", "suffixes")})
            for entry in notes.get("stacks", ())
        ]
        for stack in stacks:
            names = (name for expert in range(stack.count) for name in stack.names(expert))
            if (
                stack.count < 1
                or not stack.suffixes
                or any(tensors[name].shape != stack.matrix_shape for name in names)
            ):
                raise ValueError(stack.name)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError("This model's record of its fused experts cannot be read. Quantize it again.") from error
    return stacks


@dataclass(frozen=True, slots=True)
class _StridedMatrix(ComputedTensor):
    tensor: StoredTensor
    stack: ExpertStack
    expert: int
    projection: int

    def rows(self, span: slice) -> np.ndarray:
        stack, shape = self.stack, self.stack.shape[1:]
        if isinstance(self.tensor, ComputedTensor):
            expert = self.tensor.read(self.expert * shape[0] * shape[1], shape)
        else:
            expert = self.tensor.load(mapped=True)[self.expert]
        return (expert.T if stack.transposed else expert)[stack.outputs_of(self.projection)][span]
