"""Linear layers, convolutions and embeddings, and the choice of a kernel for each call."""

from __future__ import annotations

from dataclasses import replace

import cupy
import numpy as np

from quantkit.backends.checks import check_indices, check_matrix
from quantkit.backends.cuda import graphs, inputs, one_row, weights
from quantkit.backends.cuda.driver import card, ceil_div, launch, launch_flat, tensor_map
from quantkit.backends.cuda.memory import contiguous, empty, on_device, throttle
from quantkit.backends.cuda.operands import BF16, F16, F32, FORMATS, Codes, Matrix, Output, Window
from quantkit.backends.protocol import Tensor
from quantkit.backends.specs import ConvSpec, LinearSpec, TableSpec
from quantkit.quant import InputPlan
from quantkit.quant.fake_quantize import FakeQuantize
from quantkit.quant.matrices import effective_weight

_FEW_ROWS = 16  # up to here, reading the weights costs more than multiplying without tensor cores
_LONG_MATMUL = 2**38  # multiplications: 10 ms in float32 on an H100. Ctrl-C must not wait for a queue of these
_WIDENED_VALUES = 2**27  # 512 MiB of scratch for weights widened to float32
_SPLIT_ROWS = 256  # with fewer, splitting the weights takes longer than tensor cores save
_SHORT_SUM = 1024
_FAST_TENSOR_CORES = (80, 90)  # the capabilities whose bfloat16 is over ten times as fast as their float32

# The shared memory that tiles.cu and hopper.cu lay out.
_TILED_BYTES = 4 * (2 * 128 * 64 + 4 * 128 * 4)
_HOPPER_BYTES = 4 * (128 + 256) * 128 + 1024 + 64


class Linear:
    def __init__(self, spec: LinearSpec, bf16: bool = False) -> None:
        self.fake_quantize = None
        if spec.has_offsets or spec.shared_blocks > 1:  # which the kernels lack, so the weight runs dequantized
            self.fake_quantize = FakeQuantize(replace(spec.plan, transforms=()), spec.input_block)
        weight = effective_weight(spec.weight, InputPlan(), 1) if self.fake_quantize else spec.weight
        self.matrix = weights.pack_matrix(weight, spec.gated, sums=spec.plan.affine)
        self.passes = inputs.pack_transforms(spec.plan.transforms)
        self.quant = None if self.fake_quantize else inputs.ActivationQuant.of(spec.plan)
        self.fuses = self.quant is not None and one_row.supports(self.matrix, self.passes, self.quant)
        self.gated, self.bf16 = bool(spec.gated), bf16
        self.bias = on_device(spec.bias.reshape(2, -1).T if spec.gated and spec.bias is not None else spec.bias)

    def __call__(self, x: Tensor, activation: str | None, residual: Tensor) -> Tensor:
        matrix = self.matrix
        check_matrix(x, matrix.width)
        out = Output.of((len(x), matrix.rows), self.bias, activation, residual, self.gated)
        if out.rows * matrix.rows * matrix.width >= _LONG_MATMUL and not graphs.recording():
            throttle()
        if self.quant is None:
            x = inputs.apply_transforms(contiguous(x), self.passes)
            _float_matmul(self.fake_quantize(x) if self.fake_quantize else x, matrix, out, self.bf16)
        elif out.rows == 1 and self.fuses:
            one_row.gemv(x, matrix, self.passes, self.quant, out)
        else:
            _integer_matmul(inputs.quantize_rows(contiguous(x), matrix, self.passes, self.quant), matrix, out)
        return out.values


def _few_rows(kind: str, x: Tensor | Codes, matrix: Matrix, out: Output) -> None:
    together = 1 if out.rows == 1 and kind == "floats" else 4
    warps = ceil_div(out.rows, together) * ceil_div(out.columns, 2)
    launch(f"few_rows.{kind}_by_{FORMATS[matrix.format]}_{together}", ceil_div(warps, 4), 128, x, matrix, out)


def _integer_matmul(x: Codes, matrix: Matrix, out: Output) -> None:
    if out.rows <= _FEW_ROWS:
        _few_rows("blocks" if matrix.blocked else "codes", x, matrix, out)
    else:
        _tiled(x, matrix, Window(), out)


