"""Collecting statistics: the float model runs one stage on every batch, whose hidden states wait on disk."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from quantkit import nn
from quantkit.algorithms.calibration.context import BackendHandle, CalibrationContext
from quantkit.algorithms.calibration.sample_store import load_inputs
from quantkit.algorithms.calibration.stages import run_stage, stage_count
from quantkit.algorithms.statistics import Histogram, Moments, SharedInput
from quantkit.architectures.base import Architecture
from quantkit.backends import Backend, Tensor, on_host
from quantkit.base.errors import InputError, brief
from quantkit.execution import merge_into
from quantkit.graph.interpreter import State
from quantkit.quant import InputPlan


@dataclass(frozen=True)
class Request:
    """Which statistics to collect, by the weight's name."""

    squares: frozenset[str] = frozenset()
    hessians: frozenset[str] = frozenset()
    histograms: Mapping[str, set[InputPlan]] = field(default_factory=dict)  # of the input after each plan's transforms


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


@dataclass(frozen=True)
class _StageRun:
    """One stage, to be run on each batch. It may run twice, and on another machine."""

    network: Architecture
    backend_handle: BackendHandle
    stage: int
    request: Request
    save_output: bool  # save the stage's output, for the next


def _state_file(batch: Path, stage: int) -> Path:
    """The file with a stage's input: the number of arrays and then each of them, all in NumPy's .npy format."""
    return batch.with_name(f"{batch.stem}-before-{stage}.state")


def _load_state(ops: Backend, batch: Path, stage: int) -> State:
    if stage == 0:
        return ()
    with _state_file(batch, stage).open("rb") as file:
        return tuple(_uploaded(ops, np.load(file)) for _ in range(np.load(file)))


def _uploaded(ops: Backend, array: np.ndarray) -> Tensor:
    """An imported graph also hands on values of other types, which stay on the host."""
    return ops.upload(array) if array.dtype in (np.float32, np.int32) else array


def _collect(work: _StageRun, file: Path) -> Collected:
    ops, request, found = work.backend_handle.open(), work.request, Collected()

    def observer(layers: tuple[nn.Weighted, ...], x: Tensor) -> None:
        shared_input = tuple(layer.path for layer in layers)
        with np.errstate(all="ignore"):
            if not request.squares.isdisjoint(shared_input):
                hessians = not request.hessians.isdisjoint(shared_input)
                merge_into(found.moments, {shared_input: Moments.of(x, layers[0], hessians, ops.threads)})
            for plan in {plan for name in shared_input for plan in request.histograms.get(name, ())}:
                merge_into(found.histograms, {(shared_input, plan): Histogram.of(plan.on_inputs(x))})

    batch = work.network.prepare(ops, load_inputs(file))
    with nn.observe(observer):
        state = run_stage(work.network, work.stage, ops, _load_state(ops, file, work.stage), batch)
    if work.save_output:
        _save_state(_state_file(file, work.stage + 1), [on_host(ops, value) for value in state])
    return found


def _save_state(file: Path, state: list[np.ndarray]) -> None:
    """Write atomically, as a cluster may run the same batch twice while another worker reads the file."""
    draft = file.with_name(f"{uuid.uuid4().hex}.state")
    with draft.open("wb") as stream:
        for array in (np.array(len(state)), *state):
            np.save(stream, array)
    draft.replace(file)


@dataclass(frozen=True)
class Collector:
    """Runs a network's stages, in order, on batches that are stored as files."""

    network: Architecture
    batch_files: list[Path]
    context: CalibrationContext

    def collect(self, stage: int, request: Request, save_output: bool = False) -> Collected:
        """Run a stage on every batch. Statistics are merged in batch order, so workers do not change the sums."""
        total = Collected()
        save_output = save_output and stage + 1 < stage_count(self.network)
        work = _StageRun(self.network, self.context.backend_handle, stage, request, save_output)
        for part in self.context.executor.map(partial(_collect, work), self.batch_files):
            total.merge(part)
            del part  # or it would live on while the next is collected
        total.check_finite()
        return total

    def finish_stage(self, stage: int) -> None:
        """Free what only this stage needed."""
        self.network.release()
        for batch in self.batch_files:
            _state_file(batch, stage).unlink(missing_ok=True)
