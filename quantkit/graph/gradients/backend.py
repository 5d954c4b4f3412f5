"""A stand-in for a backend, which runs each operation on it and notes that operation's gradient rule on the tape."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from quantkit.backends import Backend, Cache, Packed, Sequences, Tensor
from quantkit.backends.specs import ConvSpec, LinearSpec, PoolSpec
from quantkit.base.errors import InputError
from quantkit.graph.gradients import rules
from quantkit.graph.gradients.attention import attention_gradient
from quantkit.graph.gradients.delta_net import delta_net_gradient
from quantkit.graph.gradients.tape import Tape, active_tape, recorded
from quantkit.quant.arrays import namespace
from quantkit.quant.matrices import effective_weight


@contextmanager
def recording(ops: Backend) -> Iterator[tuple[Backend, Tape]]:
    """A backend to run a model on, and the tape of what it ran. Quantization counts as having a slope of one."""
    token = active_tape.set(tape := Tape())
    try:
        yield cast(Backend, _recording_backend(cast(Any, ops))), tape
    finally:
        active_tape.reset(token)


@functools.cache
def _recording_backend(ops: Backend) -> _RecordingBackend:
    """There is one for each backend, since layers keep their packed weights by backend."""
    return _RecordingBackend(ops)


@dataclass(frozen=True, eq=False)
class _Layer:
    ops: Backend
    spec: Any
    packed: Packed

    @cached_property
    def floats(self) -> np.ndarray:
        weight = self.spec.weight
        return weight if isinstance(weight, np.ndarray) else effective_weight(weight, self.spec.plan, 1)

    @cached_property
    def transposed(self) -> Packed:
        """The matmul from outputs to inputs. A convolution's inputs are [kernel position, channel]."""
        matrix = np.moveaxis(self.floats, 1, -1).reshape(len(self.floats), -1)
        return self.ops.pack_linear(LinearSpec(np.ascontiguousarray(matrix.T)))


