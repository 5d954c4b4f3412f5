"""Convolutions. A call takes NCHW, as in torch, and `forward` takes NHWC."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.backends import Backend, Packed, Tensor
from quantkit.backends.specs import ConvSpec, output_size
from quantkit.base.errors import InputError, check_count
from quantkit.graph.observers import notify_observers
from quantkit.nn.module import Layer, float_vector
from quantkit.nn.weighted import Weighted
from quantkit.quant import InputPlan, QTensor, Scheme
from quantkit.quant.matrices import Weight, scale_outputs
from quantkit.quant.number_formats import INT8

Sizes = int | tuple[int, ...]


def per_axis(what: str, sizes: Sizes, count: int, low: int = 1) -> tuple[int, ...]:
    """Expand one size for all axes, or one for each, to `count` validated sizes."""
    given = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,)
    if count % max(len(given), 1) or not given:
        raise InputError(f"{what} takes one number, or one for each axis, not {sizes!r}.")
    return tuple(check_count(what, size, low, 2**15) for size in given for _ in range(count // len(given)))


class Conv2d(Weighted, Layer):
    """`weight` is [out, in / groups, height, width]. `padding` may also be (top, bottom, left, right).

    `gain` multiplies each output channel before the bias, which folds in a batch norm without requantizing.
    """

    axes = 2

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        gain: Any = None,
        path: str = "",
    ) -> None:
        super().__init__(weight, bias, 2 + self.axes, path)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.gain = float_vector(gain)
        if self.gain is not None and self.gain.shape != (self.outputs,):
            raise InputError(f"A layer of {self.outputs} outputs cannot take a gain of shape {list(self.gain.shape)}.")
        self.window()
        if self.outputs % check_count("groups", groups):
            raise InputError(f"{groups} groups do not divide {self.outputs} outputs.")

    def window(self) -> tuple[Any, Any, Any]:
        """The stride, padding and dilation as those of a 2D convolution."""
        unused = 2 - self.axes
        return (
            (1,) * unused + per_axis("stride", self.stride, self.axes),
            (0, 0) * unused + per_axis("padding", self.padding, 2 * self.axes, low=0),
            (1,) * unused + per_axis("dilation", self.dilation, self.axes),
        )

    def scheme_for(self, scheme: Scheme) -> Scheme:
        return scheme.for_convolution(self.source.shape)

    @property
    def int8_input(self) -> InputPlan | None:
        """The plan, if it quantizes each input value alone, so that the layer before can do that instead."""
        plan, scheme = self.plan, self.source.scheme
        if scheme is None or plan.scale is None or plan.transforms or self.source.shape[1] == 1:
            return None
        return plan if scheme.format is INT8 and scheme.granularity != "block" else None

    def kernel(self) -> Weight:
        return self.load_weight()

    def pack(self, ops: Backend) -> Packed:
        kernel = self.kernel() if self.gain is None else scale_outputs(self.kernel(), self.gain)
        return ops.pack_conv(ConvSpec(kernel, self.bias, self.plan, *self.window(), self.groups, self.path))

    def output_shape(self, shape: Any) -> Any:
        kernel: Any = (1, *self.source.shape[2:])[-2:]
        return (shape[0], *output_size(shape, kernel, *self.window()), self.outputs)

    def forward(self, ops: Backend, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        notify_observers(ops, (self,), x)
        return ops.conv(x, self.packed(ops), activation, residual)

    def apply(self, ops: Backend, x: np.ndarray) -> np.ndarray:
        if x.ndim != 2 + self.axes:
            raise InputError(f"{type(self).__name__} takes {2 + self.axes} axes, not shape {list(x.shape)}.")
        images = (x if self.axes == 2 else x[:, :, None]).astype(np.float32, copy=False)
        y = ops.download(ops.to_nchw(self.forward(ops, ops.to_nhwc(ops.upload(images)))))
        return y if self.axes == 2 else y[:, :, 0]


class Conv1d(Conv2d):
    """`weight` is [out, in / groups, length]. `forward` works on images one row high: [batch, 1, length, channels]."""

    axes = 1

    def kernel(self) -> Weight:
        weight = self.load_weight()
        if not isinstance(weight, QTensor):
            return weight[:, :, None]
        rows, channels, length = weight.block_shape
        return replace(
            weight,
            codes=weight.codes[:, :, None],
            scales=weight.scales[:, :, None],
            zero_points=None if weight.zero_points is None else weight.zero_points[:, :, None],
            block_shape=(rows, channels, 1, length),
        )
