"""Primitives: tensor operations that need no kernel of ours, each defined once over NumPy or CuPy arrays.

A forward pass calls one as `primitives.softmax(ops, x, axis=-1)`. Each class has the operation, its result's shape, its
gradient and its ONNX form. Their nodes have ONNX's capitalized names, such as `Add`. The backend's, such as `add`, are
in lower case.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from quantkit.backends import Backend, Tensor
from quantkit.backends.checks import check_indices
from quantkit.backends.protocol import decoding_kernels
from quantkit.base.errors import InputError
from quantkit.execution.blas import single_threaded
from quantkit.graph.gradients.tape import Tape, active_tape
from quantkit.graph.ir import Value
from quantkit.graph.sizes import Dim, Shape, same_size
from quantkit.graph.tracer import Tracer
from quantkit.quant.arrays import namespace

Array = Any  # a NumPy or CuPy array; `xp` is its module
Emit = Any  # adds an ONNX node and gives its output's name: emit("Add", a, b)

PRIMITIVES: dict[str, Primitive] = {}


class Primitive:
    """A subclass defines these four methods. `arguments` are those of the call, tensors first.

    - `compute(xp, *arguments)` is the result.
    - `shape(*arguments)` is its shape, from Values in place of the tensors.
    - `gradient(xp, dy, y, *arguments)` has the gradient of each leading float tensor, given that of the result `y`.
    - `onnx(emit, *arguments)` is the result's name, from names in place of the tensors.
    """

    compute: Callable[..., Any]
    shape: Callable[..., Shape]
    gradient: Callable[..., Sequence[Array]]
    onnx: Callable[..., Any]
    outputs = 1  # all of one shape

    def __init__(self, name: str) -> None:
        self.name = name
        PRIMITIVES[name] = self

    def __call__(self, ops: Backend, *arguments: Any, **named: Any) -> Tensor:
        if isinstance(ops, Tracer):
            given = self._bound(arguments, named)
            results = ops.add_node(self.name, [self.shape(*given.values())] * self.outputs, given)
        else:
            results = self._run(arguments, named)
            if tape := active_tape.get():
                self._record(tape, results, list(self._bound(arguments, named).values()))
        return results[0] if self.outputs == 1 else results

    def _bound(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        bound = inspect.signature(self.compute).bind(None, *arguments, **named)
        bound.apply_defaults()
        return dict(list(bound.arguments.items())[1:])

    def _record(self, tape: Tape, results: tuple[Tensor, ...], arguments: list[Any]) -> None:
        y, inputs = results[0] if self.outputs == 1 else results, arguments[0] if self is concatenate else arguments
        tape.record(results[0], inputs, lambda dy: self.gradient(namespace(dy), dy, y, *arguments))

    def _run(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Tensor, ...]:
        first = next(argument for argument in arguments if not isinstance(argument, float | int))
        xp = namespace(first[0] if isinstance(first, tuple | list) else first)
        try:
            with np.errstate(all="ignore"):
                result = self.compute(xp, *arguments, **named)
        except (ValueError, IndexError) as error:
            raise InputError(f"{self.name}: {error}") from None
        return tuple(xp.asarray(array, order="C") for array in (result if self.outputs > 1 else [result]))


def _broadcast_shape(*shapes: Shape) -> Shape:
    def joined(sizes: tuple[Dim, ...]) -> Dim:
        wide = [size for size in sizes if not same_size(size, 1)]
        return next((size for size in wide if isinstance(size, int)), wide[0] if wide else 1)

    return tuple(map(joined, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))[::-1]


def _summed_to(gradient: Array, operand: Array) -> Array:
    """The gradient of an operand that was broadcast."""
    shape = getattr(operand, "shape", ())
    gradient = gradient.sum(axis=tuple(range(gradient.ndim - len(shape))))
    return gradient.sum(axis=tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def _along(axis: int, rank: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (axis % rank) + (index,)


class Unary(Primitive):
    """A function of each element. `derivative(xp, x, y)` is dy/dx."""

    def __init__(self, name: str, function: Callable[..., Array], derivative: Callable[..., Array]) -> None:
        super().__init__(name)
        self._function, self._derivative = function, derivative

    def compute(self, xp: Any, x: Array) -> Array:
        return self._function(xp, x)

    def shape(self, x: Value) -> Shape:
        return x.shape

    def gradient(self, xp: Any, dy: Array, y: Array, x: Array) -> list[Array]:
        return [dy * self._derivative(xp, x, y)]

    def onnx(self, emit: Emit, x: str) -> str:
        return emit(self.name, x)


class Binary(Primitive):
    """A ufunc of two operands that broadcast. One may be a Python float. `partials(a, b, y)` are dy/da and dy/db."""

    def __init__(self, name: str, ufunc: str, partials: Callable[..., tuple[Array, Array]]) -> None:
        super().__init__(name)
        self._ufunc, self._partials = ufunc, partials

    def compute(self, xp: Any, a: Array, b: Array) -> Array:
        return getattr(xp, self._ufunc)(a, b, dtype=xp.float32)

    def shape(self, a: Value | float, b: Value | float) -> Shape:
        return _broadcast_shape(*(operand.shape for operand in (a, b) if isinstance(operand, Value)))

    def gradient(self, xp: Any, dy: Array, y: Array, a: Array, b: Array) -> list[Array]:
        return [_summed_to(dy * partial, x) for partial, x in zip(self._partials(a, b, y), (a, b), strict=True)]

    def onnx(self, emit: Emit, a: str | float, b: str | float) -> str:
        return emit(self.name, *(operand if isinstance(operand, str) else float(operand) for operand in (a, b)))


class Reduction(Primitive):
    """Over one axis, which stays with size 1. `derivative(x, y, axis)` is dy/dx."""

    def __init__(self, name: str, method: str, derivative: Callable[..., Array]) -> None:
        super().__init__(name)
        self._method, self._derivative = method, derivative

    def compute(self, xp: Any, x: Array, axis: int = -1) -> Array:
        return getattr(xp, self._method)(x, axis=axis, keepdims=True)

    def shape(self, x: Value, axis: int) -> Shape:
        return _with_size(x.shape, axis, 1)

    def gradient(self, xp: Any, dy: Array, y: Array, x: Array, axis: int) -> list[Array]:
        return [xp.broadcast_to(dy * self._derivative(x, y, axis), x.shape)]

    def onnx(self, emit: Emit, x: str, axis: int) -> str:
        return emit(self.name, x, [axis])


class CumSum(Primitive):
    def compute(self, xp: Any, x: Array, axis: int = -1) -> Array:
        return xp.cumsum(x, axis=axis)

    def shape(self, x: Value, axis: int) -> Shape:
        return x.shape

    def gradient(self, xp: Any, dy: Array, y: Array, x: Array, axis: int) -> list[Array]:
        return [xp.flip(xp.cumsum(xp.flip(dy, axis), axis=axis), axis)]

    def onnx(self, emit: Emit, x: str, axis: int) -> str:
        return emit("CumSum", x, axis)


class Softmax(Primitive):
    def compute(self, xp: Any, x: Array, axis: int = -1) -> Array:
        weights = xp.exp(x - x.max(axis=axis, keepdims=True))
        return weights / weights.sum(axis=axis, keepdims=True)

    def shape(self, x: Value, axis: int) -> Shape:
        return x.shape

    def gradient(self, xp: Any, dy: Array, y: Array, x: Array, axis: int) -> list[Array]:
        return [y * (dy - (dy * y).sum(axis=axis, keepdims=True))]

    def onnx(self, emit: Emit, x: str, axis: int) -> str:
        return emit("Softmax", x, axis=axis)


class TopK(Primitive):
    """The `k` largest values along the last axis, largest first, and their indices. The first of equal values wins."""

    outputs = 2

    def compute(self, xp: Any, x: Array, k: int) -> tuple[Array, Array]:
        if not 0 < k <= x.shape[-1]:
            raise ValueError(f"k must be from 1 to {x.shape[-1]}, not {k}.")
        indices = xp.argsort(-x, axis=-1, kind="stable")[..., :k]
        return xp.take_along_axis(x, indices, -1), indices.astype(xp.int32)

    def shape(self, x: Value, k: int) -> Shape:
        return _with_size(x.shape, -1, k)

    def gradient(self, xp: Any, dy: Array, y: tuple[Array, Array], x: Array, k: int) -> list[Array]:
        chosen = y[1][..., None] == xp.arange(x.shape[-1])
        return [(dy[..., None] * chosen).sum(axis=-2)]

    def onnx(self, emit: Emit, x: str, k: int) -> list[str]:
        return emit.several("TopK", x, [k])


class MatMul(Primitive):
    """The float matmul of two activations, over their last two axes. Any axes before those broadcast."""

    def compute(self, xp: Any, a: Array, b: Array) -> Array:
        if min(a.ndim, b.ndim) < 2:
            raise ValueError("each operand needs at least two axes.")
        with single_threaded():  # a threaded BLAS splits sums, and so changes the result with the number of threads
            return a @ b

    def shape(self, a: Value, b: Value) -> Shape:
        return (*_broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])

    def gradient(self, xp: Any, dy: Array, y: Array, a: Array, b: Array) -> list[Array]:
        da, db = self.compute(xp, dy, b.swapaxes(-1, -2)), self.compute(xp, a.swapaxes(-1, -2), dy)
        return [_summed_to(da, a), _summed_to(db, b)]

    def onnx(self, emit: Emit, a: str, b: str) -> str:
        return emit("MatMul", a, b)


class Transpose(Primitive):
    def compute(self, xp: Any, x: Array, axes: tuple[int, ...]) -> Array:
        return x.transpose(axes)

    def shape(self, x: Value, axes: tuple[int, ...]) -> Shape:
        return tuple(x.shape[axis] for axis in axes)

    def gradient(self, xp: Any, dy: Array, y: Array, x: Array, axes: tuple[int, ...]) -> list[Array]:
        return [dy.transpose(np.argsort([axis % len(axes) for axis in axes]).tolist())]

    def onnx(self, emit: Emit, x: str, axes: tuple[int, ...]) -> str:
        return emit("Transpose", x, perm=tuple(axis % len(axes) for axis in axes))


class Slice(Primitive):
    """`length` elements along an axis, from `start` on."""

    def compute(self, xp: Any, x: Array, start: int, length: int, axis: int = -1) -> Array:
        if not 0 <= start <= start + length <= x.shape[axis]:
            raise ValueError(f"{length} elements from {start} on do not fit an axis of {x.shape[axis]}.")
        return x[_along(axis, x.ndim, slice(start, start + length))]

    def shape(self, x: Value, start: Dim, length: Dim, axis: int) -> Shape:
        return _with_size(x.shape, axis, length)

    def gradient(self, xp: Any, dy: Array, y: Array, x: Array, start: int, length: int, axis: int) -> list[Array]:
        return [pad.compute(xp, dy, start, x.shape[axis] - start - length, axis)]

    def onnx(self, emit: Emit, x: str, start: int, length: int, axis: int) -> str:
        return emit("Slice", x, [start], [start + length], [axis])


class Pad(Primitive):
    """With so many zeros before and after along an axis."""

    def compute(self, xp: Any, x: Array, before: int, after: int, axis: int = -1) -> Array:
        widths = [(0, 0)] * x.ndim
        widths[axis] = (before, after)
        return xp.pad(x, widths)

    def shape(self, x: Value, before: Dim, after: Dim, axis: int) -> Shape:
        return _with_size(x.shape, axis, x.shape[axis] + before + after)

    def gradient(self, xp: Any, dy: Array, y: Array, x: Array, before: int, after: int, axis: int) -> list[Array]:
        return [narrow.compute(xp, dy, before, x.shape[axis], axis)]

    def onnx(self, emit: Emit, x: str, before: int, after: int, axis: int) -> str:
        return emit("Pad", x, [before, after], "", [axis])


class Concat(Primitive):
    def compute(self, xp: Any, parts: Sequence[Array], axis: int = -1) -> Array:
        return xp.concatenate(parts, axis=axis)

    def shape(self, parts: Sequence[Value], axis: int) -> Shape:
        return _with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))

    def gradient(self, xp: Any, dy: Array, y: Array, parts: Sequence[Array], axis: int) -> list[Array]:
        return xp.split(dy, np.cumsum([part.shape[axis] for part in parts[:-1]], dtype=int).tolist(), axis=axis)

    def onnx(self, emit: Emit, parts: Sequence[str], axis: int) -> str:
        return emit("Concat", *parts, axis=axis)


class Gather(Primitive):
    """The entries along an axis that `indices` name. The indices' axes take that axis's place."""

    def compute(self, xp: Any, x: Array, indices: Array, axis: int = 0) -> Array:
        check_indices(indices, x.shape[axis], "Index")
        return xp.take(x, indices, axis=axis)

    def shape(self, x: Value, indices: Value, axis: int) -> Shape:
        axis %= len(x.shape)
        return (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])

    def gradient(self, xp: Any, dy: Array, y: Array, x: Array, indices: Array, axis: int) -> list[Array]:
        dx = xp.zeros_like(x)
        xp.add.at(dx, _along(axis, x.ndim, indices), dy)
        return [dx]

    def onnx(self, emit: Emit, x: str, indices: str, axis: int) -> str:
        return emit("Gather", x, indices, axis=axis)


class Attention(Primitive):
    """Softmax attention with separate queries, keys and values, each [tokens, heads, head size], as in cross-attention.

    The offsets are those of two `Sequences` of one count. Each sequence's queries see all of its own keys.
    """

    def __call__(self, ops: Backend, *arguments: Any, **named: Any) -> Tensor:
        if not isinstance(ops, Tracer) and not active_tape.get() and (kernels := decoding_kernels(ops)):
            q, k, v, query_offsets, key_offsets, scale = self._bound(arguments, named).values() if named else arguments
            if len(q) == len(query_offsets) - 1 and k.shape == v.shape:
                return kernels.cross_attention(q, k, v, key_offsets, scale)
        return super().__call__(ops, *arguments, **named)

    def compute(
        self, xp: Any, q: Array, k: Array, v: Array, query_offsets: Array, key_offsets: Array, scale: float
    ) -> Array:
        sequences = self._sequences(xp, q, k, v, query_offsets, key_offsets, scale)
        return xp.concatenate([matmul.compute(xp, weights, values).swapaxes(0, 1) for *_, values, weights in sequences])

    def shape(self, q: Value, k: Value, v: Value, *rest: Any) -> Shape:
        return (*q.shape[:2], v.shape[2])

    def gradient(self, xp: Any, dy: Array, y: Array, *arguments: Any) -> list[Array]:
        parts = []
        for rows, q, k, v, weights in self._sequences(xp, *arguments):
            dweights, dv = matmul.gradient(xp, dy[rows].swapaxes(0, 1), None, weights, v)
            dscores = softmax.gradient(xp, dweights, weights, None, -1)[0] * arguments[-1]
            dq, dk = matmul.gradient(xp, dscores, None, q, k.swapaxes(1, 2))
            parts.append([dq.swapaxes(0, 1), dk.transpose(2, 0, 1), dv.swapaxes(0, 1)])
        return [xp.concatenate(gradients) for gradients in zip(*parts, strict=True)]

    def _sequences(
        self, xp: Any, q: Array, k: Array, v: Array, query_offsets: Array, key_offsets: Array, scale: float
    ) -> Iterator[tuple[slice, Array, Array, Array, Array]]:
        """Each sequence's query rows, and with the heads first, its queries, keys, values and attention weights."""
        spans = []
        for x, offsets in ((q, query_offsets.tolist()), (k, key_offsets.tolist())):
            if x.ndim != 3 or offsets[0] != 0 or offsets[-1] != len(x) or len(k) != len(v):
                raise ValueError(f"the offsets do not cover a tensor of shape {list(x.shape)}.")
            spans.append(itertools.starmap(slice, itertools.pairwise(offsets)))
        for rows, seen in zip(*spans, strict=True):
            queries, keys, values = (x.swapaxes(0, 1) for x in (q[rows], k[seen], v[seen]))
            scores = matmul.compute(xp, queries, keys.swapaxes(1, 2)) * np.float32(scale)
            yield rows, queries, keys, values, softmax.compute(xp, scores)

    def onnx(self, emit: Emit, q: str, k: str, v: str, query_offsets: str, key_offsets: str, scale: float) -> str:
        def sequence_of_each_row(x: str, offsets: str) -> str:
            rows = emit("Unsqueeze", emit("Range", 0, emit("Gather", emit("Shape", x), 0), 1), [1])
            return emit("ReduceSum", emit("Where", emit("GreaterOrEqual", rows, offsets), 1, 0), [1])

        keys = emit("Transpose", sequence_of_each_row(k, key_offsets))
        visible = emit("Equal", sequence_of_each_row(q, query_offsets), keys)
        scores = emit("MatMul", emit("Transpose", q, perm=(1, 0, 2)), emit("Transpose", k, perm=(1, 2, 0)))
        weights = emit("Softmax", emit("Where", visible, emit("Mul", scores, float(scale)), -np.inf))
        return emit("Transpose", emit("MatMul", weights, emit("Transpose", v, perm=(1, 0, 2))), perm=(1, 0, 2))


