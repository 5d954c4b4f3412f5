"""Opening a quantized model together with the float model that it is measured against."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantkit.algorithms.calibration.provenance import recorded_options
from quantkit.architectures import Architecture
from quantkit.architectures.build import LoadedModel, build, unknown_model
from quantkit.base import progress
from quantkit.base.errors import InputError, warn
from quantkit.base.paths import user_path
from quantkit.base.words import counted
from quantkit.checkpoint import Checkpoint, Location, open_checkpoint
from quantkit.checkpoint.onnx_file import is_onnx
from quantkit.checkpoint.origin import check_origin, find_exported_float, find_float
from quantkit.data import DataOptions
from quantkit.evaluation.runners import Runner
from quantkit.execution import resolve_threads
from quantkit.formats.gguf.container import is_gguf
from quantkit.formats.registry import check_same_layers, foreign_file, open_foreign, recorded_origin
from quantkit.workflows.options import DEFAULT_LOADING, LoadOptions
from quantkit.workflows.outputs import find_quantized_model


@dataclass(frozen=True, eq=False)
class ModelPair:
    name: str
    original: LoadedModel  # the float model
    content_hash: str  # of the float weights
    folder: Path  # holds the tokenizer and the preprocessor that both models use
    nbytes: int  # of the quantized weights
    quantized_network: Architecture | None  # None where another runtime runs it, or none can
    checkpoint: Checkpoint | None = None  # the quantized checkpoint, if it is in quantkit's format
    runner: Runner | None = None  # the quantized model, if another runtime runs it
    recipe: dict[str, Any] = field(default_factory=dict)
    arithmetic: str = ""  # what the quantized model computes, in words
    not_run: str = ""  # as in `LoadedModel`


def open_pair(
    model: str | Path | None,
    against: str | Path | Location | None = None,
    loading: LoadOptions = DEFAULT_LOADING,
    threads: int | None = None,
    data: DataOptions | None = None,
) -> ModelPair:
    """Open and verify both models. The revision applies to `against` if that is given, and otherwise to `model`.

    The adapter applies to the float model. `data` serves to trace the float model of another tool's file.
    """
    model, threads = find_quantized_model(model), resolve_threads(threads)
    if file := foreign_file(model, None if against else loading.revision):
        return _foreign_pair(file, against, loading, threads, data)
    quantized = open_checkpoint(model, None if against else loading.revision, loading.config)
    location, record = quantized.location, quantized.record
    if record is None:
        if quantized.foreign_quantization():
            return _foreign_pair(quantized, against, loading, threads, data)
        raise InputError(
            f"{location.weights}: not quantized. Run `quantkit quantize` on it, and name what that writes."
        )
    if float_gguf := _float_gguf(against, loading):
        return _own_pair_with_gguf(quantized, float_gguf, threads)
    if against is None:
        original = find_float(quantized, loading.adapter)
    else:
        original = open_checkpoint(against, loading.revision, adapter=loading.adapter)
    original.require_float()
    quantized.verify(threads)
    if loading.config is None:
        quantized.verify_sidecars()
    # A single weights file uses the other model's config and tokenizer, unless it was quantized without any.
    if location.folder is None and record.files:
        quantized = quantized.with_folder(original.location.folder)
    content_hash = original.content_hash(threads)
    borrowed = loading.config is not None or bool(record.notes.get("borrowed_config"))
    check_origin(quantized, original.with_folder(None) if borrowed else original, content_hash)
    original = original.with_folder(quantized.location.folder).with_graph(quantized.graph)
    loading.note_if_unused(quantized)
    loaded = build(quantized, loading.architecture)
    float_model = (
        build(original, loading.architecture) if loaded.architecture else unknown_model(original, loaded.why_unknown)
    )
    if float_model.architecture is None and str(record.notes.get("why_unknown")).startswith(float_model.why_unknown):
        float_model = replace(float_model, why_unknown=record.notes["why_unknown"])  # with why it was not traced
    return ModelPair(
        name=location.name,
        original=float_model,
        content_hash=content_hash,
        folder=loaded.folder,
        nbytes=quantized.nbytes,
        quantized_network=loaded.architecture,
        checkpoint=quantized,
        recipe=record.recipe,
        arithmetic=_describe_arithmetic(loaded),
        not_run=loaded.not_run,
    )


def _float_gguf(against: str | Path | Location | None, loading: LoadOptions) -> LoadedModel | None:
    """The float model, if `against` names a GGUF file."""
    if not isinstance(against, str | Path) or not (
        str(against).lower().endswith(".gguf") or is_gguf(user_path(against))
    ):
        return None
    if loading.config or loading.architecture or loading.adapter:
        raise InputError(f"{against}: a GGUF file takes no --config, --architecture or --adapter.")
    from quantkit.formats.gguf.standalone import load_gguf

    file = foreign_file(against, loading.revision)
    return None if file is None else load_gguf(file, require_float=True)


def _own_pair_with_gguf(quantized: Checkpoint, original: LoadedModel, threads: int) -> ModelPair:
    assert quantized.record is not None
    quantized.verify(threads)
    loaded, location = build(quantized), quantized.location
    check_same_layers(loaded, original)
    return ModelPair(
        name=location.name,
        original=original,
        content_hash=original.checkpoint.content_hash(threads),
        folder=original.folder,
        nbytes=quantized.nbytes,
        quantized_network=loaded.network,
        recipe=quantized.record.recipe,
        arithmetic=_describe_arithmetic(loaded),
    )


def _foreign_pair(
    model: Path | Checkpoint,
    against: str | Path | Location | None,
    loading: LoadOptions,
    threads: int,
    data: DataOptions | None,
) -> ModelPair:
    """Open a model in another format, and its float model. Both use the float model's tokenizer."""
    where = model if isinstance(model, Path) else model.location.weights
    if against is None:
        found = find_exported_float(where, recorded_origin(model), loading.adapter)
        against, loading = found.location, replace(loading, revision=None, adapter=None)
    float_gguf = _float_gguf(against, loading)
    original = float_gguf or loading.load_float(against, data, for_onnx=is_onnx(where))
    checkpoint = original.checkpoint
    foreign = open_foreign(model, original, loading.architecture, threads)
    content_hash = checkpoint.content_hash(threads)
    if foreign.source_hash not in (None, content_hash) and not float_gguf:
        raise InputError(
            f"{checkpoint.location.weights}: not the float model behind {where}, as its content differs. "
            "Name the right one with --against, and any --adapter that was merged."
        )
    return ModelPair(
        name=foreign.name,
        original=original,
        content_hash=content_hash,
        folder=original.folder,
        nbytes=foreign.nbytes,
        quantized_network=foreign.network,
        runner=foreign.runner,
        arithmetic=foreign.arithmetic,
        not_run="The language model is measured on text alone." if original.carried else "",
    )


