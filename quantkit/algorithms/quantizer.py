"""Quantizing one weight, a tile of output channels at a time, into a scratch file where it waits for the writer."""

from __future__ import annotations

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantkit.algorithms.base import WeightJob
from quantkit.algorithms.matrix import Matrix
from quantkit.algorithms.ranges import choose_range
from quantkit.algorithms.rtn import RoundToNearest
from quantkit.algorithms.scale_search import ScaleSearch
from quantkit.algorithms.statistics import Histogram
from quantkit.base.errors import InputError, brief
from quantkit.checkpoint.container import read_header, write_streams
from quantkit.checkpoint.format import QTensorMetadata, StoredQTensor
from quantkit.checkpoint.stored import StoredTensor
from quantkit.execution import Threads
from quantkit.quant import QTensor, Scheme, headroom, quantization
from quantkit.quant.arrays import Array, namespace, to_device
from quantkit.quant.ggml_layout import own_layout
from quantkit.quant.scale_format import overflows_f16

# Rows in a tile: enough to outweigh Python's cost for each column, and on the CPU few enough for the cache.
TILE_ROWS = {"cpu": 768, "cuda": 16384}


@dataclass(frozen=True)
class Quantizer:
    """Quantizes a job's weight on `device`, and writes the result to `folder`."""

    folder: Path
    device: str = "cpu"
    threads: int = 1

    def __call__(self, job: WeightJob) -> StoredQTensor:
        matrix, info, search = job.matrix, job.matrix.info, self._scale_search(job)
        solvers = (algorithm.solver(job, search) for algorithm in job.algorithms)
        solver, scheme = next(filter(None, solvers), None) or RoundToNearest(job, search), search.scheme

        def quantize_tile(outputs: slice) -> QTensor:
            weights, own = self._weights(job, outputs), solver
            for algorithm in job.algorithms:
                weights, own = algorithm.target(job, solver, weights, outputs), algorithm.wrapped(job, own, outputs)
            codes, grid = own.solve(weights)
            scales = grid.scales.astype(np.float16 if scheme.scale_dtype == "f16" else np.float32)
            tile = QTensor(codes, scales, grid.zero_points, scheme, search.block_shape(codes.shape), grid.offsets).to(
                "cpu"
            )
            return headroom.clip_pairs(tile, -1) if search.keeps_headroom else tile

        unit = scheme.block_size if scheme.granularity == "tile" else 1
        rows = max(TILE_ROWS[self.device] // solver.rows_per_output // unit, 1) * unit
        if hessian := job.output_hessian:  # whole blocks of it. On the CPU, one block a tile keeps the threads busy
            rows = hessian.block_size * (1 if self.device == "cpu" else max(rows // hessian.block_size, 1))
        spans = matrix.spans(rows)
        tiles = Threads(min(self.threads, len(spans))).map(quantize_tile, spans)
        dtype = matrix.source.dtype if isinstance(matrix.source, StoredTensor) else "F32"
        plan = replace(job.plan, transforms=job.plan.transforms[1:] if job.folded else job.plan.transforms)
        block_shape = scheme.block_shape(info.shape, info.input_axis)
        description = QTensorMetadata(scheme, info.shape, block_shape, info.input_axis, plan, dtype)
        parts = {name: kind for name, kind in description.parts().items() if name not in description.multipliers()}
        file = self.folder / f"{uuid.uuid4().hex}.spill"
        write_streams(file, parts, {}, _stored_parts(tiles, matrix, scheme))
        return StoredQTensor(description, dict(read_header(file).tensors))

    def _weights(self, job: WeightJob, outputs: slice) -> Array:
        """A tile's float32 weights, after the plan's transforms."""
        with np.errstate(all="ignore"):
            weights = job.plan.on_weights(to_device(job.matrix.read(outputs), self.device))
        if not namespace(weights).isfinite(weights).all():
            job.matrix.summary()  # refuses a weight that was not finite to begin with
            raise InputError(f"{brief(job.name)} overflows when it is transformed. --exclude this tensor.")
        return namespace(weights).ascontiguousarray(weights)

    def _scale_search(self, job: WeightJob) -> ScaleSearch:
        settings, scheme = job.settings, _stored_scheme(job)
        search = ScaleSearch(settings, scheme, settings.keeps_headroom(job.matrix.info))
        if scheme.granularity != "tensor":
            return search
        histograms = (Histogram.of(self._weights(job, span)) for span in job.matrix.spans())
        total = next(histograms)
        for histogram in histograms:
            total.merge(histogram)
        low, high = to_device(np.array(choose_range(total, settings, scheme), np.float32)[:, None], self.device)
        return replace(search, per_tensor=search.grid_for(low, high))


def _stored_scheme(job: WeightJob) -> Scheme:
    """The job's scheme, with f32 scales where f16 cannot hold the largest, unless the target format has no others."""
    scheme = job.settings.scheme_for(job.matrix.info)
    if scheme.scale_dtype == "f32" or job.settings.scale_format.dtype == "F16":
        return scheme
    peak = job.matrix.summary().peak
    fits = quantization.fits_f16(np.array(peak / scheme.format.largest)) and not overflows_f16(scheme, peak)
    return scheme if fits else replace(scheme, scale_dtype="f32")


def _stored_parts(tiles: Iterable[QTensor], matrix: Matrix, scheme: Scheme) -> Iterator[tuple[str, np.ndarray]]:
    """The tiles' codes, scales and zero points, by name and in the file's layout."""
    if layout := own_layout(scheme.format):
        for tile in tiles:
            yield "blocks", layout.pack(tile.codes[:, 0], tile.scales, tile.offsets)
        return
    chunks: Iterable[tuple[str, np.ndarray]] = (
        (name, getattr(tile, name))
        for index, tile in enumerate(tiles)
        for name in ("codes", "scales", "zero_points")[: 2 + scheme.affine]
        if name == "codes" or index == 0 or scheme.granularity != "tensor"
    )
    if matrix.info.input_axis == 0:  # the tiles lie side by side in the file, not one after another
        parts = defaultdict(list)
        for name, array in chunks:
            parts[name].append(array)
        chunks = ((name, np.concatenate(arrays)) for name, arrays in parts.items())
    for name, array in chunks:
        stored = np.ascontiguousarray(matrix.as_stored(array))
        yield name, scheme.format.pack(stored) if name == "codes" else stored
