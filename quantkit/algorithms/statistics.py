"""Statistics of a layer's inputs. They are sums and counts that merge, on the device where the inputs are."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit import nn
from quantkit.algorithms.outer_products import OuterProducts
from quantkit.backends import Backend
from quantkit.quant.arrays import Array, namespace, to_device

SharedInput = tuple[str, ...]  # the names of the weights whose layers read one input

_OUTLIER_NORM = 16  # times the median row's squared norm
_WIDEST_PATCH = 1152  # the widest im2col row that gets a full Hessian: 3 x 3 x 128
_ROWS_PER_INPUT = 8  # of a batch's pixels; neighbours are so alike that more add little
_BINS = 1 << 16
_WIDEST_OUTPUT_BLOCK = 1536


@dataclass(eq=False)
class Drift:
    """E, the float model's inputs of a layer less the quantized model's, Y. In `Moments`, this is the sum E^T Y."""

    values: Array
    of_outputs: bool  # E has been through the layer, and includes the error of any residual stream that it adds to


@dataclass(frozen=True)
class OutputHessian:
    """The sum of g g^T over the gradients g at a layer's outputs. Its diagonal blocks wait in a scratch folder."""

    stem: Path
    block_size: int
    sample_count: int

    def file(self, first_output: int) -> Path:
        return self.stem.with_name(f"{self.stem.name}-{first_output}.npy")

    def block(self, first_output: int) -> np.ndarray:
        return np.asarray(np.load(self.file(first_output)))


@dataclass(eq=False)
class Moments:
    """Second moments, summed over an input's rows. A convolution's Hessian is over a sample of its im2col rows."""

    sample_count: int
    squares: Array
    hessian_samples: int = 0
    hessian: Array | None = None  # X^T X
    drift: Drift | None = None

    @classmethod
    def of(
        cls,
        x: Array,
        layer: nn.Weighted,
        with_hessian: bool,
        ops: Backend,
        weights: Array | None = None,
        error: Drift | None = None,
    ) -> Moments:
        """`weights` multiply the rows of `x`. `error` has an error for each of those rows, and gives the `drift`."""
        xp, rows = namespace(x), x.reshape(-1, x.shape[-1])
        rows = rows if weights is None else rows * weights[:, None]
        if (limits := outlier_token_weights(rows)) is not None:
            rows, weights = rows * limits[:, None], limits if weights is None else limits * weights

        def as_patches(values: Array) -> Array:
            return _patches(values.reshape(x.shape), layer) if isinstance(layer, nn.Conv2d) else values

        moments = cls(len(rows), xp.square(rows).sum(axis=0, dtype=xp.float64))
        if with_hessian:
            product = OuterProducts(ops, patches := as_patches(rows))
            moments.hessian_samples, moments.hessian = len(patches), product.gram()
            if error is not None:
                errors = error.values if weights is None else error.values * weights[:, None]
                # A token on the verge of a massive activation can have a huge error. No weight should be fit to that.
                if (limits := outlier_token_weights(errors)) is not None:
                    errors = errors * limits[:, None]
                moments.drift = Drift(product.with_rows(as_patches(errors)), error.of_outputs)
        return moments

    def merge(self, other: Moments) -> None:
        self.sample_count += other.sample_count
        self.squares += other.squares
        self.hessian_samples += other.hessian_samples
        if self.hessian is not None:
            self.hessian += other.hessian
        if self.drift and other.drift:
            self.drift.values += other.drift.values
        self.drift = self.drift or other.drift

    @property
    def mean_squares(self) -> np.ndarray:
        """The mean square of each input channel."""
        return to_device(self.squares, "cpu") / self.sample_count

    def is_finite(self) -> bool:
        sums = (array for array in (self.squares, self.hessian) if array is not None)
        return all(math.isfinite(float(array.max())) for array in sums)


def outlier_token_weights(rows: Array) -> Array | None:
    """A factor for each row that scales down those with massive activations. None where there are none.

    A language model's first token can have a million times the squared norm of the others, and would be all that the
    sums saw. The next norm divides that token's error by the same amount, so it deserves no such weight.
    """
    xp = namespace(rows)
    norms = xp.einsum("ij,ij->i", rows, rows)
    limit = _OUTLIER_NORM * xp.median(norms)
    if not 0 < limit < norms.max():
        return None
    return xp.sqrt(limit / xp.maximum(norms, limit))


def output_block_size(outputs: int) -> int:
    """The size of the diagonal blocks in which a layer's output Hessian is kept."""
    return -(-outputs // -(-outputs // _WIDEST_OUTPUT_BLOCK))


def hessian_positions(shape: tuple[int, ...]) -> int:
    """How many of a kernel's positions its Hessian spans: all, or where that would be too wide, one at a time."""
    return math.prod(shape[2:]) if math.prod(shape[1:]) <= _WIDEST_PATCH else 1


def _patches(images: Array, layer: nn.Conv2d) -> Array:
    """A seeded sample of the im2col rows, each [kernel position, channel]."""
    xp, shape = namespace(images), layer.source.shape
    stride, padding, dilation = layer.window()
    kernel = (1, *shape[2:])[-2:]
    if hessian_positions(shape) == 1:
        kernel, stride = (1, 1), (1, 1)
    else:
        images = xp.pad(images, ((0, 0), padding[:2], padding[2:], (0, 0)))
    places = [(images.shape[1 + a] - dilation[a] * (kernel[a] - 1) - 1) // stride[a] + 1 for a in (0, 1)]
    total = len(images) * math.prod(places)
    wanted = min(total, max(_ROWS_PER_INPUT * math.prod(kernel) * shape[1], 1024))
    chosen = np.sort(np.random.default_rng(0).choice(total, wanted, replace=False, shuffle=False))
    image, row, column = (xp.asarray(index) for index in np.unravel_index(chosen, (len(images), *places)))
    taps = [
        images[image, row * stride[0] + down * dilation[0], column * stride[1] + across * dilation[1]]
        for down, across in np.ndindex(*kernel)
    ]
    return xp.concatenate(taps, axis=1)


@dataclass(eq=False)
class Histogram:
    """Exact extremes, and counts by the upper 16 bits of each float32: bins that need no range beforehand."""

    low: float
    high: float
    counts: Array

    @classmethod
    def of(cls, x: Array) -> Histogram:
        xp = namespace(x)
        bins = (xp.ascontiguousarray(x).reshape(-1).view(xp.uint32) >> 16).astype(xp.int32)
        return cls(float(x.min()), float(x.max()), xp.bincount(bins, minlength=_BINS))

    def merge(self, other: Histogram) -> None:
        self.low, self.high = float(np.minimum(self.low, other.low)), float(np.maximum(self.high, other.high))
        self.counts += other.counts

    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    def occupied(self) -> tuple[np.ndarray, np.ndarray]:
        """The middles of the bins that are not empty, in rising order, and their counts."""
        counts = to_device(self.counts, "cpu")
        bins = np.flatnonzero(counts)
        middles = ((bins.astype(np.uint32) << 16) | 0x8000).view(np.float32).astype(np.float64)
        order = np.argsort(middles)
        return np.clip(middles[order], self.low, self.high), counts[bins[order]]
