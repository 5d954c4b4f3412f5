"""Loading a model to run it."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantkit.architectures.build import LoadedModel
from quantkit.architectures.registry import Factory
from quantkit.backends import Backend, get_backend
from quantkit.base.errors import InputError, warn
from quantkit.base.units import format_size
from quantkit.data import DataOptions
from quantkit.evaluation.memory import memory_limit, packed_bytes, required_bytes
from quantkit.formats.gguf.container import is_gguf
from quantkit.formats.registry import foreign_file, recorded_origin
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
    against: str | Path | None = None,
) -> Model:
    """Load a float or quantized model, ready to call. A quantized model's checksums are verified first.

    A float model whose `architecture` is a torch module is traced on `data`. `against` is as in `run`.
    """
    loaded = open_model(model, LoadOptions(revision, config, architecture, adapter), DataOptions(data), against)
    return runnable_model(loaded, backend, threads)


def open_model(
    model: str | Path,
    loading: LoadOptions = DEFAULT_LOADING,
    data: DataOptions | None = None,
    against: str | Path | None = None,
) -> LoadedModel:
    """Open a float or quantized model. `against` is the float model of a GGUF file that does not stand alone."""
    is_onnx_file = str(model).lower().endswith(".onnx")  # which is imported as a graph
    if (file := None if is_onnx_file else foreign_file(model, None if against else loading.revision)) and is_gguf(file):
        return _open_gguf(file, against, loading)
    if against is not None:
        warn("--against is not used, as only a GGUF file needs its float model to run.")
    checkpoint = loading.open(model)
    if checkpoint.foreign_quantization():
        from quantkit.formats.safetensors_models import load_quantized

        return load_quantized(checkpoint, loading.architecture)[0]
    if loading.config is None and (changed := checkpoint.changed_sidecar()):
        warn(f"{checkpoint.location.folder}: {changed} is not the one that this model was quantized with.")
    return loading.build(checkpoint, data)


def _open_gguf(file: Path, against: str | Path | None, loading: LoadOptions) -> LoadedModel:
    from quantkit.formats.gguf.standalone import load_gguf, stands_alone
    from quantkit.workflows.model_pair import open_pair

    if against is None and stands_alone(file) and loading in (DEFAULT_LOADING, LoadOptions(loading.revision)):
        with contextlib.suppress(InputError) if recorded_origin(file) else contextlib.nullcontext():
            return load_gguf(file)
    pair = open_pair(file, against, loading)
    return replace(pair.original, architecture=pair.quantized_network)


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
