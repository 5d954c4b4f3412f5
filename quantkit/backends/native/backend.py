"""The protocol's operations, each one call into the extension. Tensors are NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from quantkit.backends import specs
from quantkit.backends.checks import check_shape, host_tensor, reshaped
from quantkit.backends.native import images, layers
from quantkit.backends.native.layers import extension
from quantkit.backends.protocol import Cache, Int8Images, LogitComparison, Packed, Sequences, Tensor
from quantkit.base.errors import check_choice
from quantkit.quant import InputPlan

Images = np.ndarray | Int8Images


class NativeBackend:
    name = "native"
    device = "cpu"

    def __init__(self, threads: int, kernels: str) -> None:
        self.threads = threads
        self.kernels = kernels
        self._engine = extension.Engine(kernels, threads)

    def upload(self, array: np.ndarray) -> np.ndarray:
        return host_tensor(array)

    def download(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(x)

    def write(self, x: np.ndarray, array: np.ndarray) -> None:
        check_shape(array, x.shape)
        x[...] = array

    def record(self, step: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
        recording, result = extension.record(step)

        def replay() -> np.ndarray:
            recording.replay()
            return result

        return replay

    def pack_linear(self, spec: specs.LinearSpec) -> Packed:
        weights, plan = layers.weights(spec.weight), layers.input_plan(spec.plan, spec.shared_blocks)
        return extension.Matrix(self._engine, weights, layers.contiguous(spec.bias), plan, spec.gated)

    def linear(
        self, x: np.ndarray, layer: Packed, activation: str | None = None, residual: np.ndarray | None = None
    ) -> np.ndarray:
        return self._engine.linear(x, layer, layers.activation(activation), residual)

    def grouped_linear(
        self,
        x: np.ndarray,
        matrices: Sequence[Packed],
        offsets: np.ndarray,
        rows: np.ndarray,
        activation: str | None = None,
    ) -> np.ndarray:
        return self._engine.grouped_linear(x, matrices, offsets.astype(np.int32), rows, layers.activation(activation))

    def pack_experts(self, spec: specs.ExpertsSpec) -> Packed:
        settings = layers.activation(spec.activation), spec.top_k, bool(spec.normalize), list(map(float, spec.scales))
        return extension.Experts(spec.gate_ups, spec.downs, *settings)

    def experts(self, x: np.ndarray, logits: np.ndarray, layer: Packed) -> np.ndarray:
        return self._engine.experts(x, logits, layer)

    def cross_attention(
        self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, key_offsets: np.ndarray, scale: float
    ) -> np.ndarray:
        return self._engine.cross_attention(queries, keys, values, key_offsets, scale)

    def pack_table(self, spec: specs.TableSpec) -> Packed:
        return extension.Table(layers.weights(spec.weight), layers.transforms(spec.plan))

    def embed(self, ids: np.ndarray, table: Packed) -> np.ndarray:
        return self._engine.embed(ids, table)

    def pack_conv(self, spec: specs.ConvSpec) -> Packed:
        return images.convolution(self._engine, spec)

    def conv(
        self,
        x: np.ndarray,
        layer: Packed,
        activation: str | None = None,
        residual: np.ndarray | None = None,
        spend: bool = False,
    ) -> np.ndarray:
        return self.conv_with_ranges(x, layer, activation, residual, spend, None)[0]

    def conv_with_ranges(
        self,
        x: Images,
        layer: Packed,
        activation: str | None,
        residual: Images | None,
        in_place: bool,
        ranges: np.ndarray | None,
        output_plan: InputPlan | None = None,
    ) -> tuple[Tensor, np.ndarray | None]:
        function = layers.activation(activation)
        if isinstance(layer, extension.Depthwise):
            return layer.run(self._engine, images.operand(x)[0], function, images.operand(residual)[0]), None
        values = images.operand(x, layer.takes_int8)[0]
        added, added_plan = images.operand(residual, layer.has_int8_epilogue(function))
        wanted = output_plan and images.static_plan(output_plan)
        y, ranges = layer.run(self._engine, values, ranges, function, added, in_place, added_plan, wanted)
        return (Int8Images(y, output_plan) if output_plan and y.dtype == np.int8 else y), ranges

    def pack_norm(self, spec: specs.NormSpec) -> Packed:
        return images.group_norm(spec) if spec.kind == "group" else layers.row_norm(spec)

    def norm(self, x: np.ndarray, layer: Packed) -> np.ndarray:
        if isinstance(layer, extension.GroupNorm):
            return self._engine.group_norm(x, layer)
        return self._engine.norm(x, layer)

    def group_norm_backward(
        self, x: np.ndarray, dy: np.ndarray, layer: Packed
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._engine.group_norm_backward(x, dy, layer)

    def pack_attention(self, spec: specs.AttentionSpec) -> Packed:
        return layers.attention(spec)

    def new_cache(self, layer: Packed, sequences: int, capacity: int) -> Cache:
        return extension.KvCache(self._engine, layer, sequences, capacity)

    def attention(self, qkv: np.ndarray, layer: Packed, sequences: Sequences, cache: Cache | None = None) -> np.ndarray:
        return self._engine.attention(qkv, layer, sequences.offsets, sequences.positions, cache, sequences.key_counts)

    def pack_delta_net(self, spec: specs.DeltaNetSpec) -> Packed:
        arrays = map(layers.contiguous, (spec.conv, spec.decay_rates, spec.dt_bias))
        sizes = spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim
        return extension.DeltaNet(*sizes, *arrays, layers.row_norm(spec.norm))

    def delta_net(
        self, x: np.ndarray, gates: np.ndarray, layer: Packed, sequences: Sequences, state: Cache = None
    ) -> np.ndarray:
        return self._engine.delta_net(x, gates, layer, sequences.offsets, state)

    def pool_tokens(self, x: np.ndarray, sequences: Sequences, mode: str) -> np.ndarray:
        check_choice("A pooling", mode, specs.TOKEN_POOLINGS)
        return self._engine.pool_tokens(x, sequences.offsets, extension.TokenPooling[mode])

    def pool_pixels(self, x: Images, spec: specs.PoolSpec) -> Tensor:
        if isinstance(x, Int8Images):
            return Int8Images(self.pool_pixels(x.codes, spec), x.plan)
        return self._engine.pool_pixels(x, images.pooling_window(spec, x.shape), spec.kind == "max")

    def activate(self, x: np.ndarray, activation: str) -> np.ndarray:
        return self._engine.activate(x, layers.activation(activation))

    def add(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self._engine.add(a, b)

    def multiply(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self._engine.multiply(a, b)

    def scale(self, x: np.ndarray, factor: float) -> np.ndarray:
        return self._engine.scale(x, float(factor))

    def concat(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return self._engine.concat(parts)

    def take_rows(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._engine.take_rows(x, rows)

    def sum_rows(self, x: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._engine.sum_rows(x, rows, weights)

    def prepend_row(self, x: np.ndarray, row: np.ndarray) -> np.ndarray:
        return self._engine.prepend_row(x, row)

    def reshape(self, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return reshaped(x, shape)

    def to_nhwc(self, x: np.ndarray) -> np.ndarray:
        return self._engine.to_nhwc(x)

    def to_nchw(self, x: np.ndarray) -> np.ndarray:
        return self._engine.to_nchw(x)

    def argmax(self, x: np.ndarray) -> np.ndarray:
        return self._engine.argmax(x)

    def compare_logits(self, expected: np.ndarray, actual: np.ndarray, targets: np.ndarray) -> LogitComparison:
        return LogitComparison(*self._engine.compare_logits(expected, actual, targets))
