"""Serializing a single QTensor to bytes, as docs/format.md specifies."""

from __future__ import annotations

import json
import math
import struct

import numpy as np
import xxhash

from quantkit.base import limits
from quantkit.base.documents import parse_json
from quantkit.base.errors import InputError, check_count
from quantkit.quant.arrays import Shape
from quantkit.quant.scheme import Scheme, grid_shape

_MAGIC = b"QKQT"
_VERSION = 1
_PREFIX = struct.Struct("<4sHH")  # magic, version, header length
_CHECKSUM_BYTES = 8


def encode(
    codes: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray | None,
    scheme: Scheme,
    block_shape: Shape,
    offsets: np.ndarray | None = None,
) -> bytes:
    fields = {"scheme": scheme.to_dict(), "shape": codes.shape, "block_shape": block_shape}
    header = json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
    arrays = [scales, scheme.format.pack(codes), *(each for each in (zero_points, offsets) if each is not None)]
    body = b"".join([_PREFIX.pack(_MAGIC, _VERSION, len(header)), header, *(array.tobytes() for array in arrays)])
    return body + xxhash.xxh3_64_digest(body)


def decode(data: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, Scheme, Shape, np.ndarray | None]:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"QTensor.from_bytes takes bytes, not {type(data).__name__}.")
    if len(data) < _PREFIX.size + _CHECKSUM_BYTES or bytes(data[:4]) != _MAGIC:
        raise InputError("These bytes were not written by QTensor.to_bytes.")
    body = bytes(data[:-_CHECKSUM_BYTES])
    _, version, header_length = _PREFIX.unpack_from(body)
    if version != _VERSION:
        raise InputError(f"These QTensor bytes are of version {version}, which needs a newer quantkit.")
    if xxhash.xxh3_64_digest(body) != data[-_CHECKSUM_BYTES:]:
        raise InputError("These QTensor bytes are damaged or cut short: their checksum differs.")
    start = _PREFIX.size + header_length
    scheme, shape, block_shape = parse_layout(parse_json(body[_PREFIX.size : start], "QTensor bytes"))
    grid = grid_shape(shape, block_shape)
    parts = [(grid, "<f2" if scheme.scale_dtype == "f16" else "<f4"), (scheme.format.packed_shape(shape), "i1")]
    parts += [(grid, "i1")] * scheme.affine + [(grid, "<f4")] * scheme.format.has_offsets
    if len(body) - start != sum(math.prod(size) * np.dtype(dtype).itemsize for size, dtype in parts):
        raise InputError(f"These QTensor bytes do not hold a tensor of shape {list(shape)}.")
    arrays = []
    for size, dtype in parts:
        arrays.append(np.frombuffer(body, dtype, math.prod(size), start).reshape(size).copy())
        start += arrays[-1].nbytes
    codes, zero_points = scheme.format.unpack(arrays[1], shape), arrays[2] if scheme.affine else None
    (qmin, qmax), offsets = scheme.code_range, arrays.pop() if scheme.format.has_offsets else None
    in_range = all(((array >= qmin) & (array <= qmax)).all() for array in (codes, *arrays[2:]))
    if not in_range or not all(np.isfinite(each).all() for each in (arrays[0], offsets) if each is not None):
        raise InputError("These QTensor bytes hold a value or a scale that their scheme does not allow.")
    return codes, arrays[0], zero_points, scheme, block_shape, offsets


def parse_layout(fields: object) -> tuple[Scheme, Shape, Shape]:
    """Validate the scheme, shape and block shape in stored JSON."""
    if not isinstance(fields, dict) or set(fields) != {"scheme", "shape", "block_shape"}:
        raise InputError("A stored tensor's layout has missing or unknown fields; it may need a newer quantkit.")
    scheme, shape, block_shape = fields["scheme"], fields["shape"], fields["block_shape"]
    if not isinstance(scheme, dict) or scheme.keys() - {"number_format"} != Scheme().to_dict().keys():
        raise InputError("A stored tensor's scheme has missing or unknown fields; it may need a newer quantkit.")
    if not (isinstance(shape, list) and isinstance(block_shape, list)) or len(shape) != len(block_shape):
        raise InputError("A stored tensor's shape and block shape must be lists of one length.")
    return Scheme(**scheme), parse_shape(shape), tuple(check_count("A block's extent", n) for n in block_shape)


def parse_shape(sizes: object) -> Shape:
    if not isinstance(sizes, list) or len(sizes) > limits.TENSOR_RANK:
        raise InputError(f"A shape must be a list of at most {limits.TENSOR_RANK} sizes.")
    shape = tuple(check_count("A dimension", size, low=0, high=2**48) for size in sizes)
    if math.prod(max(size, 1) for size in shape) > 2**48:
        raise InputError(f"Shape {list(shape)} is too large.")
    return shape
