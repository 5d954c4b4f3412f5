"""Scale search: the candidate scales for each block of a weight, and the one with the least error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.algorithms.ranges import range_estimator
from quantkit.quant import Scheme, blocks, headroom, quantization
from quantkit.quant.arrays import Array, Shape, namespace, to_device
from quantkit.quant.ggml_search import GgmlSearch
from quantkit.quant.number_formats import GgmlFormat
from quantkit.quant.scale_format import round_to_f16
from quantkit.quant.scheme import grid_shape
from quantkit.quant.settings import Settings

_SEARCH_ELEMENTS = 1 << 15  # with their temporaries, these stay in a core's L2 cache


@dataclass(frozen=True, eq=False)
class Grid:
    """A quantization grid for each block: its scale, rounded as it will be stored, and its zero point or offset."""

    scales: Array  # float32
    zero_points: Array | None
    offsets: Array | None = None

    def map(self, change: Callable[[Array], Array]) -> Grid:
        return Grid(*(None if part is None else change(part) for part in (self.scales, self.zero_points, self.offsets)))

    def __getitem__(self, index: object) -> Grid:
        return self.map(lambda part: part[index])

    def reshape(self, shape: Shape) -> Grid:
        return self.map(lambda part: part.reshape(shape))


# The grids to try on [block size, count] weights, given also the block's index in a row and each column's importance.
Candidates = Callable[[Array, int, Array], Grid]


@dataclass(frozen=True, eq=False)
class ScaleSearch:
    """The scale search of one weight, which will be stored in `scheme`."""

    settings: Settings
    scheme: Scheme
    keeps_headroom: bool = False
    per_tensor: Grid | None = None  # found beforehand, as no tile holds the whole tensor

    def block_shape(self, shape: Shape) -> Shape:
        """Of weights that are [outputs, kernel positions, inputs]."""
        size = self.scheme.block_size
        return (size, 1, size) if self.scheme.granularity == "tile" else self.scheme.block_shape(shape)

    def grid_for(self, low: Array, high: Array) -> Grid:
        scheme, scale_format = self.scheme, self.settings.scale_format
        scales = scale_format.round(quantization.scales_for(low, high, scheme, scale_format.positive))
        if scheme.scale_dtype == "f16":
            scales = round_to_f16(scales)
        return Grid(scales, quantization.zero_points_for(low, scales, scheme))

    def candidates(self, columns: Array) -> Grid:
        """The [candidates, count] grids to try on [block size, count] weights, of which each column is a block."""
        xp = namespace(columns)
        low, high = xp.minimum(columns.min(axis=0), 0), xp.maximum(columns.max(axis=0), 0)
        lows, highs = range_estimator(self.settings, self.scheme).for_blocks(columns, low, high)
        with np.errstate(over="ignore", under="ignore"):
            return self.grid_for(xp.nan_to_num(lows), xp.nan_to_num(highs))

    def candidates_for(self, weight_rows: Array) -> Candidates:
        """For quantizing these rows a block at a time. The scales of any super-blocks are fixed here, beforehand."""
        if not isinstance(self.scheme.format, GgmlFormat):
            return lambda columns, block, importance: self.candidates(columns)
        supers = (search := GgmlSearch(self.scheme.format)).super_scales(weight_rows)

        def candidates(columns: Array, block: int, importance: Array) -> Grid:
            own = supers and (supers[0][:, block], None if supers[1] is None else supers[1][:, block])
            scales, offsets = search.candidates(columns, (importance / importance.mean())[:, None], own)
            return Grid(scales, None, offsets)

        return candidates

    def best_grid(self, weights: Array, importance: Array | None = None) -> Grid:
        """The best grids for RTN on [outputs, kernel positions, inputs]. `importance` weighs each input's error."""
        if self.per_tensor is not None:
            return self.per_tensor[:, None, None]
        if isinstance(self.scheme.format, GgmlFormat):
            scales, offsets = GgmlSearch(self.scheme.format).best(weights[:, 0], importance)
            return Grid(scales, None, offsets)[:, None]
        xp, block_shape = namespace(weights), self.block_shape(weights.shape)
        shape = grid_shape(weights.shape, block_shape)

        def as_columns(values: Array) -> Array:
            return blocks.split(values, block_shape).transpose(1, 3, 5, 0, 2, 4).reshape(-1, np.prod(shape))

        columns = xp.ascontiguousarray(as_columns(weights))
        grids = self.candidates(columns)
        if len(grids.scales) == 1:
            grid = grids[0]
        else:
            if importance is not None:
                importance = as_columns(xp.broadcast_to(importance, weights.shape))
            errors = self._squared_errors(columns, grids, importance)
            grid = grids[best_candidate(errors, grids.scales), xp.arange(columns.shape[1])]
        if self.keeps_headroom:
            widened = headroom.widen_scales(to_device(grid.scales, "cpu"), to_device(weights, "cpu"), -1)
            high = xp.asarray(widened) * np.float32(self.scheme.format.largest)
            grid = self.grid_for(xp.zeros_like(high), high)
        return grid.reshape(shape)

    def _squared_errors(self, columns: Array, grids: Grid, importance: Array | None) -> Array:
        """The [candidates, count] sums of squared errors, each in units of its own scale."""
        xp = namespace(columns)
        errors = xp.empty(grids.scales.shape, np.float32)
        step = max(_SEARCH_ELEMENTS // len(columns), 16) if xp is np else columns.shape[1]
        for start in range(0, columns.shape[1], step):
            span = slice(start, start + step)
            part = xp.ascontiguousarray(columns[:, span])
            nearest = xp.empty_like(part)
            for index in range(len(errors)):
                grid = grids[index, span]
                error = part / quantization.divisors(grid.scales)
                self.scheme.format.nearest(grid.zero_points, self.scheme.affine)(error, nearest)
                error -= nearest
                error *= error
                errors[index, span] = (error if importance is None else error * importance[:, span]).sum(axis=0)
        return errors


def best_candidate(errors: Array, scales: Array) -> Array:
    """Each block's index into [candidates, count] squared errors, which are in units of each candidate's scale."""
    return (errors * (scales / quantization.divisors(scales[:1])) ** 2).argmin(axis=0)
