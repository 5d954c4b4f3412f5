"""The safetensors container: reading a header, and laying out a file to be filled in any order.

The safetensors package decides whether a file is valid. The writer is ours, as the package's needs every tensor in
memory and orders metadata at random.
"""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from quantkit.base import limits
from quantkit.base.documents import LFS_POINTER, parse_json
from quantkit.base.errors import InputError, brief
from quantkit.checkpoint.stored import DTYPES, NARROW_FLOAT_BITS, StoredTensor, stamp_of, stored_bytes
from quantkit.quant.arrays import Shape
from quantkit.quant.serial import parse_shape

_EARLY_FLUSH_BYTES = 2**17
_KNOWN_DTYPES = (*DTYPES, *NARROW_FLOAT_BITS)
_PICKLE = "a pickle checkpoint, which quantkit never loads. Convert it to safetensors first"
_OTHER_FILES = {
    LFS_POINTER: "a Git LFS pointer, not the weights. Run `git lfs pull`",
    b"PK\x03\x04": _PICKLE,
    b"\x80": _PICKLE,
    b"GGUF": "a GGUF file, not safetensors. `quantkit eval FILE --against FLOAT` can measure it",
    b"<": "a web page, not the weights. Download the file again",
}
# What the package's errors mean, by their wording in its old and new releases.
_WRONG_LENGTH = re.compile("not fully covered|MetadataIncompleteBuffer")
_ERROR_MEANINGS = {
    "invalid offset|InvalidOffset": "a tensor overlaps the one before it, or leaves a hole",
    "invalid shape|TensorInvalidInfo": "a tensor's bytes do not hold its dtype and shape",
}
_MALFORMED = "a tensor needs a known dtype, whole dimensions and two data_offsets, and __metadata__ takes only strings"


@dataclass(frozen=True)
class Header:
    raw: bytes
    metadata: dict[str, str]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            stamp = stamp_of(os.fstat(file.fileno()))
            length = _header_length(path, file.read(32), stamp[0])
            file.seek(8)
            raw = file.read(length)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    check_tensor_count(path, raw.count(b'"data_offsets":'))  # refuses a huge header before it is parsed
    entries = parse_json(raw, f"{path}: the header", object_pairs_hook=lambda pairs: _unique(path, pairs))
    if not isinstance(entries, dict):
        raise InputError(f"{path}: not a safetensors file, as its header is not a JSON object.")
    entries.pop("__metadata__", None)
    check_tensor_count(path, len(entries))
    start, absolute = 8 + length, path.absolute()
    try:
        with safe_open(path, "numpy") as opened:
            metadata = dict(sorted((opened.metadata() or {}).items()))
    except SafetensorError as error:
        raise InputError(f"{path}: {_explain_error(str(error), entries, stamp[0] - start)}") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error}).") from error
    # The package gives no offsets, so tensors are located by the entries that it has accepted.
    tensors = {name: _stored_tensor(absolute, stamp, start, name, entry) for name, entry in entries.items()}
    return Header(raw, metadata, tensors)


def check_tensor_count(path: Path, count: int) -> None:
    if count > limits.TENSOR_COUNT:
        raise InputError(f"{path}: {count:,} tensors are more than the limit of {limits.TENSOR_COUNT:,}.")


def _header_length(path: Path, head: bytes, size: int) -> int:
    length = int.from_bytes(head[:8], "little")
    if size == 0:
        raise InputError(f"{path}: the file is empty. Download or save it again.")
    if size < 10 or head[8:].lstrip()[:1] not in (b"{", b""):
        kinds = (kind for start, kind in _OTHER_FILES.items() if head.startswith(start))
        raise InputError(f"{path}: {next(kinds, 'not a safetensors file')}.")
    if length > limits.HEADER_BYTES:
        raise InputError(f"{path}: a header of {length:,} bytes is over the limit of {limits.HEADER_BYTES:,}.")
    if 8 + length > size:
        raise InputError(f"{path}: truncated inside its header. Download or copy it again.")
    return length


