"""Collecting statistics: a model runs one stage on every batch, whose hidden states wait on disk."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quantkit import nn
from quantkit.algorithms.calibration.context import BackendHandle, CalibrationContext
from quantkit.algorithms.calibration.sample_store import load_inputs
from quantkit.algorithms.calibration.scratch import load_arrays, remove_scratch, save_arrays, scratch_file
from quantkit.algorithms.calibration.stages import run_stage, stage_count, stage_module
from quantkit.algorithms.statistics import Drift, Histogram, Moments, SharedInput
from quantkit.architectures.base import Architecture
from quantkit.backends import Tensor
from quantkit.base.errors import InputError, brief
from quantkit.execution import merge_into
from quantkit.graph.interpreter import State
from quantkit.graph.observers import observed_residual
from quantkit.nn.experts import routing_by
from quantkit.quant import InputPlan


@dataclass(frozen=True)
class Request:
    """Which statistics to collect, by the weight's name."""

    squares: frozenset[str] = frozenset()
    hessians: frozenset[str] = frozenset()
    histograms: Mapping[str, set[InputPlan]] = field(default_factory=dict)  # of the input after each plan's transforms
    saved: frozenset[str] = frozenset()  # the inputs that are kept, for the quantized model's to be compared with


@dataclass
class Collected:
    """The statistics of one stage's inputs, over one batch or merged over several."""

    moments: dict[SharedInput, Moments] = field(default_factory=dict)
    histograms: dict[tuple[SharedInput, InputPlan], Histogram] = field(default_factory=dict)

    def merge(self, other: Collected) -> None:
        merge_into(self.moments, other.moments)
        merge_into(self.histograms, other.histograms)

    def check_finite(self) -> None:
        broken = [shared_input for shared_input, moments in self.moments.items() if not moments.is_finite()]
        broken += [
            shared_input for (shared_input, _), histogram in self.histograms.items() if not histogram.is_finite()
        ]
        if broken:
            raise InputError(
                f"On the calibration data, the float model gives {brief(broken[0][0])} NaN or infinite inputs. "
                "Fix the model or the data, or use --preset plain, which needs none."
            )


class _AllSeen(Exception):
    """Ends a run whose remaining layers nobody observes."""


@dataclass(frozen=True)
class _StageRun:
    """One stage, to be run on each batch. It may run twice, and on another machine."""

    network: Architecture
    backend_handle: BackendHandle
    stage: int
    request: Request
    save_output: bool  # save the stage's output, for the next
    side: str

    def __call__(self, file: Path) -> Collected:
        ops, observer = self.backend_handle.open(), _Observer(self, file)
        batch, state = self.network.prepare(ops, load_inputs(file)), observer.load(self.side)
        with contextlib.suppress(_AllSeen), nn.observe(observer), routing_by(observer.route):
            state = run_stage(self.network, self.stage, ops, state, batch)
        if self.save_output:
            save_arrays(ops, scratch_file(file, self.stage + 1, self.side), state)
        if self.request.saved:
            for (kind, layer), arrays in observer.saved.items():
                save_arrays(ops, scratch_file(file, self.stage, kind, layer), arrays)
        return observer.found


