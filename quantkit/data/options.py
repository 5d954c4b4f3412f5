"""The options that say which data to read, and how."""

from __future__ import annotations

import codecs
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from quantkit.base.errors import InputError, brief, check_count, check_keys
from quantkit.data.in_memory import InMemoryData, is_in_memory
from quantkit.data.readers.text import argument_text


@dataclass(frozen=True)
class DataOptions:
    """Each field is a flag of the commands that read data, a keyword of their functions, and a key of a job file."""

    data: Any = None  # a path, or lists or arrays, which become one; None is the built-in sample
    limit: int | None = None
    window: int | None = None  # None is the model's limit; for a causal model, at most 512 tokens
    min_context: int = 0
    text_column: str | int | None = None  # a column is named by its header, or by its position from 1
    pair_column: str | int | None = None  # "none" reads no such column
    label_column: str | int | None = None
    file_column: str | int | None = None
    labels: str | Path | None = None  # names in the model's order, or LABEL=CLASS: in a file, or with commas
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None

    @classmethod
    def from_keywords(cls, function: str, given: Mapping[str, Any]) -> DataOptions:
        check_keys(function, given, DATA_KEYS)
        return cls(**given)

    @property
    def is_arrays(self) -> bool:
        return self.data is not None and Path(self.data).suffix.lower() == ".npz"

    def __post_init__(self) -> None:
        check_count("--min-context", self.min_context, low=0)
        if self.limit is not None:
            check_count("--limit", self.limit)
        if self.window is not None:
            check_count("--window", self.window, low=2)
        if is_in_memory(self.data):
            object.__setattr__(self, "data", InMemoryData(self.data))
        for name in ("data", "labels"):
            self._check_type(name, (str, os.PathLike), "a path")
            if str(path := getattr(self, name)).startswith("~"):
                object.__setattr__(self, name, os.path.expanduser(path))  # noqa: PTH111 - it takes any string
        for name in ("text_column", "pair_column", "label_column", "file_column"):
            self._check_type(name, (str, int), "a column's name or position")
            if isinstance(column := getattr(self, name), str):
                object.__setattr__(self, name, argument_text(f"--{name.replace('_', '-')}", column))
        self._check_type("header", (bool,), "true or false")
        self._check_type("encoding", (str,), "a name such as utf-8")
        self._check_type("delimiter", (str,), "one character")
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n\0'):
            raise InputError(f"--delimiter must be one character or the word tab, not {brief(self.delimiter)}.")

    def _check_type(self, name: str, kinds: tuple[type, ...], expected: str) -> None:
        value = getattr(self, name)
        if value is None:
            return
        if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds) or value == "":
            raise InputError(f"--{name.replace('_', '-')} must be {expected}, not {brief(value)}.")


DATA_KEYS = tuple(item.name for item in fields(DataOptions))


def _check_encoding(name: str) -> None:
    try:
        "a".encode(name)  # Refuses codecs such as zlib, which are not text encodings.
        codecs.getincrementaldecoder(name)
    except (LookupError, ValueError):
        raise InputError(f"--encoding: {brief(name)} is not a text encoding. Try utf-8, utf-16 or cp1252.") from None
