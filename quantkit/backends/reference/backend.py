"""The protocol's operations over NumPy arrays. A packed layer is simply its spec."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from quantkit.backends import specs
from quantkit.backends.checks import (
    check_groups,
    check_indices,
    check_key_counts,
    check_matrix,
    check_rank,
    check_shape,
    host_tensor,
    reshaped,
)
from quantkit.backends.protocol import LogitComparison, Sequences
from quantkit.backends.reference import floats, matmul
from quantkit.backends.reference.attention import attend
from quantkit.backends.reference.delta_net import delta_net
from quantkit.base.errors import InputError, check_choice, check_count

Spec = TypeVar("Spec")

# Overflow and NaN propagate to the output, where the metrics report them.
ignore_float_errors = np.errstate(all="ignore")


def _spans(sequences: Sequences, tokens: int) -> Iterator[slice]:
    offsets = sequences.offsets
    if offsets[0] != 0 or offsets[-1] != tokens or (np.diff(offsets) < 1).any():
        raise InputError(f"The sequences do not cover these {tokens} tokens.")
    return itertools.starmap(slice, itertools.pairwise(offsets))


def _check_norm(x: np.ndarray, layer: specs.NormSpec) -> None:
    if x.ndim < (2 if layer.kind == "group" else 1):
        raise InputError(f"Shape {list(x.shape)} has too few axes for a {layer.kind} norm.")
    layer.check_channels(x.shape[-1])


class ReferenceBackend:
    name = "reference"
    kernels = "numpy"
    device = "cpu"

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads

    def upload(self, array: np.ndarray) -> np.ndarray:
        return host_tensor(array)

    def download(self, x: np.ndarray) -> np.ndarray:
        return x

    def write(self, x: np.ndarray, array: np.ndarray) -> None:
        check_shape(array, x.shape)
        x[...] = array

    def record(self, step: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
        return step

    def _pack(self, spec: Spec) -> Spec:
        return spec

    pack_linear = pack_table = pack_conv = pack_norm = pack_attention = pack_delta_net = _pack

    @ignore_float_errors
    def linear(
        self, x: np.ndarray, layer: specs.LinearSpec, activation: str | None = None, residual: np.ndarray | None = None
    ) -> np.ndarray:
        check_matrix(x, layer.weight.shape[1])
        y = matmul.linear(x, layer, self.threads)
        if not layer.gated:
            return self._epilogue(y, activation, residual)
        if residual is not None:
            raise InputError("A gated layer takes no residual.")
        gate, up = np.split(y, 2, axis=1)
        return self._epilogue(gate, activation, None) * up

    def grouped_linear(
        self,
        x: np.ndarray,
        layers: Sequence[specs.LinearSpec],
        offsets: np.ndarray,
        rows: np.ndarray,
        activation: str | None = None,
    ) -> np.ndarray:
        check_groups(offsets, len(layers), len(rows))
        inputs = np.split(self.take_rows(x, rows), offsets[1:-1])
        parts = [self.linear(own, layer, activation) for own, layer in zip(inputs, layers, strict=True)]
        for part in parts:
            check_shape(part, (len(part), parts[0].shape[1]))
        return np.concatenate(parts)

    @ignore_float_errors
    def embed(self, ids: np.ndarray, table: specs.TableSpec) -> np.ndarray:
        check_indices(ids, table.weight.shape[0], "Token id")
        return np.ascontiguousarray(matmul.embed(ids, table))

    @ignore_float_errors
    def conv(
        self,
        x: np.ndarray,
        layer: specs.ConvSpec,
        activation: str | None = None,
        residual: np.ndarray | None = None,
        spend: bool = False,
    ) -> np.ndarray:
        return self._epilogue(matmul.conv(x, layer, self.threads), activation, residual)

    def conv_with_ranges(
        self,
        x: np.ndarray,
        layer: specs.ConvSpec,
        activation: str | None,
        residual: np.ndarray | None,
        in_place: bool,
        ranges: np.ndarray | None,
        output_plan: object = None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        return self.conv(x, layer, activation, residual), None

    def _epilogue(self, y: np.ndarray, activation: str | None, residual: np.ndarray | None) -> np.ndarray:
        if residual is not None:
            y = self.add(y, residual)
        return y if activation is None else self.activate(y, activation)

    @ignore_float_errors
    def norm(self, x: np.ndarray, layer: specs.NormSpec) -> np.ndarray:
        _check_norm(x, layer)
        return floats.norm(x, layer)

    @ignore_float_errors
    def group_norm_backward(
        self, x: np.ndarray, dy: np.ndarray, layer: specs.NormSpec
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        _check_norm(x, layer)
        check_shape(dy, x.shape)
        return floats.group_norm_backward(x, dy, layer)

    def new_cache(self, layer: specs.AttentionSpec, sequences: int, capacity: int) -> list[np.ndarray]:
        return list(np.zeros((sequences, 2, capacity, layer.kv_heads, layer.head_dim), np.float32))

    @ignore_float_errors
    def attention(
        self, qkv: np.ndarray, layer: specs.AttentionSpec, sequences: Sequences, cache: list[np.ndarray] | None = None
    ) -> np.ndarray:
        check_matrix(qkv, layer.input_width)
        check_shape(sequences.positions, qkv.shape[:1])
        check_key_counts(sequences.key_counts, sequences.count, cache is None and not (layer.causal or layer.window))
        key_counts = [None] * sequences.count if sequences.key_counts is None else sequences.key_counts.clip(1).tolist()
        if cache is not None:
            if len(cache) != sequences.count:
                raise InputError(f"This cache holds {len(cache)} sequences, not {sequences.count}.")
            if cache[0].shape[2:] != (layer.kv_heads, layer.head_dim):
                raise InputError("This cache was made for a layer with other heads.")
            check_indices(sequences.positions, cache[0].shape[1], "Position")
        return np.concatenate(
            [
                attend(
                    qkv[span],
                    sequences.positions[span],
                    layer,
                    None if cache is None else cache[index],
                    key_counts[index],
                )
                for index, span in enumerate(_spans(sequences, len(qkv)))
            ]
        )

    @ignore_float_errors
    def delta_net(
        self,
        x: np.ndarray,
        gates: np.ndarray,
        layer: specs.DeltaNetSpec,
        sequences: Sequences,
        state: np.ndarray | None = None,
    ) -> np.ndarray:
        check_matrix(x, layer.input_width)
        check_shape(gates, (len(x), 2 * layer.value_heads))
        check_shape(state, (sequences.count, layer.state_size))
        state = np.zeros((sequences.count, layer.state_size), np.float32) if state is None else state
        spans = zip(_spans(sequences, len(x)), state, strict=True)
        return np.concatenate([delta_net(x[span], gates[span], layer, own) for span, own in spans])

    @ignore_float_errors
    def pool_tokens(self, x: np.ndarray, sequences: Sequences, mode: str) -> np.ndarray:
        check_choice("A pooling", mode, specs.TOKEN_POOLINGS)
        return np.array([floats.TOKEN_POOLINGS[mode](x[span]) for span in _spans(sequences, len(x))], np.float32)

    @ignore_float_errors
    def pool_pixels(self, x: np.ndarray, spec: specs.PoolSpec) -> np.ndarray:
        return floats.pool_pixels(x, spec)

    @ignore_float_errors
    def activate(self, x: np.ndarray, activation: str) -> np.ndarray:
        check_choice("An activation", activation, specs.ACTIVATION_FUNCTIONS)
        return floats.ACTIVATIONS[activation](x)

    @ignore_float_errors
    def add(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        check_shape(b, a.shape)
        return a + b

    @ignore_float_errors
    def multiply(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        check_shape(b, a.shape)
        return a * b

    @ignore_float_errors
    def scale(self, x: np.ndarray, factor: float) -> np.ndarray:
        return x * np.float32(factor)

    def concat(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        for part in parts:
            check_shape(part, (len(parts[0]), part.shape[-1]))
        return np.concatenate(parts, axis=1)

    def take_rows(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        check_indices(rows, len(x), "Row")
        return x[rows]

    @ignore_float_errors
    def sum_rows(self, x: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        check_rank(x, 2)
        check_rank(rows, 2)
        check_shape(weights, rows.shape)
        return np.einsum("ij,ijk->ik", weights, self.take_rows(x, rows))

    def prepend_row(self, x: np.ndarray, row: np.ndarray) -> np.ndarray:
        check_shape(row, x.shape[-1:])
        samples = x.reshape(len(x), math.prod(x.shape[1:-1]), len(row))
        return np.insert(samples, 0, row, axis=1).reshape(-1, len(row))

    def reshape(self, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return reshaped(x, shape)

    def to_nhwc(self, x: np.ndarray) -> np.ndarray:
        check_rank(x, 4)
        return np.ascontiguousarray(x.transpose(0, 2, 3, 1))

    def to_nchw(self, x: np.ndarray) -> np.ndarray:
        check_rank(x, 4)
        return np.ascontiguousarray(x.transpose(0, 3, 1, 2))

    def argmax(self, x: np.ndarray) -> np.ndarray:
        check_rank(x, 2)
        check_count("The width of a row", x.shape[1])
        return x.argmax(axis=1).astype(np.int32)

    @ignore_float_errors
    def compare_logits(self, expected: np.ndarray, actual: np.ndarray, targets: np.ndarray) -> LogitComparison:
        check_shape(actual, expected.shape)
        check_shape(targets, expected.shape[:1])
        check_indices(targets, expected.shape[1], "Target")
        return floats.compare_logits(expected, actual, targets)
