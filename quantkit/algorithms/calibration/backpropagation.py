"""Backpropagation through the float model, a stage at a time, from a random gradient at its output.

That gradient g is drawn so that, for a small change d in the output, half the mean of (g . d)^2 is the model's error
metric. For a KL, it is the gradient of the loss on a label that is sampled from the model's own prediction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from quantkit import nn
from quantkit.algorithms.calibration.collection import Collector, Request
from quantkit.algorithms.calibration.context import BackendHandle, CalibrationContext
from quantkit.algorithms.calibration.sample_store import load_inputs
from quantkit.algorithms.calibration.scratch import load_arrays, remove_scratch, save_arrays, scratch_file
from quantkit.algorithms.calibration.stages import error_metric, run_stage, stage_count, stage_module
from quantkit.architectures.base import Architecture
from quantkit.architectures.generation import sample_tokens
from quantkit.architectures.tracing import is_differentiable
from quantkit.backends import Backend, Tensor
from quantkit.base import progress
from quantkit.execution import merge_into
from quantkit.graph.gradients.backend import recording
from quantkit.graph.gradients.tape import LayerGradient
from quantkit.quant.arrays import namespace

# From the backend, a batch's file, a stage and its layers' gradients, to sums that merge. It is sent to the workers.
Reducer = Callable[[Backend, Path, int, list[LayerGradient]], dict[Any, Any]]
_TILE_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 28}


def has_gradients(network: Architecture, batch_files: list[Path], ops: Backend) -> bool:
    return all(is_differentiable(network, network.prepare(ops, load_inputs(file))) for file in batch_files)


def backpropagate(
    network: Architecture,
    batch_files: list[Path],
    context: CalibrationContext,
    reducers: Callable[[int], Sequence[Reducer]],
    min_context: int = 0,
) -> Iterator[dict[Any, Any]]:
    """Each reducer's sums over the batches, from the last stage to the first. A stage runs once for each reducer."""
    stages, collector = range(stage_count(network)), Collector(network, batch_files, context)
    with progress.track("Backpropagating", 4 * len(stages)) as advance:
        for stage in stages[:-1]:
            collector.collect(stage, Request(), save_output=True)
            stage_module(network, stage).release()
            advance(1)
        for stage in reversed(stages):
            for reducer in reducers(stage):
                total: dict[Any, Any] = {}
                work = _BackwardRun(network, context.backend_handle, stage, reducer, min_context)
                for part in context.executor.map(work, batch_files):
                    merge_into(total, part)
                    del part
                yield total
            stage_module(network, stage).release()
            remove_scratch(batch_files, stage, "float")
            remove_scratch(batch_files, stage + 1, "gradient")
            advance(3)


@dataclass(frozen=True)
class _BackwardRun:
    network: Architecture
    backend_handle: BackendHandle
    stage: int
    reducer: Reducer
    min_context: int

    def __call__(self, file: Path) -> dict[Any, Any]:
        ops, network, stage, inputs = self.backend_handle.open(), self.network, self.stage, load_inputs(file)
        batch, state = network.prepare(ops, inputs), load_arrays(ops, scratch_file(file, stage, "float"))
        found: dict[Any, Any] = {}
        # With an observer, experts run one by one, in the order in which calibration sees them.
        with recording(ops) as (recorder, tape), nn.observe(lambda layers, x: None):
            tape.watch(*state)
            outputs = run_stage(network, stage, recorder, state, batch)
        if stage < stage_count(network) - 1:
            gradients: Sequence[Tensor] = load_arrays(ops, scratch_file(file, stage + 1, "gradient"))
        else:
            seed = xxhash.xxh3_64_intdigest(b"".join(inputs[name].tobytes() for name in sorted(inputs)))
            rows = np.arange(len(outputs[0]))
            if self.min_context and batch.sequences is not None:
                rows = rows[ops.download(batch.sequences.positions) >= self.min_context]
            gradients = [self._output_gradient(ops, file, outputs[0], rows, np.random.default_rng(seed), found)]
        before = tape.backward(zip(outputs, gradients, strict=True), state)
        if stage:
            save_arrays(ops, scratch_file(file, stage, "gradient"), before)
        merge_into(found, self.reducer(ops, file, stage, tape.layers))
        return found

    def _output_gradient(
        self,
        ops: Backend,
        file: Path,
        output: Tensor,
        rows: np.ndarray,
        random: np.random.Generator,
        found: dict[Any, Any],
    ) -> Tensor:
        """The head runs on a few rows at a time, and what the reducer makes of it is added to `found`."""
        head, hidden = self.network.head, ops.reshape(output, (len(output), -1))
        gradient = namespace(output).zeros(hidden.shape, np.float32)
        step = max(_TILE_LOGITS[ops.device] // (head.outputs if head else hidden.shape[1]), 32)
        for start in range(0, len(rows), step):
            x = ops.take_rows(hidden, tile := ops.upload(rows[start : start + step]))
            with recording(ops) as (recorder, tape):
                tape.watch(x)
                y = x if head is None else head.forward(recorder, x)
            (gradient[tile],) = tape.backward([(y, _random_gradient(error_metric(self.network), y, random))], [x])
            merge_into(found, self.reducer(ops, file, -1, tape.layers))
        return gradient


@np.errstate(all="ignore")
def _random_gradient(metric: str, y: Tensor, random: np.random.Generator) -> Tensor:
    xp = namespace(y)
    if metric == "kl":
        labels, probabilities = sample_tokens(y, random.random(len(y)))
        probabilities[xp.arange(len(y)), labels] -= 1
        return probabilities
    signs = xp.asarray(random.choice(np.array([-1, 1], np.float32), y.shape))
    if metric != "cosine_distance":
        return signs * (2 / y.shape[1]) ** 0.5
    lengths = xp.maximum(xp.linalg.norm(y, axis=1, keepdims=True), 1e-30)
    return (signs - y * (signs * y).sum(axis=1, keepdims=True) / lengths**2) / lengths
