"""The options that the workflows share. Each public function gathers its keywords into these and `DataOptions`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from quantkit.architectures.build import LoadedModel, build, unknown_model
from quantkit.architectures.custom import builds_torch_module, import_named
from quantkit.architectures.registry import Factory
from quantkit.backends import Backend
from quantkit.backends.registry import BACKENDS
from quantkit.base import progress
from quantkit.base.errors import InputError, check_choice, check_count
from quantkit.base.units import parse_size
from quantkit.checkpoint import Checkpoint, Location, open_checkpoint
from quantkit.execution import Executor

if TYPE_CHECKING:
    from quantkit.data import DataOptions


@dataclass(frozen=True)
class LoadOptions:
    """How a model's files are found, and which architecture is built from them."""

    revision: str | None = None
    config: str | Path | None = None
    architecture: str | Factory | None = None
    adapter: str | Path | None = None

    def __post_init__(self) -> None:
        if isinstance(given := self.adapter, list | tuple):
            if given[1:]:
                raise InputError("Give one --adapter. To combine several, use peft's add_weighted_adapter().")
            object.__setattr__(self, "adapter", next(iter(given), None))

    def open(self, model: str | Path | Location) -> Checkpoint:
        return open_checkpoint(model, self.revision, self.config, self.adapter)

    def load_float(
        self,
        model: str | Path | Location,
        data: DataOptions | None = None,
        trace: bool = True,
        max_memory: str | int | None = None,
        for_onnx: bool = False,
    ) -> LoadedModel:
        """Open a checkpoint and build its model. A quantized checkpoint is refused."""
        checkpoint = self.open(model)
        checkpoint.require_float()
        loaded = self.build(checkpoint, data, trace, max_memory)
        if self.architecture is not None or loaded.architecture is None or loaded.model_type is None:
            return loaded
        if for_onnx and loaded.model_type.traced_for_onnx:
            why = f"the ONNX export takes {loaded.model_type.family} only as transformers traces it"
        elif trace and loaded.architecture.traits.similarity and data and data.is_arrays:
            why = f"{loaded.model_type.family} takes an .npz file only as transformers traces it"
        else:
            return loaded
        from quantkit.workflows.tracing import trace_library_model

        return trace_library_model(unknown_model(checkpoint, why), data, max_memory)

    def build(
        self,
        checkpoint: Checkpoint,
        data: DataOptions | None = None,
        trace: bool = True,
        max_memory: str | int | None = None,
    ) -> LoadedModel:
        """Build a checkpoint's model. A float one is traced on `data` if it is a torch module or of no known family."""
        self.note_if_unused(checkpoint)
        is_traceable = checkpoint.record is None and checkpoint.graph is None
        if is_traceable and (builder := self.torch_builder()):
            from quantkit.workflows.tracing import trace_own_module

            return trace_own_module(checkpoint, builder, data)
        loaded = build(checkpoint, self.architecture)
        if trace and is_traceable and loaded.architecture is None and self.architecture is None and checkpoint.config:
            from quantkit.workflows.tracing import trace_library_model

            return trace_library_model(loaded, data, max_memory)
        return loaded

    def torch_builder(self) -> Callable[[], Any] | None:
        """What builds the user's torch module, if `architecture` names one."""
        target = import_named(self.architecture) if isinstance(self.architecture, str) else self.architecture
        return cast(Any, target) if target is not None and builds_torch_module(target) else None

    def note_if_unused(self, checkpoint: Checkpoint) -> None:
        if self.architecture is not None and checkpoint.graph is not None:
            progress.note(f"--architecture is not used, as {checkpoint.location.name} has its own graph.")


DEFAULT_LOADING = LoadOptions()


@dataclass(frozen=True)
class ExecutionOptions:
    """Where and how the work runs. Only `backend` and `float_precision` can change a result."""

    backend: str | Backend = "auto"
    threads: int | None = None
    max_memory: str | int | None = None
    cluster: str | None = None  # the address of a Dask scheduler
    batch_size: int | None = None
    cache: bool = True  # whether the float model's outputs are cached
    float_precision: str = "f32"
    executor: Executor | None = None  # the cluster's workers, set by `connect_cluster`

    def __post_init__(self) -> None:
        if isinstance(self.backend, str):
            check_choice("backend", self.backend, BACKENDS)
        if self.batch_size is not None:
            check_count("--batch-size", self.batch_size)
        if self.max_memory is not None:
            parse_size(self.max_memory)
