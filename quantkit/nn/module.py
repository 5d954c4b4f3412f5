"""A tree of layers. A module never changes once it is built, so trees can share their parts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from quantkit.backends import Backend, Packed, Tensor, get_backend
from quantkit.base.errors import InputError
from quantkit.graph.ir import Parameter
from quantkit.graph.tracer import Tracer


class Module:
    """The base class of layers and models. Its children are the modules in its attributes, lists and tuples.

    A subclass defines `forward(ops, x, ...)` on a backend's tensors, and passes `ops` on to its children's `forward`.
    """

    forward: Callable[..., Any]

    def __call__(self, x: Any, *, backend: str | Backend = "auto", threads: int | None = None) -> np.ndarray:
        return self.apply(get_backend(backend, threads), real_array(x))

    def apply(self, ops: Backend, x: np.ndarray) -> np.ndarray:
        """Run `forward` on a NumPy array in torch's layout, and return one."""
        return ops.download(self.forward(ops, ops.upload(x.astype(np.float32, copy=False))))

    def children(self) -> Iterator[tuple[str, Module]]:
        for name, value in vars(self).items():
            if isinstance(value, Module):
                yield name, value
            elif isinstance(value, list | tuple):
                yield from ((f"{name}.{index}", item) for index, item in enumerate(value) if isinstance(item, Module))

    def modules(self) -> Iterator[Module]:
        """This module and all below it."""
        yield self
        for _, child in self.children():
            yield from child.modules()

    def replace(self, change: Callable[[Module], Module]) -> Self:
        """A new tree with `change` applied to each module, leaves first. Unchanged ones are shared and stay packed."""

        def mapped(value: Any) -> Any:
            if isinstance(value, Module):
                return value.replace(change)
            if type(value) in (list, tuple):
                items = [mapped(item) for item in value]
                return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
            return value

        changed = {name: new for name, old in vars(self).items() if (new := mapped(old)) is not old}
        result: Any = change(self.copy_with(**changed) if changed else self)
        return result

    def copy_with(self, **attributes: Any) -> Self:
        duplicate = copy.copy(self)
        vars(duplicate).update(attributes)
        return duplicate

    def pack(self, ops: Backend) -> Packed:
        """Prepack this module's own weights in the backend's layout."""
        raise NotImplementedError

    def packed(self, ops: Backend) -> Packed:
        """The result of `pack`, cached for each backend."""
        if isinstance(ops, Tracer):
            return self.pack(ops)
        cache = vars(self).setdefault("_packed", {})
        if ops not in cache:
            cache[ops] = self.pack(ops)
        return cache[ops]

    def is_packed(self, ops: Backend) -> bool:
        return ops in vars(self).get("_packed", ())

    def release(self) -> None:
        """Free the packed weights of this tree. They are read and packed again when next needed."""
        for module in self.modules():
            vars(module).pop("_packed", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_packed", "_traces")}


class Layer(Module):
    """A module that is one backend operation. Tracing it reads no weights: the node refers to the module itself."""

    def output_shape(self, shape: Any) -> Any:
        return shape

    def packed(self, ops: Backend) -> Packed:
        return Parameter(self) if isinstance(ops, Tracer) else super().packed(ops)


class Constant(Module):
    """A small float array that a model uses as a tensor, such as a class token. It is never quantized."""

    def __init__(self, values: Any) -> None:
        self.values = real_array(values).astype(np.float32)

    def pack(self, ops: Backend) -> Packed:
        return ops.upload(self.values)

    def forward(self, ops: Backend) -> Tensor:
        return self.packed(ops)


def real_array(values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError("Expected an array, and got rows of different lengths.") from error
    if not np.can_cast(array.dtype, np.float64):
        raise InputError(f"Expected an array of real numbers, not of {array.dtype}.")
    return array


def float_vector(values: Any) -> np.ndarray | None:
    return None if values is None else real_array(values).astype(np.float32)
