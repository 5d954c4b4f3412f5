"""A model's config.json, read through checks. A key that is absent or null takes the default, if one is given."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantkit.base import limits
from quantkit.base.documents import read_json_object
from quantkit.base.errors import InputError, brief, check_choice, check_count

_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,3})?")
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
    "sigmoid": "sigmoid",
}


def _unquoted(value: Any) -> Any:
    """A quoted number as a float, and any other value unchanged."""
    return float(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value


@dataclass(frozen=True, eq=False)
class Config:
    values: Mapping[str, Any]
    folder: Path | None = None  # the model's other small files
    where: str = "config.json"

    def get(self, key: str, default: Any = None) -> Any:
        """The value unchecked."""
        value = self.values.get(key)
        return default if value is None else value

    def with_defaults(self, defaults: Mapping[str, Any]) -> Config:
        """These values for the keys that are absent. A null stays null, as it does in transformers."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, **values: Any) -> Config:
        return replace(self, values={**self.values, **values})

    def _required(self, key: str, default: Any) -> Any:
        value = self.get(key, default)
        if value is None:
            raise InputError(f"{self.where}: lacks {key!r}.")
        return value

    def count(self, key: str, default: int | None = None, low: int = 1, high: int = limits.CONFIG_DIMENSION) -> int:
        return self._count(key, self._required(key, default), low, high)

    def _count(self, key: str, value: Any, low: int, high: int) -> int:
        value = _unquoted(value)
        whole = isinstance(value, float) and value.is_integer()
        return check_count(f"{self.where}: {key!r}", int(value) if whole else value, low, high)

    def layer_count(self, key: str, default: int | None = None) -> int:
        return self.count(key, default, high=limits.CONFIG_LAYERS)

    def divisor(self, key: str, whole: int, default: int | None = None) -> int:
        """A count, such as of heads or groups, that must divide `whole`."""
        count = self.count(key, default)
        if whole % count:
            raise InputError(f"{self.where}: {key!r} is {count}, which does not divide {whole}.")
        return count

    def pair(self, key: str, default: int) -> tuple[int, int]:
        """A height and a width, or one count for both."""
        sizes = self.counts(key, (default,))
        if len(sizes) not in (1, 2):
            raise InputError(f"{self.where}: {key!r} must be one number or two, not {brief(list(sizes))}.")
        return sizes[0], sizes[-1]

    def counts(
        self, key: str, default: tuple[int, ...] | None = None, low: int = 1, high: int = limits.CONFIG_DIMENSION
    ) -> tuple[int, ...]:
        """A list of counts. A single count is a list of one."""
        values = self._required(key, default)
        values = values if isinstance(values, list | tuple) else [values]
        check_count(f"{self.where}: the length of {key!r}", len(values), 0, limits.CONFIG_LAYERS)
        return tuple(self._count(key, value, low, high) for value in values)

    def number(self, key: str, default: float | None = None, positive: bool = False) -> float:
        value = _unquoted(self._required(key, default))
        if type(value) not in (int, float) or not (1e-30 if positive else 0) <= value < 1e30:
            raise InputError(f"{self.where}: {key!r} must be a positive number, not {brief(value)}.")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key, positive=True)

    def per_layer(self, key: str, choices: Collection[Any], default: list[Any]) -> list[Any]:
        """One of `choices` for each layer. `default` has the right length."""
        values = self.get(key, default)
        if not isinstance(values, list) or len(values) != len(default) or any(v not in list(choices) for v in values):
            raise InputError(f"{self.where}: {key!r} must give {' or '.join(map(str, choices))} for each layer.")
        return values

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, (False, True, 0, 1), default))

    def must_be_off(self, *keys: str) -> None:
        """Refuse any of these options that is set: quantkit does not implement them."""
        for key in keys:
            if self.get(key):
                raise InputError(f"{self.where}: {key!r} is {brief(self.get(key))}, which quantkit does not run.")

    def choice(self, key: str, choices: Collection[Any], default: Any = None) -> Any:
        value = self._required(key, default)
        check_choice(f"{self.where}: {key!r}", value, choices)
        return value

    def activation(self, key: str, default: str) -> str:
        """The backends' name for the activation function."""
        return _ACTIVATIONS[self.choice(key, _ACTIVATIONS, default)]

    def section(self, key: str) -> Config:
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise InputError(f"{self.where}: {key!r} must be an object, not {brief(values)}.")
        return Config(values, self.folder, f"{self.where}: {key}")

    def sibling(self, name: str) -> Config:
        """Another JSON file of the model; empty where there is none."""
        path = self.folder / name if self.folder else None
        return Config(read_json_object(path) if path and path.is_file() else {}, self.folder, str(path or name))

    def classes(self) -> tuple[str, ...]:
        """The transformers classes under `architectures`, whose names give the task head."""
        names = self.get("architectures", [])
        return tuple(map(str, names)) if isinstance(names, list) else (str(names),)

    def eos_tokens(self) -> tuple[int, ...]:
        return self.sibling("generation_config.json").counts("eos_token_id", self.counts("eos_token_id", (), -1), -1)
