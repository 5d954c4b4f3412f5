"""The base class of number formats: their values, how a scale is chosen for them, and how they are stored."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from quantkit.quant.arrays import Array, Shape, namespace


class NumberFormat(ABC):
    """A weight is `decode(code) * scale`. In memory, each code is an int8 within `code_range`.

    The methods take NumPy or CuPy arrays. A format needs only `encode`, `decode` and the first three attributes.
    """

    name: str
    bits: int
    largest: float  # the largest value, before scaling
    is_integer = False  # each code is its own value, so a zero point can shift it
    has_kernel = False  # its values are int8 and run on the integer matmuls; otherwise they run in float32
    signed_scales = False  # a symmetric scale may be negative
    fixed_block: int | None = None  # the only block size that it has
    has_offsets = False  # each block also has a float that is added to its values
    input_format: NumberFormat | None = None  # with no kernel: what its runtime quantizes inputs to, if anything
    input_block: int | None = None  # the inputs that share a scale, if not those of one of the weight's blocks

    @abstractmethod
    def encode(self, values: Array) -> Array:
        """The codes of the nearest values, for float32 weights that are already divided by their scales."""

    @abstractmethod
    def decode(self, codes: Array) -> Array:
        """A new float32 array with the values of these codes, before scaling."""

    def code_range(self, affine: bool) -> tuple[int, int]:
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def scales(self, low: Array, high: Array, affine: bool, positive: bool) -> Array:
        """The float32 scales that span these ranges. With `positive`, none is negative."""
        xp = namespace(low)
        return xp.maximum(xp.abs(low), high) / np.float32(self.largest)

    def clip_ratios(self, block_size: int) -> Sequence[float]:
        """The multiples of a block's MinMax range that the MSE scale search tries."""
        return tuple(np.linspace(1, 0.72, 8))

    def integer_bounds(self, affine: bool) -> tuple[int, int] | None:
        """The least and the largest value before scaling, if the values are all the integers between those."""
        return None

    def nearest(self, zero_points: Array | None, affine: bool) -> Callable[[Array, Array], None]:
        """A function of `(values, out)` that writes the nearest values of the format, before scaling, to `out`."""

        def write(values: Array, out: Array) -> None:
            out[...] = self.decode(self.encode(values))

        return write

    @property
    def packed_dtype(self) -> str:
        """The safetensors type of the packed codes."""
        return "I8" if self.bits == 8 else "U8"

    def packed_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], -(-shape[-1] * self.bits // 8)) if shape else shape

    def pack(self, codes: np.ndarray) -> np.ndarray:
        """Pack codes into bytes along the last axis, low bits first, in two's complement."""
        if self.bits == 8:
            return codes
        fields = np.atleast_1d(codes).view(np.uint8) & np.uint8(2**self.bits - 1)
        if self.bits == 4:
            packed = fields[..., ::2].copy()
            packed[..., : fields.shape[-1] // 2] |= fields[..., 1::2] << 4
        else:
            bits = np.unpackbits(fields[..., None], axis=-1, count=self.bits, bitorder="little")
            packed = np.packbits(bits.reshape(*fields.shape[:-1], fields.shape[-1] * self.bits), -1, "little")
        return packed if codes.ndim else packed.reshape(())

    def unpack(self, packed: np.ndarray, shape: Shape) -> np.ndarray:
        if self.bits == 8:
            return packed
        signed = np.atleast_1d(packed).view(np.int8)
        codes = np.empty(shape or (1,), np.int8)
        if self.bits == 4:
            codes[..., ::2] = (signed << 4) >> 4
            codes[..., 1::2] = signed[..., : codes.shape[-1] // 2] >> 4
            return codes.reshape(shape)
        data = signed.view(np.uint8)
        for place in range(8):  # every eight codes fill `bits` bytes
            first, shift = divmod(place * self.bits, 8)
            count = codes[..., place::8].shape[-1]
            field = data[..., first :: self.bits][..., :count] >> shift
            if shift + self.bits > 8:
                field |= data[..., first + 1 :: self.bits][..., :count] << (8 - shift)
            codes[..., place::8] = (field << (8 - self.bits)).view(np.int8) >> (8 - self.bits)
        return codes.reshape(shape)
