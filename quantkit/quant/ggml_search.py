"""The scale search of a `GgmlFormat`. Its arrays are [block size, blocks], with a block in each column."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quantkit.quant.arrays import Array, namespace
from quantkit.quant.number_formats.ggml import GgmlFormat, Iq4
from quantkit.quant.quantization import divisors
from quantkit.quant.scale_format import round_to_f16

_CHUNK_ELEMENTS = 1 << 16  # with their temporaries, these stay in a core's L2 cache
_NEAR = 0.02  # how far apart neighbouring scales are, where they can be that close
# The steps from a least-squares fit that are tried: of the scale alone, and of the scale and the offset.
_SCALE_STEPS = ((0, 0), (1, 0), (-1, 0), (2, 0), (-2, 0))
_OFFSET_STEPS = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1))

Fit = tuple[Array, Array | None]  # scales and offsets


@dataclass(frozen=True, eq=False)
class GgmlSearch:
    format: GgmlFormat

    def best(self, weights: Array, importance: Array | None = None) -> Fit:
        """The [rows, blocks] scales and offsets for RTN on [rows, inputs]. `importance` weighs each input's error."""
        xp = namespace(weights)
        step = max(_CHUNK_ELEMENTS // weights.shape[1], 1) if xp is np else len(weights)
        fits = [self._best(weights[start : start + step], importance) for start in range(0, len(weights), step)]
        scales, offsets = (
            None if parts[0] is None else xp.concatenate(parts).reshape(len(weights), -1)
            for parts in zip(*fits, strict=True)
        )
        return scales, offsets

    def _best(self, weights: Array, importance: Array | None) -> Fit:
        xp, columns = namespace(weights), self._columns(weights)
        importance = None if importance is None else self._columns(xp.broadcast_to(importance, weights.shape))
        fit = self.least_squares(columns, importance)
        if self.format.multiples is None:
            return round_to_f16(fit[0]), None if fit[1] is None else round_to_f16(fit[1])
        scales, offsets = self.neighbours(
            fit, self._super_scales(fit), _OFFSET_STEPS if self.format.has_offsets else _SCALE_STEPS[:3]
        )
        errors, nearest, rounded = xp.empty_like(scales), self.format.nearest(None, False), xp.empty_like(columns)
        for index, scale in enumerate(scales):
            error = (columns if offsets is None else columns - offsets[index]) * (1 / divisors(scale))
            nearest(error, rounded)
            error -= rounded
            errors[index] = _dot(error if importance is None else error * importance, error)
        best = (errors * (scales / divisors(scales[:1])) ** 2).argmin(axis=0), xp.arange(columns.shape[1])
        return scales[best], None if offsets is None else offsets[best]

    def _columns(self, weights: Array) -> Array:
        return namespace(weights).ascontiguousarray(weights.reshape(-1, self.format.fixed_block).T, np.float32)

    def super_scales(self, weights: Array) -> Fit | None:
        """For each block of [rows, inputs], its super-block's f16 scale and offset. None if the format has none."""
        if self.format.multiples is None:
            return None
        fit = self._super_scales(self.least_squares(self._columns(weights), None, coarse=True))
        return fit[0].reshape(len(weights), -1), None if fit[1] is None else fit[1].reshape(len(weights), -1)

    def _super_scales(self, fit: Fit) -> Fit:
        assert self.format.multiples is not None
        xp, count = namespace(fit[0]), self.format.row_multiple // self.format.fixed_block
        widest = np.float32(self.format.multiples[0] or self.format.multiples[1])

        def of(values: Array) -> Array:
            grouped = xp.ascontiguousarray(values.reshape(-1, count).T)
            return xp.repeat(round_to_f16(_signed_peak(grouped) / widest), count)

        return of(fit[0]), None if fit[1] is None else of(fit[1])

    def candidates(self, columns: Array, importance: Array, supers: Fit | None) -> Fit:
        """The [candidates, blocks] scales and offsets to try, all of which the format can store."""
        steps = _OFFSET_STEPS if self.format.has_offsets else _SCALE_STEPS
        return self.neighbours(self.least_squares(columns, importance, coarse=True), supers, steps)

    def neighbours(self, fit: Fit, supers: Fit | None, steps: tuple[tuple[int, int], ...]) -> Fit:
        xp = namespace(fit[0])
        found = []
        for index, (values, moves) in enumerate(zip(fit, xp.asarray(steps, np.float32).T[..., None], strict=True)):
            if values is None or supers is None:
                found.append(None if values is None else round_to_f16(values * (1 + np.float32(_NEAR) * moves)))
                continue
            assert self.format.multiples is not None
            exact = values / divisors(supers[index])
            whole = xp.rint(exact) + moves * xp.maximum(xp.rint(abs(exact) * np.float32(_NEAR)), 1)
            whole = whole.clip(*self.format.multiples)
            # A block with a scale of zero would seem to have no error.
            found.append((whole if index else xp.where(whole == 0, np.float32(1), whole)) * supers[index])
        return found[0], found[1]

    @np.errstate(all="ignore")
    def least_squares(self, columns: Array, importance: Array | None, coarse: bool = False) -> Fit:
        """Round with several grids, fit the scale and offset to each result, and keep each block's best fit."""
        if self.format.has_offsets:
            return self._with_offsets(columns, importance, coarse)
        xp, peak, (low, high) = namespace(columns), _signed_peak(columns), self.format.bounds
        unit, nearest = columns / divisors(peak), self.format.nearest(None, False)
        weighted = unit if importance is None else unit * importance
        # What the peak is taken to. With integers, either end of the range gives the same but for one more code.
        if isinstance(self.format, Iq4):
            reaches = [end * ratio for end in (low, high) for ratio in (0.9, 0.95, 1, 1.04, 1.08, 1.14)]
        else:
            reaches = [low + extra * max(-low / 16, 1) for extra in (-0.9, -0.6, -0.3, 0, 0.3, 0.6, 0.9, 1.2)]
        rounded, products, squares = xp.empty_like(unit), [], []
        for reach in reaches[:: 1 + coarse]:
            nearest(xp.multiply(unit, np.float32(reach), out=rounded), rounded)
            products.append(_dot(weighted, rounded))
            squares.append(_dot(rounded if importance is None else rounded * importance, rounded))
        scales = xp.stack(products) / divisors(xp.stack(squares))
        return scales[(scales * xp.stack(products)).argmax(axis=0), xp.arange(len(peak))] * peak, None

    def _with_offsets(self, columns: Array, importance: Array | None, coarse: bool) -> Fit:
        xp, top, nearest = namespace(columns), self.format.bounds[1], self.format.nearest(None, False)
        low = xp.minimum(columns.min(axis=0), 0)
        size = columns.max(axis=0) - low
        unit = (columns - low) / divisors(size)
        total = len(unit) if importance is None else importance.sum(axis=0)
        mean = (unit if importance is None else unit * importance).sum(axis=0) / total
        centred = unit - mean if importance is None else (unit - mean) * importance
        rounded, sums = xp.empty_like(unit), []
        # How many steps each end of the block's range lies outside the grid.
        ends = (0, 0.4) if coarse else (-0.3, 0, 0.3, 0.6)
        for below, above in ((a, b) for a in ends for b in ends if abs(a - b) < 0.7):
            xp.multiply(unit, np.float32(top + below + above), out=rounded)
            nearest(xp.subtract(rounded, np.float32(below), out=rounded), rounded)
            weighted = rounded if importance is None else rounded * importance
            sums.append(xp.stack([weighted.sum(axis=0), _dot(weighted, rounded), _dot(centred, rounded)]))
        codes, squares, products = xp.stack(sums, axis=1)
        variances = squares - codes * codes / total
        scales = xp.where(variances > 1e-4 * squares, products / variances, 0)
        best = (scales * products).argmax(axis=0), xp.arange(len(low))
        scales, offsets = scales[best] * size, low + size * (mean - scales[best] * codes[best] / total)
        is_sound = (scales > 0) & (offsets <= 0)  # the offsets of a super-block share their sign
        return xp.where(is_sound, scales, size / np.float32(top)), xp.where(is_sound, offsets, low)


def _signed_peak(columns: Array) -> Array:
    low, high = columns.min(axis=0), columns.max(axis=0)
    return namespace(columns).where(-low >= high, low, high)


def _dot(a: Array, b: Array) -> Array:
    return namespace(a).einsum("ij,ij->j", a, b)