def with_recorded_data(pair: ModelPair, options: DataOptions) -> DataOptions:
    """With no --data, an imported model that takes arrays runs on those that it was quantized with, if they remain."""
    network, quantized = pair.original.architecture, pair.checkpoint
    if options.data is not None or not (network and quantized and quantized.graph and network.traits.takes_raw_tensors):
        return options
    if (data := (recorded_options(quantized) or {}).get("data")) is None:
        return options
    name = os.path.normpath(data)
    if quantized.record and "calibration" in quantized.record.notes:
        warn(
            f"No --data was given, so {name} is used. The model was calibrated on it, so other data may show more "
            "error."
        )
    else:
        progress.note(f"No --data was given, so {name} is used, which `quantize` was given.")
    return replace(options, data=data)


def _describe_arithmetic(loaded: LoadedModel) -> str:
    """What the network's matmuls compute, in words."""
    modules = loaded.architecture.modules() if loaded.architecture else ()
    always_dequantized = set(loaded.dequantized) - {getattr(module, "path", None) for module in modules}
    kinds = [
        f"{source.scheme} weights with {source.plan.activations} activations"
        + ("" if source.scheme.format.has_kernel else ", dequantized to float32")
        for name, tensor in loaded.tensors.items()
        if (source := loaded.checkpoint.tensors[name]).scheme
        and tensor.role in ("linear", "conv", "head")
        and name not in always_dequantized
    ]
    if loaded.dequantized:
        kinds.append(f"{counted(len(loaded.dequantized), 'dequantized tensor')} in float32")
    if loaded.checkpoint.graph is not None and kinds:
        kinds.append("the graph's other operators in float")
    return "; ".join(dict.fromkeys(kinds))