def _tiled(x: Codes, matrix: Matrix, window: Window, out: Output) -> None:
    if not out.rows:
        return
    matrix, symmetric = weights.as_int8(matrix), matrix.zero_points is None
    if card().capability == 90 and window == Window() and symmetric and not matrix.blocked:
        pairs = min(ceil_div(out.rows, 256) * ceil_div(out.columns, 256), card().multiprocessors // 2)
        maps = tensor_map(x.codes), tensor_map(matrix.values)
        launch("hopper.hopper_codes", 2 * pairs, 384, *maps, x, matrix, out, shared_bytes=_HOPPER_BYTES)
        return
    kernel = "tiles.tiled_blocks" if matrix.blocked else "tiles.tiled_codes"
    if matrix.blocked and symmetric and matrix.span in (32, 64):
        kernel += f"_{matrix.span}"
    tiles = ceil_div(out.rows, 128) * ceil_div(out.columns // window.groups, 128) * window.groups
    launch(kernel, tiles, 256, x, matrix, window, out, shared_bytes=_TILED_BYTES)


def _float_matmul(x: Tensor, matrix: Matrix, out: Output, bf16: bool) -> None:
    """With `bf16`, both operands are cast to bfloat16. The accumulators are float32 either way.

    Otherwise a large matmul also runs on tensor cores, with each operand as an exact sum of bfloat16 terms.
    """
    if graphs.recording() or (out.rows <= _FEW_ROWS and not bf16):  # CuPy lets no cuBLAS call into a graph
        _few_rows("floats", weights.padded(x, matrix), matrix, out)
        return
    if not out.rows:
        return
    sums = empty((out.rows, out.columns)) if out.gated else out.values
    splits = not bf16 and out.rows >= _SPLIT_ROWS and card().capability in _FAST_TENSOR_CORES

    def terms(values: Tensor) -> list[Tensor]:
        return weights.bf16_terms(values) if splits else [weights.to_bf16(values) if bf16 else values]

    split = terms(x)
    if matrix.format == (BF16 if bf16 or splits else F32):
        _sum_of_matmuls(split, [matrix.values], sums, 0)
    else:
        step = max(_WIDENED_VALUES // matrix.width // 256, 1) * 256
        for first in range(0, matrix.rows, step):
            rows = terms(weights.float_rows(matrix, min(step, matrix.rows - first), first=first))
            _sum_of_matmuls(split, rows[: 2 if matrix.format == F16 else 3], sums, first)
    if out.gated or out.activation or out.bias is not None or out.residual is not None:
        launch_flat("tensors.matmul_epilogue", out.rows * ceil_div(out.columns, 2), sums, out)


def _sum_of_matmuls(x: list[Tensor], rows: list[Tensor], y: Tensor, first: int) -> None:
    """Multiply two sums of terms, from the smallest product up. Those under float32's last bit are left out."""
    pairs = sorted(((i, j) for i in range(len(x)) for j in range(len(rows)) if i + j < 3), key=sum, reverse=True)
    width = x[0].shape[1]
    # Tensor cores round their running sums toward zero, so the largest product is summed in short parts.
    step = _SHORT_SUM if len(x) > 1 else width
    parts = [(i, j, at, step) for i, j in pairs[-1:] for at in range(0, width, step)]
    for index, (i, j, at, size) in enumerate([*((i, j, 0, width) for i, j in pairs[:-1]), *parts]):
        _cublas_matmul(x[i], rows[j], range(at, min(at + size, width)), y, first, adds=index > 0)


def _cublas_matmul(x: Tensor, rows: Tensor, columns: range, y: Tensor, first: int, adds: bool) -> None:
    """x @ rows.T, over `columns` of both, into y's columns from `first` on.

    The pedantic mode is float32 whatever the environment says.
    """
    cublas, runtime = cupy.cuda.cublas, cupy.cuda.runtime
    one, kept = np.ones(1, np.float32), np.full(1, adds, np.float32)
    wide, start = x.dtype == np.float32, columns.start * x.itemsize
    kind = runtime.CUDA_R_32F if wide else runtime.CUDA_R_16BF
    cublas.gemmEx(
        cupy.cuda.device.get_cublas_handle(),
        *(cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, len(rows), len(x), len(columns)),
        *(one.ctypes.data, rows.data.ptr + start, kind, rows.shape[1], x.data.ptr + start, kind, x.shape[1]),
        *(kept.ctypes.data, y.data.ptr + first * y.itemsize, runtime.CUDA_R_32F, y.shape[1]),
        *(cublas.CUBLAS_COMPUTE_32F_PEDANTIC if wide else cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
    )


class Conv:
    def __init__(self, spec: ConvSpec) -> None:
        self.spec, self.bias = spec, on_device(spec.bias)
        self.passes, self.quant = inputs.pack_transforms(spec.plan.transforms), inputs.ActivationQuant.of(spec.plan)
        if self.quant is None:
            self.kernel = on_device(effective_weight(spec.weight, InputPlan(), 1).transpose(0, 2, 3, 1))
        else:
            self.matrix = weights.pack_matrix(spec.weight, blocked=spec.blocked, sums=spec.plan.affine)

    def __call__(self, x: Tensor, activation: str | None, residual: Tensor) -> Tensor:
        spec, (outputs, channels, *kernel) = self.spec, self.spec.weight.shape
        shape = spec.output_shape(x.shape)
        out = Output.of(shape, self.bias, activation, residual)
        steps = (*spec.stride, *spec.padding[::2], *spec.dilation, spec.groups)
        window = Window.of(*x.shape[1:3], *shape[1:3], *kernel, *steps)
        if self.quant is None:
            tiles = ceil_div(out.rows, 128) * ceil_div(outputs // window.groups, 64) * window.groups
            x = inputs.apply_transforms(contiguous(x), self.passes)
            launch("float_conv.float_conv", tiles, 256, x, self.kernel, channels, window, out)
        else:
            quantize = inputs.quantize_rows if spec.blocked else inputs.quantize_images
            _tiled(quantize(contiguous(x), self.matrix, self.passes, self.quant), self.matrix, window, out)
        return out.values


class Embedding:
    def __init__(self, spec: TableSpec) -> None:
        has_offsets = getattr(spec.weight, "offsets", None) is not None
        self.matrix = weights.pack_matrix(effective_weight(spec.weight, InputPlan(), 1) if has_offsets else spec.weight)
        self.passes = inputs.pack_transforms(spec.plan.transforms[::-1])

    def __call__(self, ids: Tensor) -> Tensor:
        graphs.verify(check_indices, ids, self.matrix.rows, "Token id")
        rows = weights.float_rows(self.matrix, ids.size, contiguous(ids, np.int32))
        return inputs.apply_transforms(rows, self.passes).reshape(*ids.shape, self.matrix.width)