exp = Unary("Exp", lambda xp, x: xp.exp(x), lambda xp, x, y: y)
log = Unary("Log", lambda xp, x: xp.log(x), lambda xp, x, y: 1 / x)
sqrt = Unary("Sqrt", lambda xp, x: xp.sqrt(x), lambda xp, x, y: 0.5 / y)
softplus = Unary("Softplus", lambda xp, x: xp.logaddexp(x, np.float32(0)), lambda xp, x, y: xp.exp(x - y))
add = Binary("Add", "add", lambda a, b, y: (1, 1))
subtract = Binary("Sub", "subtract", lambda a, b, y: (1, -1))
multiply = Binary("Mul", "multiply", lambda a, b, y: (b, a))
divide = Binary("Div", "divide", lambda a, b, y: (1 / b, -y / b))
maximum = Binary("Max", "maximum", lambda a, b, y: (y == a, y != a))
minimum = Binary("Min", "minimum", lambda a, b, y: (y == a, y != a))
reduce_sum = Reduction("ReduceSum", "sum", lambda x, y, axis: 1)
reduce_mean = Reduction("ReduceMean", "mean", lambda x, y, axis: 1 / x.shape[axis])
reduce_max = Reduction("ReduceMax", "max", lambda x, y, axis: (x == y) / (x == y).sum(axis=axis, keepdims=True))
cumsum = CumSum("CumSum")
softmax = Softmax("Softmax")
top_k = TopK("TopK")
matmul = MatMul("MatMul")
transpose = Transpose("Transpose")
narrow = Slice("Slice")
pad = Pad("Pad")
concatenate = Concat("Concat")
gather = Gather("Gather")
attention = Attention("Attention")


def split(ops: Backend, x: Tensor, sizes: Sequence[int], axis: int = -1) -> list[Tensor]:
    """Consecutive parts of those sizes along an axis."""
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(ops, x, start, size, axis) for start, size in zip(starts, sizes, strict=False)]
