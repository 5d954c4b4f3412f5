"""A layer's InputPlan on the device: smoothing, rotating and rounding, in one pass where the plan allows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantkit.backends.cuda.driver import ceil_div, launch, launch_flat, round_up, threads_for
from quantkit.backends.cuda.memory import empty, on_device
from quantkit.backends.cuda.operands import Codes, Matrix
from quantkit.backends.protocol import Tensor
from quantkit.quant import InputPlan, Rotate, Smooth

_PER_THREAD = 8
SHORT_BLOCKS = (32, 64, 128, 256)


class Transform(NamedTuple):
    """What one pass can do: smooth, and then rotate."""

    multipliers: Tensor = None
    rotation: int = 1
    gain: float = 1.0


class Rounding(NamedTuple):
    affine: bool
    fixed: bool
    zero_point: int
    scale: float

    @classmethod
    def of(cls, plan: InputPlan) -> Rounding | None:
        if plan.activations == "float":
            return None
        return cls(plan.affine, plan.activations == "static", int(plan.zero_point), float(plan.scale or 0))


def pack_transforms(transforms: Sequence[Smooth | Rotate]) -> list[Transform]:
    passes: list[Transform] = []
    for step in transforms:
        if isinstance(step, Smooth):
            passes.append(Transform(on_device(step.multipliers)))
        else:
            multipliers = passes.pop().multipliers if passes and passes[-1].rotation == 1 else None
            passes.append(Transform(multipliers, step.size, 1 / math.sqrt(step.size)))
    return passes


def _threads_a_row(width: int, unit: int) -> int:
    return round_up(width, max(unit, _PER_THREAD)) // _PER_THREAD


def transformed(x: Tensor, passes: Sequence[Transform]) -> Tensor:
    """Over the last axis."""
    width = x.shape[-1]
    rows = x.size // width
    for transform in passes:
        y, threads = empty(x.shape), _threads_a_row(width, transform.rotation)
        launch_flat("rounding.transform_rows", rows * threads, x, y, rows, width, threads, transform)
        x = y
    return x


def _room(runs: int, scales: int, matrix: Matrix, rounding: Rounding) -> Codes:
    offsets = empty((scales,), np.int32) if rounding.affine else None
    return Codes(empty((runs, matrix.blocks * matrix.span), np.int8), empty((scales,)), offsets)


def round_rows(x: Tensor, matrix: Matrix, passes: Sequence[Transform], rounding: Rounding) -> Codes:
    """One scale for each of the matrix's blocks in each run of its width."""
    width, block = matrix.width, matrix.block
    rows, short = x.size // width, block in SHORT_BLOCKS
    fused = bool(passes) and (short or matrix.blocks == 1)
    x, last = (transformed(x, passes[:-1]), passes[-1]) if fused else (transformed(x, passes), Transform())
    out = _room(rows, rows * matrix.blocks, matrix, rounding)
    if short:
        threads = _threads_a_row(width, max(block, last.rotation))
        launch_flat("rounding.round_short_blocks", rows * threads, x, out, rows, width, block, threads, last, rounding)
    else:
        grid, threads = rows * matrix.blocks, threads_for(matrix.span // (2 * _PER_THREAD))
        launch("rounding.round_long_blocks", grid, threads, x, out, width, block, matrix.span, last, rounding)
    return out


def round_images(x: Tensor, matrix: Matrix, passes: Sequence[Transform], rounding: Rounding) -> Codes:
    """One scale for each image."""
    x, images, size = transformed(x, passes), len(x), math.prod(x.shape[1:])
    runs, parts = size // matrix.width, min(ceil_div(size, 1024 * _PER_THREAD), 32)
    ranges, out = empty((images, parts, 2)), _room(images * runs, images, matrix, rounding)
    launch("rounding.image_ranges", images * parts, 512, x, ranges, size, parts)
    launch(
        "rounding.round_images", images * parts, 512, x, out, ranges, parts, runs, matrix.width, matrix.span, rounding
    )
    return out
