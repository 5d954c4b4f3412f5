"""Loading a model to run it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from quantkit.architectures.build import LoadedModel
from quantkit.architectures.registry import Factory
from quantkit.backends import Backend, get_backend
from quantkit.base.errors import InputError, warn
from quantkit.base.units import format_size
from quantkit.data import DataOptions
from quantkit.evaluation.memory import memory_limit, packed_bytes, required_bytes
from quantkit.workflows.model import Model
from quantkit.workflows.options import DEFAULT_LOADING, LoadOptions


def load(
    model: str | Path,
    backend: str | Backend = "auto",
    threads: int | None = None,
    *,
    revision: str | None = None,
    config: str | Path | None = None,
    architecture: str | Factory | None = None,
    adapter: str | Path | None = None,
    data: Any = None,
) -> Model:
    """Load a float or quantized model, ready to call. A quantized model's checksums are verified first.

    A float model whose `architecture` is a torch module is traced on `data`.
    """
    loaded = open_model(model, LoadOptions(revision, config, architecture, adapter), DataOptions(data))
    return runnable_model(loaded, backend, threads)


def open_model(
    model: str | Path, loading: LoadOptions = DEFAULT_LOADING, data: DataOptions | None = None
) -> LoadedModel:
    """Open a float model, or one that quantkit quantized."""
    checkpoint = loading.open(model)
    if sign := checkpoint.foreign_quantization():
        raise InputError(
            f"{checkpoint.location.weights}: quantized by another tool ({sign}). "
            "`quantkit eval MODEL --against FLOAT` can measure it."
        )
    if loading.config is None and (changed := checkpoint.changed_sidecar()):
        warn(f"{checkpoint.location.folder}: {changed} is not the one that this model was quantized with.")
    return loading.build(checkpoint, data)


def runnable_model(loaded: LoadedModel, backend: str | Backend, threads: int | None) -> Model:
    """Bind a model to a backend, after checking that it fits in memory and that its checksums hold."""
    network = loaded.network
    ops = get_backend(backend, threads, required_bytes([network], device="cuda"))
    limit = memory_limit(None)
    if ops.device == "cpu" and limit is not None and packed_bytes(network) > limit:
        raise InputError(
            f"{loaded.checkpoint.location.weights}: needs about {format_size(packed_bytes(network))} of memory to run, "
            f"and there is {format_size(limit)}. `quantize` and `eval` work on it all the same."
        )
    loaded.checkpoint.verify(ops.threads)
    return Model(network, ops, loaded.folder)
