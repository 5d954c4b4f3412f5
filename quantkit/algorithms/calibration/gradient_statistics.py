"""What calibration takes from gradients: the Hessian of each layer's outputs, and a weight for each token."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from quantkit import nn
from quantkit.algorithms.calibration import memory
from quantkit.algorithms.calibration.backpropagation import backpropagate
from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.scratch import save_arrays, scratch_file
from quantkit.algorithms.calibration.stages import layers_by_input, weighted_layers
from quantkit.algorithms.guidedquant import token_weights
from quantkit.algorithms.outer_products import OuterProducts
from quantkit.algorithms.statistics import OutputHessian, output_block_size
from quantkit.architectures.base import Architecture
from quantkit.backends import Backend
from quantkit.execution import merge_into
from quantkit.graph.gradients.tape import LayerGradient
from quantkit.quant.arrays import Array, namespace, to_device


@dataclass(eq=False)
class _Blocks:
    """The diagonal blocks of a sum of g g^T."""

    blocks: list[Array]
    sample_count: int

    def merge(self, other: _Blocks) -> None:
        self.sample_count += other.sample_count
        for block, more in zip(self.blocks, other.blocks, strict=True):
            block += more


@dataclass(frozen=True)
class _Reducer:
    layers: Mapping[str, nn.Weighted]  # of the whole model
    hessians: frozenset[str]
    weighted: Collection[str]

    def __call__(self, ops: Backend, file: Path, stage: int, gradients: list[LayerGradient]) -> dict[str, _Blocks]:
        found: dict[str, _Blocks] = {}
        weights: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        for paths, run, _, dy in (each for each in gradients if all(path in self.layers for path in each.paths)):
            xp, rows = namespace(dy), dy.reshape(-1, dy.shape[-1])
            if any(path in self.weighted for path in paths):
                weights[paths[0]][run] = token_weights(ops.download(xp.einsum("ij,ij->i", rows, rows)))
            ends = itertools.accumulate(self.layers[path].outputs for path in paths[:-1])
            for path, own in zip(paths, xp.split(rows, list(ends), axis=1), strict=True):
                if path in self.hessians:
                    gain, size = getattr(self.layers[path], "gain", None), output_block_size(own.shape[1])
                    own = own if gain is None else own * ops.upload(gain)
                    blocks = [
                        OuterProducts(ops, own[:, start : start + size]).gram()
                        for start in range(0, own.shape[1], size)
                    ]
                    merge_into(found, {path: _Blocks(blocks, len(own))})
        for path, runs in weights.items():  # a run that no gradient reached, as on an expert's near misses, has none
            entries = (ops.upload(runs.get(run, np.zeros(0, np.float32))) for run in range(max(runs) + 1))
            save_arrays(ops, scratch_file(file, stage, "token-weights", path), entries)
        return found


def collect_gradient_statistics(
    network: Architecture,
    batch_files: list[Path],
    context: CalibrationContext,
    hessians: frozenset[str],
    weighted: frozenset[str],
) -> dict[str, OutputHessian]:
    """The output Hessians of the layers in `hessians`. The token weights of `weighted` are left for a `Collector`."""
    layers, batch_ratio = (
        {layer.path: layer for layer in weighted_layers(network)},
        memory.relative_batch_size(batch_files),
    )

    def reducers(stage: int) -> list[_Reducer]:
        passes = memory.split_by_gradient_memory(layers_by_input(network, stage), hessians, context.memory, batch_ratio)
        return [_Reducer(layers, hessians.intersection(layer.path for layer in each), weighted) for each in passes]

    found = {}
    for sums in backpropagate(network, batch_files, context, reducers):
        while sums:
            path, total = sums.popitem()
            stem = context.folder / f"output-hessian-{xxhash.xxh3_64_hexdigest(path.encode(errors='replace'))}"
            blocks = [to_device(block, "cpu") for block in total.blocks]
            if all(np.isfinite(block).all() for block in blocks):
                found[path] = OutputHessian(stem, len(blocks[0]), total.sample_count)
                for index, block in enumerate(blocks):
                    np.save(found[path].file(index * len(blocks[0])), block)
    return found