class _RecordingBackend:
    def __init__(self, ops: Backend) -> None:
        self._ops = ops
        self.name, self.kernels, self.threads, self.device = ops.name, ops.kernels, ops.threads, ops.device
        self.upload, self.download, self.argmax = ops.upload, ops.download, ops.argmax

    def __getattr__(self, operation: str) -> Callable[[Any], _Layer]:
        if not operation.startswith("pack_"):
            raise InputError(f"This model uses the backend's {operation}, which has no gradient.")
        return lambda spec: _Layer(self._ops, spec, getattr(self._ops, operation)(spec))

    def pack_linear(self, spec: LinearSpec) -> _Layer:
        return _Layer(self._ops, spec, self._ops.pack_linear(replace(spec, gated=False)))

    @property
    def _tape(self) -> Tape:
        tape = active_tape.get()
        assert tape is not None
        return tape

    def linear(self, x: Tensor, layer: _Layer, activation: str | None = None, residual: Tensor = None) -> Tensor:
        ops = self._ops
        y = ops.linear(x, layer.packed, None, residual)
        self._tape.record_layer(y, layer.spec.paths, x, residual, lambda dy: ops.linear(dy, layer.transposed))
        if not layer.spec.gated:
            return self.activate(y, activation)
        xp = namespace(y)
        gate, up = map(xp.ascontiguousarray, xp.split(y, 2, axis=1))
        activated = ops.activate(gate, activation) if activation else gate

        def rule(dy: Tensor) -> list[Tensor]:
            dgate = ops.multiply(ops.multiply(dy, up), rules.slope(ops, activation, gate, activated))
            return [ops.concat([dgate, ops.multiply(dy, activated)])]

        return recorded(ops.multiply(activated, up), [y], rule)

    def grouped_linear(
        self, x: Tensor, layers: Sequence[_Layer], offsets: np.ndarray, rows: Tensor, activation: str | None = None
    ) -> Tensor:
        inputs, xp, spans = self.take_rows(x, rows), namespace(x), list(itertools.pairwise(offsets.tolist()))
        own_rows = (self.take_rows(inputs, self.upload(np.arange(*span))) for span in spans)
        parts = [self.linear(own, layer, activation) for own, layer in zip(own_rows, layers, strict=True)]
        return recorded(xp.concatenate(parts), parts, lambda dy: xp.split(dy, offsets[1:-1].tolist()))

    def embed(self, ids: Tensor, table: _Layer) -> Tensor:
        return self._tape.record_layer(
            self._ops.embed(ids, table.packed), (table.spec.path,), ids, None, lambda _: None
        )

    def conv(
        self, x: Tensor, layer: _Layer, activation: str | None = None, residual: Tensor = None, spend: bool = False
    ) -> Tensor:
        spec: ConvSpec = layer.spec

        def rule(dy: Tensor) -> Tensor:
            rows = dy.reshape(-1, dy.shape[-1])
            if spec.groups == 1:
                return rules.from_patches(self._ops.linear(rows, layer.transposed), x.shape, spec)
            return rules.from_patches(rules.grouped_patches(rows, layer.floats, spec.groups), x.shape, spec)

        y = self._ops.conv(x, layer.packed, None, residual)
        return self.activate(self._tape.record_layer(y, (spec.path,), x, residual, rule), activation)

    def conv_with_ranges(
        self, x: Tensor, layer: _Layer, activation: str | None, residual: Tensor, *_: Any
    ) -> tuple[Tensor, None]:
        return self.conv(x, layer, activation, residual), None

    def norm(self, x: Tensor, layer: _Layer) -> Tensor:
        tape = self._tape

        def rule(dy: Tensor) -> list[Tensor]:
            if layer.spec.kind != "group":
                return [rules.norm_gradient(dy, x, layer.spec)]
            dx, dweight, dbias = self._ops.group_norm_backward(x, dy, layer.packed)
            tape.norms.append((dweight, dbias))
            return [dx]

        return recorded(self._ops.norm(x, layer.packed), [x], rule)

    def attention(self, qkv: Tensor, layer: _Layer, sequences: Sequences, cache: Cache = None) -> Tensor:
        assert cache is None
        y = self._ops.attention(qkv, layer.packed, sequences)
        return recorded(y, [qkv], lambda dy: [attention_gradient(self._ops, dy, y, qkv, layer.spec, sequences)])

    def delta_net(self, x: Tensor, gates: Tensor, layer: _Layer, sequences: Sequences, state: Cache = None) -> Tensor:
        assert state is None
        y = self._ops.delta_net(x, gates, layer.packed, sequences)
        return recorded(y, [x, gates], lambda dy: delta_net_gradient(self._ops, dy, x, gates, layer.spec, sequences))

    def pool_tokens(self, x: Tensor, sequences: Sequences, mode: str) -> Tensor:
        y, offsets = self._ops.pool_tokens(x, sequences, mode), self.download(sequences.offsets)
        return recorded(y, [x], lambda dy: [rules.token_pooling_gradient(dy, x, offsets, mode)])

    def pool_pixels(self, x: Tensor, spec: PoolSpec) -> Tensor:
        y = self._ops.pool_pixels(x, spec)
        return recorded(y, [x], lambda dy: [rules.pixel_pooling_gradient(dy, y, x, spec)])

    def activate(self, x: Tensor, activation: str | None) -> Tensor:
        if activation is None:
            return x
        y = self._ops.activate(x, activation)
        return recorded(y, [x], lambda dy: [dy * rules.slope(self._ops, activation, x, y)])

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return recorded(self._ops.add(a, b), [a, b], lambda dy: [dy, dy])

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return recorded(self._ops.multiply(a, b), [a, b], lambda dy: [dy * b, dy * a])

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return recorded(self._ops.scale(x, factor), [x], lambda dy: [self._ops.scale(dy, factor)])

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        ends = list(itertools.accumulate(part.shape[1] for part in parts[:-1]))
        return recorded(self._ops.concat(parts), parts, lambda dy: namespace(dy).split(dy, ends, axis=1))

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return recorded(self._ops.take_rows(x, rows), [x], lambda dy: [rules.added_rows(dy, self.download(rows), x)])

    def sum_rows(self, x: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        def rule(dy: Tensor) -> list[Tensor]:
            dx = rules.added_rows(weights[..., None] * dy[:, None], self.download(rows), x)
            return [dx, (x[rows] * dy[:, None]).sum(axis=2)]

        return recorded(self._ops.sum_rows(x, rows, weights), [x, weights], rule)

    def prepend_row(self, x: Tensor, row: Tensor) -> Tensor:
        def rule(dy: Tensor) -> list[Tensor]:
            by_sample = dy.reshape(len(x), -1, len(row))
            return [by_sample[:, 1:], by_sample[:, 0].sum(axis=0)]

        return recorded(self._ops.prepend_row(x, row), [x, row], rule)

    def reshape(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return recorded(self._ops.reshape(x, shape), [x], lambda dy: [dy])

    def to_nhwc(self, x: Tensor) -> Tensor:
        return recorded(self._ops.to_nhwc(x), [x], lambda dy: [self._ops.to_nchw(dy)])

    def to_nchw(self, x: Tensor) -> Tensor:
        return recorded(self._ops.to_nchw(x), [x], lambda dy: [self._ops.to_nhwc(dy)])