def _unique(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise InputError(f"{path}: the header names {brief(repeated)} twice.")
    return entries


def _explain_error(reason: str, entries: dict[str, Any], data_bytes: int) -> str:
    """Explain to the user why the safetensors package refused a file."""
    if _WRONG_LENGTH.search(reason):
        ends = (entry["data_offsets"][1] for entry in entries.values() if isinstance(entry, dict))
        if (missing := max(ends, default=0) - data_bytes) > 0:
            return f"truncated, {missing:,} bytes short. Download or copy it again."
        return f"has {-missing:,} stray bytes after its last tensor."
    meaning = next((words for pattern, words in _ERROR_MEANINGS.items() if re.search(pattern, reason)), _MALFORMED)
    reason = reason.removeprefix("Error while deserializing header: ").partition(", expected one of")[0]
    return f"not valid safetensors: {meaning} ({brief(reason, 160)})."


def _stored_tensor(path: Path, stamp: tuple[int, int], data_start: int, name: str, entry: Any) -> StoredTensor:
    """Locate a tensor that the package accepted, and refuse it if it is beyond quantkit's dtypes or limits."""
    try:
        if not isinstance(entry, dict):
            raise InputError("Its entry is not a JSON object.")
        if (dtype := entry["dtype"]) not in _KNOWN_DTYPES:
            raise InputError(f"Its dtype {brief(dtype)} is unknown.")
        return StoredTensor(path, stamp, data_start + entry["data_offsets"][0], dtype, parse_shape(entry["shape"]))
    except InputError as error:
        raise InputError(f"{path}: tensor {brief(name)} cannot be read. {error}") from None


@dataclass(frozen=True)
class Slot:
    """The byte range of one tensor in a file that is being written. Different processes can fill different slots."""

    file: Path
    offset: int
    nbytes: int


class SlotWriter:
    """Writes a slot from start to end, and computes its checksum."""

    def __init__(self, slot: Slot) -> None:
        self._slot, self._written, self._digest = slot, 0, xxhash.xxh3_64()

    def append(self, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        if self._written + len(data) > self._slot.nbytes:
            raise RuntimeError("A tensor overran its slot.")
        with self._slot.file.open("r+b") as file:
            file.seek(self._slot.offset + self._written)
            file.write(data)
            # This starts the write-back, which the final sync would otherwise wait for in full.
            if len(data) >= _EARLY_FLUSH_BYTES and hasattr(os, "posix_fadvise"):
                file.flush()
                os.posix_fadvise(file.fileno(), self._slot.offset + self._written, len(data), os.POSIX_FADV_DONTNEED)
        self._digest.update(data)
        self._written += len(data)

    def finish(self) -> str:
        if self._written != self._slot.nbytes:
            raise RuntimeError("A tensor did not fill its slot.")
        return self._digest.hexdigest()


class FileLayout:
    """A preallocated safetensors file, widest dtype first for alignment. It is invalid until `write_header`."""

    def __init__(self, file: Path, tensors: Mapping[str, tuple[str, Shape]], metadata: Mapping[str, str]) -> None:
        self.file = file
        self._entries: dict[str, Any] = {}
        end = 0
        for name, (dtype, shape) in sorted(
            tensors.items(), key=lambda item: (-stored_bytes(item[1][0], (1,)), item[0])
        ):
            begin, end = end, end + stored_bytes(dtype, shape)
            self._entries[name] = {"data_offsets": [begin, end], "dtype": dtype, "shape": list(shape)}
        self._length = len(self.header(metadata))
        if self._length > limits.HEADER_BYTES or len(tensors) > limits.TENSOR_COUNT:
            raise InputError(f"{len(tensors):,} tensors are too many for one file's header.")
        with file.open("wb") as created:
            created.truncate(8 + self._length + end)

    def slot(self, name: str) -> Slot:
        begin, end = self._entries[name]["data_offsets"]
        return Slot(self.file, 8 + self._length + begin, end - begin)

    def header(self, metadata: Mapping[str, str]) -> bytes:
        entries = {"__metadata__": dict(sorted(metadata.items())), **self._entries}
        raw = json.dumps(entries, separators=(",", ":")).encode()
        return raw + b" " * (-(8 + len(raw)) % 64)

    def write_header(self, header: bytes) -> None:
        """Complete the file. `header` must have the length of the one that was laid out."""
        if len(header) != self._length:
            raise RuntimeError("A header changed its length.")
        with self.file.open("r+b") as file:
            file.seek(8)
            file.write(header)
            file.flush()
            file.seek(0)
            file.write(len(header).to_bytes(8, "little"))


def write_streams(
    file: Path,
    tensors: Mapping[str, tuple[str, Shape]],
    metadata: Mapping[str, str],
    chunks: Iterable[tuple[str, np.ndarray]],
) -> None:
    """Write a plain safetensors file from `chunks`, which give each tensor whole or in consecutive parts."""
    layout = FileLayout(file, tensors, metadata)
    writers = {name: SlotWriter(layout.slot(name)) for name in tensors}
    for name, chunk in chunks:
        writers[name].append(chunk)
    for writer in writers.values():
        writer.finish()
    layout.write_header(layout.header(metadata))
