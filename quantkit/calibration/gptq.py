"""GPTQ: inputs are rounded one after another, and each one's error is made up for by those still to come.

With the inputs' Hessian written as (I + U) D (I + U)^T, for U strictly upper, the output error is the sum over k of
D_k (t_k - q_k)^2, where t_k = w_k + sum over j < k of (w_j - q_j) U_jk. So column k is rounded to the code nearest t_k.
This form needs one Cholesky factor and no inverse of the Hessian.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.products import cholesky_in_place
from quantkit.calibration.scales import Grid, divisors, least, step_bounds
from quantkit.execution.blas import single_threaded
from quantkit.quant import InputPlan, Scheme
from quantkit.quant.arrays import Array, namespace, to_device

_DAMPING = 0.01
_SHRINKAGE = 0.5
_RUN = 32
_PIECE_ROWS = 256


@dataclass(frozen=True, eq=False)
class Feedback:
    """A factored Hessian, in the order in which its inputs are rounded."""

    order: np.ndarray
    runs: list[slice]  # of that order; with blocks, each is one block
    carry: Array  # U, in the upper triangle
    cost: Array  # D

    @classmethod
    def of(cls, products: Array, count: int, plan: InputPlan, inputs: int, block: int | None) -> Feedback | None:
        """From the sum of `count` rows' products, as they were before `plan`. None where every input was zero."""
        xp = namespace(products)
        peak = products.diagonal().max()
        if not peak > np.finfo(np.float32).tiny:
            return None
        hessian = products / peak
        _transform(hessian, plan, inputs)
        energy = to_device(hessian.diagonal(), "cpu").astype(np.float64)
        order, runs = _order(energy, inputs, block)
        backwards = xp.asarray(order[::-1])
        _apply_to_rows(hessian, lambda rows: rows[:, backwards])
        _apply_to_rows(hessian.T, lambda rows: rows[:, backwards])
        # Few rows show correlations that other data will not have, so the diagonal is trusted more.
        trusted = energy * (1 + _SHRINKAGE * len(energy) / count) + _DAMPING * energy.mean()
        xp.fill_diagonal(hessian, xp.asarray(trusted[order[::-1]], dtype=np.float32))
        cholesky_in_place(hessian)
        pivots = hessian.diagonal().copy()
        hessian /= pivots
        return cls(order, runs, hessian[::-1, ::-1], pivots[::-1] ** 2)

    def round(self, rows: Array, scheme: Scheme, grids: Callable[[Array], Grid]) -> tuple[Array, Grid]:
        """Codes for [count, width] weights, and each run's [runs, count] grid, with the runs in their stored order.

        `grids` gives the candidates for a run's [extent, count] values, as earlier errors have moved them.
        """
        xp = namespace(rows)
        weights = xp.ascontiguousarray(rows.T[xp.asarray(self.order)])
        errors, codes, chosen = xp.empty_like(weights), xp.empty(weights.shape, np.int8), {}
        with single_threaded(), np.errstate(under="ignore"):
            for run in self.runs:
                within = xp.triu(self.carry[run, run])
                owed = xp.ascontiguousarray(self.carry[: run.start, run]).T @ errors[: run.start]
                targets = weights[run] + xp.linalg.inv(within).T @ owed
                steps, grid = _round_run(targets, within, self.cost[run], grids(targets), scheme)
                errors[run] = weights[run] - steps * grid.scales
                codes[xp.asarray(self.order[run])] = steps if grid.zero_points is None else steps + grid.zero_points
                chosen[int(self.order[run].min())] = grid
        stored = [chosen[first] for first in sorted(chosen)]
        points = xp.stack([grid.zero_points for grid in stored]) if scheme.affine else None
        return codes.T, Grid(xp.stack([grid.scales for grid in stored]), points)


def _apply_to_rows(matrix: Array, change: Callable[[Array], Array]) -> None:
    for start in range(0, len(matrix), _PIECE_ROWS):
        matrix[start : start + _PIECE_ROWS] = change(matrix[start : start + _PIECE_ROWS])


def _transform(hessian: Array, plan: InputPlan, inputs: int) -> None:
    for side in (hessian, hessian.T) if plan.transforms else ():
        _apply_to_rows(side, lambda rows: plan.on_inputs(rows.reshape(-1, inputs)).reshape(rows.shape))


def _order(energy: np.ndarray, inputs: int, block: int | None) -> tuple[np.ndarray, list[slice]]:
    """Loud inputs go first, while there are many left to make up for them. A block's inputs stay together."""
    falling = np.argsort(-energy, kind="stable")
    if block is None:
        return falling, [slice(start, min(start + _RUN, len(energy))) for start in range(0, len(energy), _RUN)]
    tap, channel = np.divmod(np.arange(len(energy)), inputs)
    owner = tap * -(-inputs // block) + channel // block
    sizes = np.bincount(owner)
    blocks = np.argsort(-np.bincount(owner, energy) / sizes, kind="stable")
    order = falling[np.argsort(np.argsort(blocks)[owner[falling]], kind="stable")]
    ends = np.cumsum(sizes[blocks])
    return order, [slice(int(end - size), int(end)) for end, size in zip(ends, sizes[blocks], strict=True)]


def _round_run(targets: Array, within: Array, cost: Array, grids: Grid, scheme: Scheme) -> tuple[Array, Grid]:
    """Round the run under every candidate at once, counting in steps of its scale, and keep each output's best."""
    xp = namespace(targets)
    tried, count = grids.scales.shape
    extent = len(targets)
    misses = (targets[:, None] / divisors(grids.scales)).reshape(extent, -1)  # the targets, until each is rounded
    steps, loss = xp.empty_like(misses), xp.empty_like(misses)
    low, high = (bound.ravel() if bound.ndim else bound for bound in step_bounds(grids, scheme))
    columns = xp.ascontiguousarray(within.T)
    for k in range(extent):
        wanted = xp.dot(columns[k, : k + 1], misses[: k + 1], out=loss[k])
        nearest = xp.rint(wanted, out=steps[k])
        xp.minimum(xp.maximum(nearest, low, out=nearest), high, out=nearest)
        misses[k] -= nearest
    if tried == 1:
        return steps, grids.pick(0)
    loss -= steps
    loss *= loss
    best, outputs = least((cost @ loss).reshape(tried, count), grids.scales), xp.arange(count)
    return steps.take(best * count + outputs, axis=1), grids.pick((best, outputs))
