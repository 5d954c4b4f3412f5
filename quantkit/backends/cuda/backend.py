"""The protocol's operations over CuPy arrays. Each queues its kernels and returns; only a download waits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from quantkit.backends import cuda, specs
from quantkit.backends.checks import check_groups, check_indices, check_rank, check_shape, host_tensor, reshaped
from quantkit.backends.cuda import graphs
from quantkit.backends.cuda.attention import Attention, check_sequences
from quantkit.backends.cuda.delta_net import DeltaNet
from quantkit.backends.cuda.driver import card, ceil_div, launch, launch_flat, threads_for
from quantkit.backends.cuda.matmul import Conv, Embedding, Linear
from quantkit.backends.cuda.memory import Indices, contiguous, empty, fill, materialize, on_device, on_host
from quantkit.backends.cuda.norms import Norm
from quantkit.backends.cuda.operands import Window, activation_code
from quantkit.backends.protocol import LogitComparison, Sequences, Tensor
from quantkit.base.errors import InputError, check_choice, check_count


def _copy_runs(source: Tensor, target: Tensor, runs: int, width: int, stride: int, start: int) -> None:
    """Copy `runs` runs of `width` values, `stride` apart, to offset `start` in as many equal parts of `target`."""
    if runs:
        launch_flat(
            "tensors.copy_runs",
            runs * width,
            contiguous(source),
            target,
            runs,
            width,
            stride,
            target.size // runs,
            start,
        )


def _combined(a: Tensor, b: Tensor, multiply: bool) -> Tensor:
    check_shape(b, a.shape)
    y = empty(a.shape)
    launch_flat("tensors.combine", y.size, contiguous(a), contiguous(b), y, y.size, multiply)
    return y


def _transposed(x: Tensor, split: int) -> Tensor:
    """Swap the axes from `split` on with those before them, within each sample."""
    check_rank(x, 4)
    first, second = x.shape[1:split], x.shape[split:]
    y, rows, columns = empty((len(x), *second, *first)), math.prod(first), math.prod(second)
    launch(
        "tensors.transpose", len(x) * ceil_div(rows, 32) * ceil_div(columns, 32), 256, contiguous(x), y, rows, columns
    )
    return y


class CudaBackend:
    name = "cuda"
    device = "cuda"
    threads = 1

    def __init__(self, precision: str = "f32") -> None:
        self.kernels, self.precision = card().name, precision

    def upload(self, array: np.ndarray) -> Tensor:
        if reason := cuda.unavailable():  # as in a forked process
            raise InputError(f"The cuda backend cannot run: {reason}.")
        array = host_tensor(array)
        return fill(empty(array.shape, np.int32, Indices), array) if array.dtype == np.int32 else on_device(array)

    def download(self, x: Tensor) -> np.ndarray:
        return on_host(x)

    def write(self, x: Tensor, array: np.ndarray) -> None:
        check_shape(array, x.shape)
        fill(x, array if array.dtype == x.dtype else host_tensor(array))

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return graphs.Replay(step)

    def pack_linear(self, spec: specs.LinearSpec) -> Linear:
        return Linear(spec, bf16=self.precision == "bf16")

    def linear(self, x: Tensor, layer: Linear, activation: str | None = None, residual: Tensor = None) -> Tensor:
        return layer(x, activation, residual)

    def grouped_linear(
        self, x: Tensor, layers: Sequence[Linear], offsets: np.ndarray, rows: Tensor, activation: str | None = None
    ) -> Tensor:
        check_groups(offsets, len(layers), len(rows))
        inputs, spans = self.take_rows(x, rows), itertools.pairwise(offsets.tolist())
        parts = [layer(inputs[start:end], activation, None) for layer, (start, end) in zip(layers, spans, strict=True)]
        y = empty((len(rows), parts[0].shape[1]))
        for start, part in zip(offsets.tolist(), parts, strict=False):
            check_shape(part, (len(part), y.shape[1]))
            _copy_runs(part, y, 1, part.size, 0, start * y.shape[1])
        return y

    def pack_table(self, spec: specs.TableSpec) -> Embedding:
        return Embedding(spec)

    def embed(self, ids: Tensor, table: Embedding) -> Tensor:
        return table(ids)

    def pack_conv(self, spec: specs.ConvSpec) -> Conv:
        return Conv(spec)

    def conv(
        self, x: Tensor, layer: Conv, activation: str | None = None, residual: Tensor = None, spend: bool = False
    ) -> Tensor:
        return layer(x, activation, residual)

    def conv_with_ranges(
        self,
        x: Tensor,
        layer: Conv,
        activation: str | None,
        residual: Tensor,
        in_place: bool,
        ranges: Tensor,
        output_plan: object = None,
    ) -> tuple[Tensor, Tensor]:
        return layer(x, activation, residual), None

    def pack_norm(self, spec: specs.NormSpec) -> Norm:
        return Norm(spec)

    def norm(self, x: Tensor, layer: Norm) -> Tensor:
        return layer(x)

    def group_norm_backward(self, x: Tensor, dy: Tensor, layer: Norm) -> tuple[Tensor, Tensor, Tensor]:
        return layer.backward(x, dy)

    def pack_attention(self, spec: specs.AttentionSpec) -> Attention:
        return Attention(spec)

    def new_cache(self, layer: Attention, sequences: int, capacity: int) -> Tensor:
        return layer.new_cache(sequences, capacity)

    def attention(self, qkv: Tensor, layer: Attention, sequences: Sequences, cache: Tensor = None) -> Tensor:
        return layer(qkv, sequences, cache)

    def pack_delta_net(self, spec: specs.DeltaNetSpec) -> DeltaNet:
        return DeltaNet(spec)

    def delta_net(
        self, x: Tensor, gates: Tensor, layer: DeltaNet, sequences: Sequences, state: Tensor = None
    ) -> Tensor:
        return layer(x, gates, sequences, state)

    def pool_tokens(self, x: Tensor, sequences: Sequences, mode: str) -> Tensor:
        check_choice("A pooling", mode, specs.TOKEN_POOLINGS)
        check_rank(x, 2)
        check_sequences(sequences, len(x))
        y, offsets = empty((sequences.count, x.shape[1])), contiguous(sequences.offsets, np.int32)
        launch_flat(
            "tensors.pool_tokens", y.size, contiguous(x), offsets, y, *y.shape, specs.TOKEN_POOLINGS.index(mode)
        )
        return y

    def pool_pixels(self, x: Tensor, spec: specs.PoolSpec) -> Tensor:
        y = empty(spec.output_shape(x.shape))
        window = Window.of(*x.shape[1:3], *y.shape[1:3], *(spec.kernel or x.shape[1:3]), *spec.stride, *spec.padding)
        pixels = math.prod(y.shape[:3])
        launch_flat("tensors.pool_pixels", y.size, contiguous(x), y, pixels, y.shape[3], spec.kind == "average", window)
        return y

    def activate(self, x: Tensor, activation: str) -> Tensor:
        y = empty(x.shape)
        launch_flat("tensors.activate", y.size, contiguous(x), y, y.size, activation_code(activation))
        return y

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return _combined(a, b, multiply=False)

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return _combined(a, b, multiply=True)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        y = empty(x.shape)
        launch_flat("tensors.scale", y.size, contiguous(x), y, y.size, float(factor))
        return y

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        rows, start = len(parts[0]), 0
        y = empty((rows, sum(part.shape[-1] for part in parts)))
        for part in parts:
            width = part.shape[-1]
            check_shape(part, (rows, width))
            _copy_runs(part, y, rows, width, width, start)
            start += width
        return y

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        graphs.verify(check_indices, rows, len(x), "Row")
        y, width = empty((*rows.shape, *x.shape[1:]), x.dtype), math.prod(x.shape[1:])
        launch_flat(
            "tensors.take_rows", y.size, contiguous(x, x.dtype), contiguous(rows, np.int32), y, rows.size, width, len(x)
        )
        return y

    def sum_rows(self, x: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        check_rank(x, 2)
        check_rank(rows, 2)
        check_shape(weights, rows.shape)
        graphs.verify(check_indices, rows, len(x), "Row")
        y, tensors = empty((len(rows), x.shape[1])), (contiguous(x), contiguous(rows, np.int32), contiguous(weights))
        launch_flat("tensors.sum_rows", y.size, *tensors, y, *rows.shape, x.shape[1], len(x))
        return y

    def prepend_row(self, x: Tensor, row: Tensor) -> Tensor:
        check_shape(row, x.shape[-1:])
        samples, rows, width = len(x), math.prod(x.shape[1:-1]), len(row)
        y = empty((samples * (1 + rows), width))
        _copy_runs(row, y, samples, width, 0, 0)
        _copy_runs(x, y, samples, rows * width, rows * width, width)
        return y

    def reshape(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return reshaped(materialize(x), shape)

    def to_nhwc(self, x: Tensor) -> Tensor:
        return _transposed(x, 2)

    def to_nchw(self, x: Tensor) -> Tensor:
        return _transposed(x, 3)

    def argmax(self, x: Tensor) -> Tensor:
        check_rank(x, 2)
        y, width = empty(x.shape[:1], np.int32), check_count("The width of a row", x.shape[1])
        launch("logits.argmax", len(x), threads_for(width // 8), contiguous(x), y, width)
        return y

    def compare_logits(self, expected: Tensor, actual: Tensor, targets: Tensor) -> LogitComparison:
        check_rank(expected, 2)
        check_shape(actual, expected.shape)
        check_shape(targets, expected.shape[:1])
        rows, width = expected.shape
        graphs.verify(check_indices, targets, width, "Target")
        results, tensors = (
            empty((5, rows), np.float64),
            (contiguous(expected), contiguous(actual), contiguous(targets, np.int32)),
        )
        launch("logits.compare_logits", rows, threads_for(width // 8), *tensors, results, width)
        kl, expected_loss, actual_loss, *tops = self.download(results)
        return LogitComparison(kl, expected_loss, actual_loss, *np.array(tops, np.int64))
