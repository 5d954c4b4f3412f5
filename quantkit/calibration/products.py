"""Linear algebra on either device, whose bits do not depend on the number of threads."""

from __future__ import annotations

from quantkit.execution import Threads
from quantkit.execution.blas import single_threaded
from quantkit.quant.arrays import Array, device_of, namespace

_TILE = 384


def _spans(size: int) -> list[slice]:
    return [slice(start, min(start + _TILE, size)) for start in range(0, size, _TILE)]


def gram(x: Array, threads: int) -> Array:
    """x.T @ x. On the CPU only the tiles of one triangle are computed."""
    if device_of(x) != "cpu":
        return x.T @ x
    result = namespace(x).empty((x.shape[1], x.shape[1]), x.dtype)

    def fill(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        product = x[:, rows].T @ x[:, columns]
        result[rows, columns], result[columns, rows] = product, product.T

    spans = _spans(x.shape[1])
    tiles = [(rows, columns) for index, rows in enumerate(spans) for columns in spans[: index + 1]]
    with single_threaded():
        list(Threads(min(threads, len(tiles))).map(fill, tiles))
    return result


def cholesky_in_place(matrix: Array) -> None:
    """Leave L in the lower triangle, where matrix = L @ L.T. LAPACK's own routine would hold two float64 copies."""
    xp = namespace(matrix)
    with single_threaded():
        for span in _spans(len(matrix)):
            start, size = span.start, span.stop - span.start
            panel = matrix[start:, span] - matrix[start:, :start] @ matrix[span, :start].T
            corner = xp.linalg.cholesky(panel[:size].astype(xp.float64))
            matrix[span, span] = corner
            matrix[span.stop :, span] = panel[size:] @ xp.linalg.inv(corner).T.astype(matrix.dtype)
