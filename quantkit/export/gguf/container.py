"""A GGUF file's header, read strictly and within limits.

The gguf package's reader is not used: it trusts every count, and takes many seconds over a real vocabulary.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from quantkit.base import limits
from quantkit.base.errors import InputError, brief, import_extra
from quantkit.checkpoint.stored import Stored, stamp_of
from quantkit.export.folder import SOURCE_KEY
from quantkit.quant.scheme import Shape

MAGIC = b"GGUF"
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class Entry:
    kind: str  # the name of its type, such as "Q4_K"
    block: int  # how many values that type stores together
    shape: Shape
    data: Stored  # as bytes, [rows, bytes a row]


@dataclass(frozen=True)
class Container:
    metadata: dict[str, Any]  # numbers and strings; an array is skipped, and given as None
    tensors: dict[str, Entry]
    nbytes: int


def is_gguf(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix.lower() == ".gguf" or file.read(4) == MAGIC
    return False


def is_exported_gguf(path: Path) -> bool:
    try:
        return SOURCE_KEY in _read_part(path).metadata
    except InputError:
        return False


def read_container(path: Path) -> Container:
    """A whole model: one file, or the first of the parts that llama-gguf-split makes."""
    first = _read_part(path)
    count, named = first.metadata.get("split.count"), _PART.fullmatch(path.name)
    if type(count) is not int or count <= 1:
        return first
    if not named or (int(named[2]), int(named[3])) != (1, count):
        raise InputError(f"{path}: one of {count} parts. Name the first, with the others beside it under their names.")
    others = [_read_part(path.with_name(f"{named[1]}-{n:05}-of-{count:05}.gguf")) for n in range(2, count + 1)]
    tensors = {name: entry for part in (first, *others) for name, entry in part.tensors.items()}
    return Container(first.metadata, tensors, first.nbytes + sum(part.nbytes for part in others))


def _read_part(path: Path) -> Container:
    try:
        with path.open("rb") as file:
            return _Header(path, file).read()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error


class _Header:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.stamp = path, stamp_of(os.fstat(file.fileno()))
        self.head, self.position = file.read(limits.GGUF_HEADER_BYTES), 0
        self.strings = 0
        sizes = import_extra("gguf", "gguf", "GGUF").GGML_QUANT_SIZES
        self.kinds = {int(kind): (kind.name, *size) for kind, size in sizes.items()}

    def read(self) -> Container:
        if self.stamp[0] < len(MAGIC) or self._bytes(len(MAGIC)) != MAGIC:
            raise InputError(f"{self.path}: not a GGUF file. It may be empty or a Git LFS pointer; download it again.")
        if (version := self._number("I")) not in (2, 3):
            raise InputError(f"{self.path}: GGUF version {version}; quantkit reads 2 and 3, little-endian.")
        tensor_count, key_count = self._number("Q"), self._number("Q")
        if max(tensor_count, key_count) > limits.GGUF_ENTRIES:
            raise self._malformed(f"it has more than the limit of {limits.GGUF_ENTRIES:,} tensors or keys")
        metadata = {self._text(): self._value(self._number("I")) for _ in range(key_count)}
        listed = {self._text(): (self._shape(), self._number("I"), self._number("Q")) for _ in range(tensor_count)}
        alignment = metadata.get("general.alignment", 32)
        if len(listed) < tensor_count or type(alignment) is not int or alignment < 1:
            raise self._malformed("it repeats a tensor, or has no valid alignment")
        start = self.position + -self.position % alignment
        tensors = {name: self._entry(name, shape, kind, start + at) for name, (shape, kind, at) in listed.items()}
        for offset, size, name in sorted((t.data.offset, t.data.nbytes, name) for name, t in tensors.items()):
            if offset < start:
                raise self._malformed(f"{brief(name)} overlaps the tensor before it")
            start = offset + size
        if start > self.stamp[0]:
            raise InputError(f"{self.path}: truncated, {start - self.stamp[0]:,} bytes short. Download it again.")
        return Container(metadata, tensors, self.stamp[0])

    def _malformed(self, fault: str) -> InputError:
        return InputError(f"{self.path}: not a sound GGUF file, as {fault}. Download or convert it again.")

    def _bytes(self, count: int) -> bytes:
        self.position += count
        if self.position > self.stamp[0]:
            raise self._malformed("it ends inside its header")
        if self.position > len(self.head):
            raise self._malformed(f"its header is over the limit of {limits.GGUF_HEADER_BYTES:,} bytes")
        return self.head[self.position - count : self.position]

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(code)))[0]

    def _text(self) -> str:
        return self._bytes(self._number("Q")).decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._text()
        item, count = (self._number("I"), self._number("Q")) if kind == _ARRAY else (None, 0)
        if item in _NUMBERS:
            self._bytes(count * struct.calcsize(_NUMBERS[item]))
        elif item == _STRING:
            self._skip_strings(count)
        else:
            raise self._malformed("a value is of an unknown type")
        return None

    def _skip_strings(self, count: int) -> None:
        self.strings += count
        if self.strings > limits.GGUF_STRINGS:
            raise self._malformed(f"it lists more than the limit of {limits.GGUF_STRINGS:,} tokens and merges")
        head, end, length_at = self.head, self.position, struct.Struct("<Q").unpack_from
        for _ in range(count):
            end += 8 + (length_at(head, end)[0] if end + 8 <= len(head) else 0)
        self._bytes(end - self.position)

    def _shape(self) -> Shape:
        rank = self._number("I")
        shape = tuple(self._number("Q") for _ in range(rank)) if rank <= 4 else ()
        if not shape or 0 in shape:
            raise self._malformed("a tensor is empty, or has more than 4 axes")
        return shape[::-1]

    def _entry(self, name: str, shape: Shape, number: int, offset: int) -> Entry:
        if number not in self.kinds:
            raise InputError(f"{self.path}: {brief(name)} is of type {number}, which the gguf package does not know.")
        kind, block, block_bytes = self.kinds[number]
        if shape[-1] % block:
            raise self._malformed(f"the rows of {brief(name)} are not whole blocks")
        rows = math.prod(shape[:-1]), shape[-1] // block * block_bytes
        return Entry(kind, block, shape, Stored(self.path.absolute(), self.stamp, offset, "U8", rows))
