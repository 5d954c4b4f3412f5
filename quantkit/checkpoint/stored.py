"""Reading one tensor from a safetensors or ONNX file."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, ClassVar

import numpy as np
import xxhash

from quantkit.base import mapped_files
from quantkit.base.errors import InputError
from quantkit.quant import InputPlan
from quantkit.quant.arrays import BFLOAT16, Shape
from quantkit.quant.scheme import Scheme

_NUMPY_CODES = {
    "F64": "f8", "F32": "f4", "F16": "f2", "C64": "c8", "BOOL": "?",
    "I64": "i8", "I32": "i4", "I16": "i2", "I8": "i1", "U64": "u8", "U32": "u4", "U16": "u2", "U8": "u1",
}  # fmt: skip
DTYPES = {name: np.dtype(code) for name, code in _NUMPY_CODES.items()} | {"BF16": BFLOAT16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
# Types that are already quantized. They are listed and refused, never computed on.
NARROW_FLOAT_BITS = {
    "F8_E4M3": 8, "F8_E5M2": 8, "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "F6_E2M3": 6, "F6_E3M2": 6, "F4": 4,
}  # fmt: skip

_BLOCK_BYTES = 1 << 20


def stored_bytes(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * (NARROW_FLOAT_BITS.get(dtype) or 8 * DTYPES[dtype].itemsize) // 8


def stamp_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A `WeightSource` for one tensor in a file. `stamp` is the file's size and mtime when its header was read."""

    file: Path
    stamp: tuple[int, int]
    offset: int
    dtype: str
    shape: Shape

    scheme: ClassVar[Scheme | None] = None
    plan: ClassVar[InputPlan] = InputPlan()

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.dtype, self.shape)

    def load(self, mapped: bool = False) -> np.ndarray:
        dtype = self._numpy_dtype()
        if mapped and self.nbytes > _BLOCK_BYTES and self.offset % dtype.itemsize == 0:
            with self._opened() as file:
                view = np.memmap(file, np.uint8, "r", self.offset, self.nbytes)
                mapped_files.watch(view.base, self.file, os.fstat(file.fileno()))
            return np.asarray(view).view(dtype).reshape(self.shape)
        return self.read(0, self.shape)

    def check_unchanged(self) -> None:
        """Refuse to go on if the file is mapped and has been written over."""
        mapped_files.check_unchanged(self.file)

    def read(self, start: int, shape: Shape) -> np.ndarray:
        """Read an array of `shape`, starting at the flat index `start`."""
        dtype = self._numpy_dtype()
        return self._read_bytes(start * dtype.itemsize, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def byte_blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, self.nbytes, _BLOCK_BYTES):
            yield self._read_bytes(start, min(_BLOCK_BYTES, self.nbytes - start))

    def checksum(self) -> str:
        digest = xxhash.xxh3_64()
        for block in self.byte_blocks():
            digest.update(block.data)
        return digest.hexdigest()

    def _numpy_dtype(self) -> np.dtype:
        if self.dtype not in DTYPES:
            raise InputError(f"{self.file}: holds {self.dtype} tensors, which quantkit does not read.")
        return DTYPES[self.dtype]

    def _read_bytes(self, start: int, count: int) -> np.ndarray:
        buffer = np.empty(count, np.uint8)
        with self._opened() as file:
            file.seek(self.offset + start)
            if file.readinto(buffer.data) != count:  # type: ignore[attr-defined]
                raise InputError(f"{self.file}: ended early while it was being read.")
        return buffer

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self.file.open("rb") as file:
                if stamp_of(os.fstat(file.fileno())) != self.stamp:
                    raise mapped_files.changed_error(self.file)
                yield file
        except OSError as error:
            raise InputError(f"{self.file}: cannot be read ({error.strerror}).") from error


@dataclass(frozen=True, slots=True)
class ComputedTensor(StoredTensor):
    """A tensor that is computed from stored ones as it is read. Its file serves only to name it in messages."""

    def rows(self, span: slice) -> np.ndarray:
        """A slice along the first axis, in the tensor's dtype."""
        raise NotImplementedError

    def load(self, mapped: bool = False) -> np.ndarray:
        return self.read(0, self.shape)

    def _read_bytes(self, start: int, count: int) -> np.ndarray:
        row_bytes = self.nbytes // self.shape[0]
        first, skipped = divmod(start, row_bytes)
        rows = np.ascontiguousarray(self.rows(slice(first, -(-(start + count) // row_bytes))))
        return rows.reshape(-1).view(np.uint8)[skipped : skipped + count]
