"""GPTQ (arXiv:2210.17323): weight columns are quantized in turn, and those still to come make up for each one's error.

With the Hessian H = X^T X written as (I + U) D (I + U)^T, for U strictly upper, the output error is the sum over k of
D_k (t_k - q_k)^2, where t_k = w_k + sum over j < k of (w_j - q_j) U_jk. So column k takes the value nearest to t_k.
This LDL form gives the paper's result from one Cholesky factorization, with no inverse of the Hessian.
A group is a `Scheme`'s block: the weights that share a scale.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantkit.algorithms.base import Algorithm, Statistic, WeightJob
from quantkit.algorithms.scale_search import Candidates, Grid, ScaleSearch, best_candidate
from quantkit.execution.blas import single_threaded
from quantkit.quant import InputPlan, Scheme
from quantkit.quant.arrays import Array, namespace, to_device
from quantkit.quant.quantization import divisors
from quantkit.quant.roles import TensorInfo
from quantkit.quant.settings import Settings

_DAMPING = 0.01  # of the Hessian's mean diagonal
_SHRINKAGE = 0.5  # more damping for few tokens: the diagonal is multiplied by 1 + this * columns / tokens
_LAZY_BATCH = 32  # the paper's lazy batch size B, in columns; with group-wise scales, the group size is used instead
_CHUNK_ROWS = 256
_CHOLESKY_TILE = 384


class Gptq(Algorithm):
    name, title = "gptq", "GPTQ"
    statistics, min_tokens = Statistic.HESSIAN, 500

    def applies_to(self, tensor: TensorInfo, settings: Settings) -> bool:
        return tensor.is_dense

    def solver(self, job: WeightJob, search: ScaleSearch) -> GptqSolver | None:
        moments, matrix, scheme = job.moments, job.matrix, search.scheme
        if moments is None or moments.hessian is None:
            return None
        group_size = scheme.block_size if scheme.granularity in ("block", "tile") else None
        factor = HessianFactor.of(moments.hessian, moments.hessian_samples, job.plan, matrix.inputs, group_size)
        if factor is None:
            return None
        return GptqSolver(factor, search, matrix.kernel_positions * matrix.inputs // len(factor.order))


@dataclass(frozen=True, eq=False)
class GptqSolver:
    factor: HessianFactor
    search: ScaleSearch
    rows_per_output: int  # more than one for a convolution whose Hessian spans one kernel position

    def solve(self, weights: Array) -> tuple[Array, Grid]:
        """A group's scale is searched when its turn comes. Any other scale is fixed beforehand."""
        weight_rows, scheme = weights.reshape(-1, len(self.factor.order)), self.search.scheme
        if scheme.granularity == "block":
            codes, grid = quantize_columns(weight_rows, self.factor, scheme, self.search.candidates_for(weight_rows))
            return codes.reshape(weights.shape), grid.reshape((*weights.shape[:2], -1))
        grid = self.search.best_grid(weights)
        if scheme.granularity == "tile":
            tiles = grid[namespace(weights).arange(len(weights)) // scheme.block_size, 0]
            codes, _ = quantize_columns(weight_rows, self.factor, scheme, lambda _, tile, __: tiles[None, :, tile])
            return codes.reshape(weights.shape), grid
        of_each_row = grid[
            namespace(weight_rows).arange(len(weight_rows)) // (len(weight_rows) // len(grid.scales))
        ].reshape((1, -1))
        codes, _ = quantize_columns(weight_rows, self.factor, scheme, lambda *_: of_each_row)
        return codes.reshape(weights.shape), grid


@dataclass(frozen=True, eq=False)
class HessianFactor:
    """The damped Hessian's U and D, with its columns in activation order."""

    order: np.ndarray
    column_batches: list[slice]  # of that order
    upper: Array  # I + U, in the upper triangle
    diagonal: Array
    peak: float  # the Hessian was divided by this

    @classmethod
    def of(
        cls,
        hessian: Array,
        sample_count: int,
        plan: InputPlan,
        inputs: int,
        group_size: int | None,
        damping: float = _DAMPING,
        batch_size: int = _LAZY_BATCH,
    ) -> HessianFactor | None:
        """Factor the Hessian of so many tokens or patches, after `plan`'s transforms. None if it is all zero."""
        xp = namespace(hessian)
        peak = hessian.diagonal().max()
        if not peak > np.finfo(np.float32).tiny:
            return None
        hessian = hessian / peak
        for side in (hessian, hessian.T) if plan.transforms else ():
            _map_rows(side, lambda chunk: plan.on_inputs(chunk.reshape(-1, inputs)).reshape(chunk.shape))
        diagonal = to_device(hessian.diagonal(), "cpu").astype(np.float64)
        order, column_batches = _activation_order(diagonal, inputs, group_size, batch_size)
        backwards = xp.asarray(order[::-1])  # the lower factor of the reversed matrix is the upper one of this
        for side in (hessian, hessian.T):
            _map_rows(side, lambda chunk: chunk[:, backwards])
        damped = diagonal * (1 + _SHRINKAGE * len(diagonal) / sample_count) + damping * diagonal.mean()
        xp.fill_diagonal(hessian, xp.asarray(damped[order[::-1]], dtype=np.float32))
        cholesky_in_place(hessian)
        pivots = hessian.diagonal().copy()
        hessian /= pivots
        return cls(order, column_batches, hessian[::-1, ::-1], pivots[::-1] ** 2, float(peak))

    @cached_property
    def inverses(self) -> list[Array]:
        """For each column batch, the inverse of its block on the diagonal of I + U."""
        xp = namespace(self.upper)
        with single_threaded():
            return [xp.linalg.inv(xp.triu(self.upper[span, span])) for span in self.column_batches]

    def compensation(self, errors: Array, batch: int) -> Array:
        """What a column batch adds to its weights, to make up for the [columns, count] errors of those before it."""
        span = self.column_batches[batch]
        above = namespace(errors).ascontiguousarray(self.upper[: span.start, span])
        return self.inverses[batch].T @ (above.T @ errors[: span.start])

    def solve(self, rows: Array) -> Array:
        """rows @ H^-1, for the damped Hessian, by substitution backwards and then forwards."""
        xp, order = namespace(rows), namespace(rows).asarray(self.order)
        columns = xp.ascontiguousarray(rows.T[order] / self.peak)
        with single_threaded():
            for span, inverse in zip(self.column_batches[::-1], self.inverses[::-1], strict=True):
                later = xp.ascontiguousarray(self.upper[span, span.stop :]) @ columns[span.stop :]
                columns[span] = inverse @ (columns[span] - later)
            columns /= self.diagonal[:, None]
            for batch, span in enumerate(self.column_batches):
                columns[span] = self.inverses[batch].T @ columns[span] - self.compensation(columns, batch)
        return columns[xp.argsort(order)].T


def _activation_order(
    diagonal: np.ndarray, inputs: int, group_size: int | None, batch_size: int
) -> tuple[np.ndarray, list[slice]]:
    """The column order (act-order) and its lazy batches. The largest inputs go first, and groups stay together."""
    falling, count = np.argsort(-diagonal, kind="stable"), len(diagonal)
    if group_size is None:
        return falling, [slice(start, min(start + batch_size, count)) for start in range(0, count, batch_size)]
    position, channel = np.divmod(np.arange(count), inputs)
    group = position * -(-inputs // group_size) + channel // group_size
    sizes = np.bincount(group)
    groups = np.argsort(-np.bincount(group, diagonal) / sizes, kind="stable")
    order = falling[np.argsort(np.argsort(groups)[group[falling]], kind="stable")]
    ends = np.cumsum(sizes[groups])
    return order, [slice(int(end - size), int(end)) for end, size in zip(ends, sizes[groups], strict=True)]


def quantize_columns(
    weight_rows: Array, factor: HessianFactor, scheme: Scheme, candidates: Candidates
) -> tuple[Array, Grid]:
    """The codes of [count, width] weights, and the [count, column batches] grids in their stored order.

    `candidates` gives the grids to try on a column batch's [columns, count] weights, as earlier errors have moved them.
    """
    xp, order, upper = namespace(weight_rows), factor.order, factor.upper
    weights = xp.ascontiguousarray(weight_rows.T[xp.asarray(order)])
    errors, codes, chosen = xp.empty_like(weights), xp.empty(weights.shape, np.int8), {}
    with single_threaded(), np.errstate(under="ignore"):
        for batch, span in enumerate(factor.column_batches):
            diagonal_block, targets = upper[span, span], weights[span] + factor.compensation(errors, batch)
            grids = candidates(targets, int(order[span].min()) // scheme.block_size, factor.diagonal[span])
            values, grid = _quantize_column_batch(targets, diagonal_block, factor.diagonal[span], grids, scheme)
            errors[span] = weights[span] - values * grid.scales
            if grid.offsets is not None:
                errors[span] -= grid.offsets
            encoded = scheme.format.encode(values)
            codes[xp.asarray(order[span])] = encoded if grid.zero_points is None else encoded + grid.zero_points
            chosen[int(order[span].min())] = grid
    stored = [chosen[first] for first in sorted(chosen)]
    zero_points = xp.stack([grid.zero_points for grid in stored]).T if scheme.affine else None
    offsets = xp.stack([grid.offsets for grid in stored]).T if scheme.format.has_offsets else None
    return codes.T, Grid(xp.stack([grid.scales for grid in stored]).T, zero_points, offsets)


def _quantize_column_batch(
    targets: Array, diagonal_block: Array, diagonal: Array, grids: Grid, scheme: Scheme
) -> tuple[Array, Grid]:
    """Run GPTQ under every candidate grid at once, and keep each output's best. Values are in units of their scale."""
    xp, (tried, count) = namespace(targets), grids.scales.shape
    shifted = targets[:, None] if grids.offsets is None else targets[:, None] - grids.offsets
    steps = (shifted / divisors(grids.scales)).reshape(len(targets), -1)
    factors = xp.ascontiguousarray(diagonal_block.T)
    values, compensated = _round_columns(steps, factors, grids.reshape((-1,)).zero_points, scheme)
    if tried == 1:
        return values, grids[0]
    compensated -= values
    compensated *= compensated
    best, outputs = best_candidate((diagonal @ compensated).reshape(tried, count), grids.scales), xp.arange(count)
    return values.take(best * count + outputs, axis=1), grids[best, outputs]


def _round_columns(errors: Array, factors: Array, zero_points: Array | None, scheme: Scheme) -> tuple[Array, Array]:
    """Each column's values, and its compensated targets. Row k of `errors` is its target until it is rounded."""
    xp = namespace(errors)
    if xp is not np and (bounds := scheme.format.integer_bounds(scheme.affine)):
        from quantkit.backends.cuda.gptq import round_columns

        return round_columns(errors, factors, zero_points, bounds)
    values, compensated = xp.empty_like(errors), xp.empty_like(errors)
    nearest = scheme.format.nearest(zero_points, scheme.affine)
    for k in range(len(errors)):
        nearest(xp.dot(factors[k, : k + 1], errors[: k + 1], out=compensated[k]), values[k])
        errors[k] -= values[k]
    return values, compensated


def _map_rows(matrix: Array, change: Callable[[Array], Array]) -> None:
    """Apply `change` in place, a few rows at a time, so that no second Hessian is held."""
    for start in range(0, len(matrix), _CHUNK_ROWS):
        matrix[start : start + _CHUNK_ROWS] = change(matrix[start : start + _CHUNK_ROWS])


def cholesky_in_place(matrix: Array) -> None:
    """Leave L in the lower triangle, where matrix = L @ L.T. LAPACK's own routine would hold two float64 copies."""
    xp = namespace(matrix)
    with single_threaded():
        for start in range(0, len(matrix), _CHOLESKY_TILE):
            span = slice(start, min(start + _CHOLESKY_TILE, len(matrix)))
            size = span.stop - start
            panel = matrix[start:, span] - matrix[start:, :start] @ matrix[span, :start].T
            corner = xp.linalg.cholesky(panel[:size].astype(xp.float64))
            matrix[span, span] = corner
            matrix[span.stop :, span] = panel[size:] @ xp.linalg.inv(corner).T.astype(matrix.dtype)
