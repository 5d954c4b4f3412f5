"""Norms over the last axis, and over groups of channels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from quantkit.backends import Backend, Packed, Tensor, get_backend
from quantkit.backends.specs import NormSpec
from quantkit.base.errors import InputError
from quantkit.nn.module import Layer, float_vector, real_array


class LayerNorm(Layer):
    kind = "layer"

    def __init__(self, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, path: str = "") -> None:
        self.weight, self.bias, self.eps, self.path = float_vector(weight), float_vector(bias), eps, path
        self.spec()

    def spec(self) -> NormSpec:
        return NormSpec(self.kind, self.weight, self.bias, self.eps, path=self.path)

    def pack(self, ops: Backend) -> Packed:
        return ops.pack_norm(self.spec())

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        return ops.norm(x, self.packed(ops))


class RMSNorm(LayerNorm):
    kind = "rms"

    def __init__(self, weight: Any = None, eps: float = 1e-6, *, path: str = "") -> None:
        super().__init__(weight, None, eps, path=path)


class L2Norm(LayerNorm):
    """Scales each row to unit length."""

    kind = "l2"

    def __init__(self, eps: float = 1e-12) -> None:
        super().__init__(None, None, eps)


class GroupNorm(Layer):
    """GroupNorm. A call takes [batch, channels, any further axes], and `forward` takes the channels last."""

    def __init__(
        self,
        num_groups: int,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        trainable: bool = False,
        *,
        path: str = "",
    ) -> None:
        self.num_groups, self.weight, self.bias = num_groups, float_vector(weight), float_vector(bias)
        self.eps, self.trainable, self.path = eps, trainable, path
        self.spec()

    def spec(self) -> NormSpec:
        return NormSpec("group", self.weight, self.bias, self.eps, self.num_groups, self.path)

    def pack(self, ops: Backend) -> Packed:
        return ops.pack_norm(self.spec())

    def forward(self, ops: Backend, x: Tensor) -> Tensor:
        return ops.norm(x, self.packed(ops))

    def apply(self, ops: Backend, x: np.ndarray) -> np.ndarray:
        return _channels_first(ops, self.forward(ops, self._channels_last(ops, x)), x.shape)

    def vjp(
        self, x: Any, *, backend: str | Backend = "auto", threads: int | None = None
    ) -> tuple[np.ndarray, Callable[[Any], tuple[np.ndarray, dict[str, np.ndarray]]]]:
        """Return the output and a backward function from dy to dx and, if trainable, the parameters' gradients."""
        from quantkit.graph.gradients.backend import recording

        ops, given = get_backend(backend, threads), real_array(x).copy()
        inputs = self._channels_last(ops, given)
        with recording(ops) as (recorder, tape):
            tape.watch(inputs)
            y = self.forward(recorder, inputs)

        def backward(dy: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
            if np.shape(dy) != given.shape:
                raise InputError(f"The gradient must be of shape {list(given.shape)}, not {list(np.shape(dy))}.")
            (dx,) = tape.backward([(y, self._channels_last(ops, real_array(dy)))], [inputs])
            pairs = zip(("weight", "bias"), tape.norms[0], strict=True) if self.trainable else ()
            grads = {name: ops.download(grad) for name, grad in pairs if getattr(self, name) is not None}
            return _channels_first(ops, dx, given.shape), grads

        return _channels_first(ops, y, given.shape), backward

    def _channels_last(self, ops: Backend, x: np.ndarray) -> Tensor:
        if x.ndim < 2 or 0 in x.shape[1:]:
            raise InputError(f"GroupNorm takes [batch, channels, any further axes], none empty, not {list(x.shape)}.")
        self.spec().check_channels(x.shape[1])
        return ops.to_nhwc(
            ops.upload(x.astype(np.float32, copy=False).reshape(*x.shape[:2], 1, math.prod(x.shape[2:])))
        )


def _channels_first(ops: Backend, x: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    return ops.download(ops.to_nchw(x)).reshape(shape)