class _Observer:
    """Collects one batch's statistics. A layer may run several times, and its saved arrays have an entry for each."""

    def __init__(self, work: _StageRun, file: Path) -> None:
        self.work, self.request, self.file, self.ops = work, work.request, file, work.backend_handle.open()
        self.found = Collected()
        self.saved: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        self._runs: Counter[str] = Counter()
        self._loaded: dict[tuple[str, str], State] = {}
        self._unseen = set(self.request.hessians)

    def load(self, kind: str, layer: str = "") -> State:
        if (kind, layer) not in self._loaded:
            self._loaded[kind, layer] = load_arrays(self.ops, scratch_file(self.file, self.work.stage, kind, layer))
        return self._loaded[kind, layer]

    def _entry(self, kind: str, layer: str, shape: tuple[int, ...]) -> Tensor | None:
        """What was saved for this run of the layer. None where the data has taken another path through the model."""
        entries, run = self.load(kind, layer), self._runs[layer] - 1
        return entries[run] if run < len(entries) and entries[run].shape == shape else None

    def route(self, logits: np.ndarray) -> np.ndarray:
        """The quantized model routes as the float one did, so that each expert gets the same tokens in both."""
        self._runs[""] += 1
        self.saved["routing", ""].append(logits)
        saved = self._entry("routing", "", logits.shape) if self.work.side == "quantized" else None
        return logits if saved is None else self.ops.download(saved)

    @np.errstate(all="ignore")
    def __call__(self, layers: tuple[nn.Weighted, ...], x: Tensor) -> None:
        shared_input, request, found = tuple(layer.path for layer in layers), self.request, self.found
        self._runs[first := shared_input[0]] += 1
        if not request.saved.isdisjoint(shared_input):
            self.saved["inputs", first].append(x)
            if residual := observed_residual():
                self.saved["residuals", first].append(residual[0])
        if not request.squares.isdisjoint(shared_input):
            hessians = not request.hessians.isdisjoint(shared_input)
            weights = self._entry("token-weights", first, (x.size // x.shape[-1],))
            error = self._error(layers, x) if self.work.side == "quantized" else None
            moments = Moments.of(x, layers[0], hessians, self.ops, weights, error)
            merge_into(found.moments, {shared_input: moments})
            if self.work.side == "quantized" and self._runs[first] == len(self._loaded.pop(("inputs", first))):
                self._unseen.difference_update(shared_input)
                if not self._unseen:
                    raise _AllSeen
        for plan in {plan for name in shared_input for plan in request.histograms.get(name, ())}:
            merge_into(found.histograms, {(shared_input, plan): Histogram.of(plan.on_inputs(x))})

    def _error(self, layers: tuple[nn.Weighted, ...], x: Tensor) -> Drift | None:
        """The error of the layers before. It is taken at the layer's output where that is less work, or says more."""
        ops, layer, residual = self.ops, layers[0], observed_residual()
        if (exact := self._entry("inputs", layer.path, x.shape)) is None:
            return None
        error = (exact - x).reshape(-1, x.shape[-1])
        if layers[1:] or type(layer) is not nn.Linear or layer.gain is not None:
            return Drift(error, of_outputs=False)
        if residual is None and 2 * layer.outputs > layer.inputs:
            return Drift(error, of_outputs=False)
        error = ops.linear(error, layer.packed(ops)) - (0 if layer.bias is None else ops.upload(layer.bias))
        if residual and (stream := self._entry("residuals", layer.path, residual[0].shape)) is not None:
            error += (stream - residual[0]) / residual[1]
        return Drift(error, of_outputs=True)


@dataclass(frozen=True)
class Collector:
    """Runs a network's stages, in order, on batches that are stored as files.

    The "quantized" `side` has states of its own, and compares its layers' inputs with those that the float side saved.
    """

    network: Architecture
    batch_files: list[Path]
    context: CalibrationContext
    side: str = "float"

    def collect(self, stage: int, request: Request, save_output: bool = False) -> Collected:
        """Run a stage on every batch. Statistics are merged in batch order, so workers do not change the sums."""
        total = Collected()
        save_output = save_output and stage + 1 < stage_count(self.network)
        work = _StageRun(self.network, self.context.backend_handle, stage, request, save_output, self.side)
        for part in self.context.executor.map(work, self.batch_files):
            total.merge(part)
            del part  # or it would live on while the next is collected
        total.check_finite()
        return total

    def finish_stage(self, stage: int) -> None:
        """Free what only this stage needed."""
        stage_module(self.network, stage).release()
        remove_scratch(self.batch_files, stage, "float", "quantized", "inputs", "residuals", "routing", "token-weights")
