"""A user's own model, named as `--architecture module:factory`."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from pathlib import Path

from quantkit import nn
from quantkit.architectures.base import Architecture, Batch
from quantkit.architectures.config import Config
from quantkit.architectures.traits import Traits
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Tensor
from quantkit.base.errors import InputError, brief

Factory = Callable[[Config, Weights], nn.Module]


def import_factory(target: str) -> Factory:
    """`module:factory`, looked for among the installed modules and then in the current folder; or `file.py:factory`."""
    place, _, name = target.rpartition(":")
    file = Path(place).absolute() if place.endswith(".py") else None
    module_name, folder = (file.stem, str(file.parent)) if file else (place, str(Path.cwd()))
    if file and "." in module_name:
        raise InputError(
            f"--architecture {target}: Python cannot import a file with another dot in its name. Rename it."
        )
    if not all(part.isidentifier() for part in (name, *(() if file else module_name.split(".")))):
        raise InputError(f"--architecture takes module:factory, not {brief(target)}.")
    if file and not file.is_file():
        raise InputError(f"--architecture {target}: no such file.")
    sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"--architecture {target}: {error}.") from error
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(folder))
    found = getattr(module, "__file__", None) or module_name
    if file and Path(found).resolve() != file.resolve():
        raise InputError(f"--architecture {target}: the name {module_name} is taken by {found}. Rename your file.")
    factory: Factory | None = getattr(module, name, None)
    if not callable(factory):
        raise InputError(f"--architecture {target}: {found} has no function or class {name!r}.")
    return factory


class ArrayModel(Architecture):
    """A plain module from one float array to another. With convolutions, callers give and get channels first."""

    def __init__(self, body: nn.Module) -> None:
        if any(isinstance(module, nn.Embedding | nn.Attention) for module in body.modules()):
            raise InputError("--architecture: a model of tokens must be a quantkit.architectures.Architecture.")
        self.body = body
        self.convolves = any(isinstance(module, nn.Conv2d) for module in body.modules())
        self.traits = Traits("tensors", ("input",))

    def begin(self, ops: Backend, batch: Batch) -> Tensor:
        x, shape = batch.values, batch.values.shape
        if not self.convolves or len(shape) not in (3, 4):
            return self.body.forward(ops, x)
        signal = len(shape) == 3
        y = self.body.forward(ops, ops.to_nhwc(ops.reshape(x, (-1, shape[1], 1, shape[2])) if signal else x))
        if len(y.shape) != 4:
            return y
        y = ops.to_nchw(y)
        return ops.reshape(y, (-1, y.shape[1], y.shape[3])) if signal else y


def as_architecture(made: object) -> Architecture:
    """What a factory returned."""
    if not isinstance(made, nn.Module):
        raise InputError(f"--architecture: the factory must return a quantkit.nn.Module, not {type(made).__name__}.")
    if not isinstance(made, Architecture):
        return ArrayModel(made)
    if not isinstance(getattr(made, "traits", None), Traits):
        raise InputError(f"--architecture: {type(made).__name__} must set `traits`, which names its task and inputs.")
    return made
