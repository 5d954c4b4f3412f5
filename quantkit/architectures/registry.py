"""Which family runs a model. It is read from the config, never guessed from names."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from quantkit.architectures.base import Architecture
from quantkit.architectures.config import Config
from quantkit.architectures.llama import Llama
from quantkit.architectures.weights import Weights
from quantkit.base.errors import InputError, brief

Factory = Callable[[Config, Weights], Architecture]


class UnknownArchitectureError(InputError):
    """The weights may be sound, but quantkit cannot run them. They can still be quantized."""


@dataclass(frozen=True)
class Family:
    name: str
    factory: Factory
    model_types: tuple[str, ...]
    telltale: str  # the end of a tensor name that suggests this family where the config is missing


FAMILIES = (Family("Llama", Llama, ("llama", "mistral", "qwen2", "qwen3"), "layers.0.mlp.gate_proj.weight"),)


def factory_for(config: Config) -> Factory:
    kind = config.get("model_type")
    for family in FAMILIES:
        if kind in family.model_types:
            return family.factory
    raise UnknownArchitectureError(f"quantkit does not know the model type {brief(kind)}")


def likely_family(names: Iterable[str]) -> str | None:
    return next((family.name for name in names for family in FAMILIES if name.endswith(family.telltale)), None)


def import_factory(target: str) -> Factory:
    """`module:factory`, as the user gave it. The current folder is searched last, and a model's folder never."""
    module, _, name = target.rpartition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise InputError(f"--architecture takes module:factory, not {brief(target)}.")
    here = str(Path.cwd())
    sys.path.append(here)
    try:
        factory: Factory | None = getattr(importlib.import_module(module), name, None)
    except ImportError as error:
        raise InputError(f"--architecture {target}: {error}.") from error
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(here))
    if not callable(factory):
        raise InputError(f"--architecture {target}: the module has no function or class {name!r}.")
    return factory
