"""Runners execute one of the two models in a comparison."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from quantkit import nn
from quantkit.architectures import Architecture
from quantkit.architectures.batch import Batch
from quantkit.architectures.generation import greedy_outputs
from quantkit.architectures.tracing import graph_of, interpreter
from quantkit.backends import Backend, Tensor, cuda
from quantkit.base.errors import InputError, check_choice, warn
from quantkit.data import Inputs
from quantkit.execution import Threads, available_cores
from quantkit.execution.machine import return_free_memory
from quantkit.graph.interpreter import State
from quantkit.graph.ir import Parameter

PRECISIONS = ("f32", "bf16")
_TILE_LOGITS = {"cpu": 2**22, "cuda": 2**28}
_UPLOAD_THREADS = 8
_MIN_TILE_ROWS = 32  # below this, reading the head's weights takes longer than the matmul


def tile_count(ops: Backend, rows: int, classes: int) -> int:
    """In how many parts to compute the logits of so many rows, to bound their memory."""
    return math.ceil(rows / max(_TILE_LOGITS[ops.device] // classes, _MIN_TILE_ROWS))


class Runner(Protocol):
    """Runs a model on batches of inputs. A runner must be picklable, so that it can be sent to cluster workers."""

    def outputs(self, ops: Backend, batches: Sequence[Inputs], advance: Callable[[float], None]) -> list[Tensor]:
        """The result of `Architecture.forward` for each batch. `advance` takes fractions of the work, for progress."""

    def logits(self, ops: Backend, hidden: Tensor) -> Tensor:
        """Apply the model's head to rows of an output. A model with no head returns them unchanged."""

    def generate(self, ops: Backend, inputs: Inputs) -> list[np.ndarray]:
        """A built-in encoder-decoder's own output for each input of a batch."""
        raise InputError("This model cannot generate here. Measure it in quantkit's own format.")

    def release(self) -> None:
        """Free the weights that were loaded for the last outputs, if they are not meant to stay in memory."""


@dataclass(frozen=True, eq=False)
class NetworkRunner(Runner):
    """Runs a model on quantkit's engine. If `streamed`, all batches pass through a block before the next loads."""

    network: Architecture
    streamed: bool = False

    def outputs(self, ops: Backend, batches: Sequence[Inputs], advance: Callable[[float], None]) -> list[Tensor]:
        network = self.network
        prepared = [network.prepare(ops, inputs) for inputs in batches]
        if not self.streamed:
            if ops.device == "cuda" and prepared:
                _upload_in_threads(network, ops, prepared[0])
            return [network.forward(ops, batch) for batch in prepared]
        runs = [interpreter(network, ops, batch, by_stage=True) for batch in prepared]
        states: list[State] = [()] * len(runs)
        stages = len(network.blocks) + 2
        for stage in range(stages):
            for index, run in enumerate(runs):
                states[index] = run.run_stage(stage, states[index])
                advance(1 / (len(runs) * stages))
            self.release()
        return [state if network.traits.outputs else state[0] for state in states]

    def logits(self, ops: Backend, hidden: Tensor) -> Tensor:
        return hidden if self.network.head is None else self.network.head.forward(ops, hidden)

    def generate(self, ops: Backend, inputs: Inputs) -> list[np.ndarray]:
        return greedy_outputs(self.network, ops, inputs)

    def release(self) -> None:
        if self.streamed:
            self.network.release()
            return_free_memory()


def _upload_in_threads(network: Architecture, ops: Backend, batch: Batch) -> None:
    """Pack the layers that the batch will meet. One thread cannot read weights as fast as a GPU takes them."""
    arguments = (each for node in graph_of(network, batch).nodes for each in node.arguments.values())
    layers = dict.fromkeys([network.head, *(each.layer for each in arguments if isinstance(each, Parameter))])
    waiting = [layer for layer in layers if isinstance(layer, nn.Module) and not layer.is_packed(ops)]
    list(Threads(min(available_cores(), _UPLOAD_THREADS)).map(lambda layer: layer.packed(ops), waiting))


@dataclass(frozen=True, eq=False)
class _ReducedPrecisionRunner(Runner):
    """Runs on a separate backend instance, so that the quantized model's float layers still run in float32."""

    inner: Runner
    precision: str

    def outputs(self, ops: Backend, batches: Sequence[Inputs], advance: Callable[[float], None]) -> list[Tensor]:
        return self.inner.outputs(cuda.at_precision(self.precision), batches, advance)

    def logits(self, ops: Backend, hidden: Tensor) -> Tensor:
        return self.inner.logits(cuda.at_precision(self.precision), hidden)

    def generate(self, ops: Backend, inputs: Inputs) -> list[np.ndarray]:
        return self.inner.generate(cuda.at_precision(self.precision), inputs)

    def release(self) -> None:
        self.inner.release()


def at_precision(runner: Runner, precision: str, ops: Backend) -> Runner:
    """Wrap the float model's runner so that its matmuls run in `precision`, for --float-precision."""
    check_choice("--float-precision", precision, PRECISIONS)
    if precision == "f32":
        return runner
    if ops.device != "cuda":
        raise InputError(
            f"--float-precision {precision} needs a GPU, and this run is on the {ops.name} backend. "
            "Leave it out, or pass --backend cuda."
        )
    warn(f"The float model's linear layers ran in {precision}, so every figure includes that type's own rounding.")
    return _ReducedPrecisionRunner(runner, precision)
