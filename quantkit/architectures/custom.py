"""A user's own model, named as `--architecture module:factory`."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantkit import nn
from quantkit.architectures.base import Architecture, Batch
from quantkit.architectures.config import Config
from quantkit.architectures.traits import Traits
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Tensor
from quantkit.base import errors
from quantkit.base.errors import InputError, brief

Factory = Callable[[Config, Weights], nn.Module]


def import_factory(target: str) -> Factory:
    factory = import_named(target)
    if builds_torch_module(factory):
        raise InputError(
            f"--architecture {target}: a torch module is traced when its model is quantized, and this model was not. "
            "Give the flag to `quantkit quantize`, with --data."
        )
    _check_arguments(factory, "config", "weights")
    return factory


def is_torch_module(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)


def builds_torch_module(target: Callable[..., object]) -> bool:
    """Whether it is a torch module, a class of them, or a function that takes no config and weights."""
    torch = sys.modules.get("torch")
    if is_torch_module(target):
        return True
    if isinstance(target, type):
        return torch is not None and issubclass(target, torch.nn.Module)
    try:
        signature = inspect.signature(target)
        signature.bind()
    except (TypeError, ValueError):
        return False
    positional = [each for each in signature.parameters.values() if each.kind < each.KEYWORD_ONLY]
    variadic = any(each.kind == each.VAR_POSITIONAL for each in positional)
    # A factory may give its two arguments defaults too. Then only torch's presence and their names tell.
    return not variadic and (len(positional) < 2 or (torch is not None and positional[1].name != "weights"))


def import_named(target: str, flag: str = "--architecture") -> Callable[..., Any]:
    """`module:name`, looked for among the installed modules and then in the current folder; or `file.py:name`."""
    place, _, name = target.rpartition(":")
    file = Path(place).absolute() if place.endswith(".py") else None
    module_name, folder = (file.stem, str(file.parent)) if file else (place, str(Path.cwd()))
    if file and "." in module_name:
        raise InputError(f"{flag} {target}: Python cannot import a file with another dot in its name. Rename it.")
    if not all(part.isidentifier() for part in (name, *(() if file else module_name.split(".")))):
        raise InputError(f"{flag} takes module:factory or file.py:name, not {brief(target)}.")
    if file and not file.is_file():
        raise InputError(f"{flag} {target}: no such file.")
    sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        _register_user_code(module_name.partition(".")[0])
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:  # a training script may parse its arguments on import
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            errors.import_extra("torch", "torch", f"{flag} {target}")
        raise errors.user_code_error(error, flag) or InputError(f"{flag} {target}: {error}.") from error
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(folder))
    found = getattr(module, "__file__", None) or module_name
    if file and Path(found).resolve() != file.resolve():
        raise InputError(f"{flag} {target}: the name {module_name} is taken by {found}. Rename your file.")
    factory: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(factory):
        raise InputError(f"{flag} {target}: {found} has no function or class {name!r}.")
    return factory


def _register_user_code(top_level: str) -> None:
    spec = importlib.util.find_spec(top_level) if top_level not in ("quantkit", "__main__") else None
    if spec and spec.submodule_search_locations:
        errors.user_packages.update(map(Path, spec.submodule_search_locations))
    elif spec and spec.origin and spec.has_location:
        errors.user_folders.add(Path(spec.origin).parent)


def _check_arguments(function: Callable[..., object], *names: str) -> None:
    """Refuse a function that cannot take these arguments, and point at the user's line and not at quantkit's call."""
    try:
        inspect.signature(function).bind(*names)
    except ValueError:  # compiled code may have no signature
        return
    except TypeError as error:
        code = getattr(function.__init__ if isinstance(function, type) else function, "__code__", None)  # type: ignore[misc]
        where = f"{code.co_filename}, line {code.co_firstlineno}" if code else "--architecture"
        name = getattr(function, "__qualname__", "the factory")
        raise InputError(f"{where}: {name} must take ({', '.join(names)}).") from error


def _check_forward(module: nn.Module, *names: str) -> None:
    if not hasattr(module, "forward"):
        raise InputError(f"--architecture: {type(module).__name__} must define forward({', '.join(names)}).")
    _check_arguments(module.forward, *names)


def construct(factory: Factory, config: Config, weights: Weights) -> Architecture:
    try:
        return as_architecture(factory(config, weights))
    except (Exception, SystemExit) as error:
        if user_error := errors.user_code_error(error):
            raise user_error from error
        raise


class ArrayModel(Architecture):
    """A plain module from one float array to another. With convolutions, its input and output are channels-first."""

    def __init__(self, body: nn.Module) -> None:
        if any(isinstance(module, nn.Embedding | nn.Attention) for module in body.modules()):
            raise InputError("--architecture: a model of tokens must be a quantkit.architectures.Architecture.")
        _check_forward(body, "ops", "x")
        self.body = body
        self.convolves = any(isinstance(module, nn.Conv2d) for module in body.modules())
        self.traits = Traits("tensors", ("input",))

    def begin(self, ops: Backend, batch: Batch) -> Tensor:
        x, shape = batch.values, batch.values.shape
        if not self.convolves or len(shape) not in (3, 4):
            return self._run_body(ops, x)
        signal = len(shape) == 3
        y = self._run_body(ops, ops.to_nhwc(ops.reshape(x, (-1, shape[1], 1, shape[2])) if signal else x))
        if len(y.shape) != 4:
            return y
        y = ops.to_nchw(y)
        return ops.reshape(y, (-1, y.shape[1], y.shape[3])) if signal else y

    def _run_body(self, ops: Backend, x: Tensor) -> Tensor:
        y = self.body.forward(ops, x)
        if not hasattr(y, "shape"):
            name = type(self.body).__name__
            raise InputError(f"--architecture: {name}.forward must return a tensor, not {type(y).__name__}.")
        return y


def as_architecture(module: object) -> Architecture:
    """A factory's result as an `Architecture`, checked."""
    if not isinstance(module, nn.Module):
        raise InputError(f"--architecture: the factory must return a quantkit.nn.Module, not {type(module).__name__}.")
    if not isinstance(module, Architecture):
        return ArrayModel(module)
    if not isinstance(getattr(module, "traits", None), Traits):
        raise InputError(f"--architecture: {type(module).__name__} must set `traits`, which names its task and inputs.")
    for block in {type(block): block for block in module.blocks}.values():
        _check_forward(block, "ops", "x", "batch")
    return module
