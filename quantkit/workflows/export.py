"""`quantkit export`: writing a quantized model in another runtime's format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from quantkit.architectures.build import build
from quantkit.architectures.registry import Factory
from quantkit.base import atomic
from quantkit.base.errors import InputError, check_choice, import_extra, warn
from quantkit.base.paths import user_path
from quantkit.base.units import format_size, parse_size
from quantkit.checkpoint import Checkpoint
from quantkit.checkpoint.origin import export_origin, find_float
from quantkit.execution import resolve_threads
from quantkit.execution.machine import resident_memory
from quantkit.formats.chunks import working_bytes
from quantkit.formats.compressed.writer import write_compressed
from quantkit.formats.constraint_check import check_fit
from quantkit.formats.constraints import FORMAT_CONSTRAINTS
from quantkit.formats.floats import FLOAT_TYPES, write_floats
from quantkit.formats.folder import ORIGIN_KEY, is_exported_safetensors
from quantkit.formats.gguf.container import is_exported_gguf
from quantkit.formats.gguf.writer import GgufExport
from quantkit.formats.onnx.files import is_exported_onnx
from quantkit.formats.onnx.writer import OnnxExport
from quantkit.workflows import cards
from quantkit.workflows.options import LoadOptions
from quantkit.workflows.outputs import find_quantized_model

FORMATS = ("float", *FORMAT_CONSTRAINTS)
_SUFFIXES = {".safetensors": "float", ".gguf": "gguf", ".onnx": "onnx"}
_IS_OWN_EXPORT = {"float": is_exported_safetensors, "gguf": is_exported_gguf, "onnx": is_exported_onnx}


def export_model(
    model: str | Path | None = None,
    *,
    format: str,
    output: str | Path,
    force: bool = False,
    dtype: str | None = None,
    data: str | Path | None = None,
    revision: str | None = None,
    config: str | Path | None = None,
    architecture: str | Factory | None = None,
    threads: int | None = None,
    max_memory: str | int | None = None,
    modelfile: bool = False,
) -> Path:
    """Export a quantized model with its quantized values and scales unchanged, and return the path written."""
    check_choice("format", format, FORMATS)
    if dtype is not None:
        check_choice("dtype", dtype, FLOAT_TYPES)
        if format != "float":
            raise InputError(
                f"--dtype is for --format float. {format} takes the quantized values and scales as they are."
            )
    if data is not None and format != "onnx":
        raise InputError("--data is for --format onnx, where it shows the shape of a model's arrays.")
    threads, path = resolve_threads(threads), user_path(output)
    single_file = _is_single_file(format, path)
    if modelfile:
        cards.check_modelfile(format, path)
    checkpoint = _open(model, LoadOptions(revision, config), needs_config=format != "float")
    check_export_path(checkpoint, format, path, force)
    assert checkpoint.record is not None
    origin = export_origin(checkpoint, path.resolve().parent if single_file else path)
    checkpoint = replace(
        checkpoint, record=replace(checkpoint.record, notes=checkpoint.record.notes | {ORIGIN_KEY: origin})
    )
    write = _writer(checkpoint, format, dtype or "f32", architecture, single_file, data)
    if max_memory is not None:
        _check_memory(checkpoint, parse_size(max_memory), whole_layers=format == "onnx")
    checkpoint.verify(threads)
    if format == "onnx" and any(tensor.plan.int8_residual for tensor in checkpoint.tensors.values()):
        warn("The ONNX graph keeps residuals in float, where this model rounds them. Run `eval` on the export.")
    with (atomic.staged_file if single_file else atomic.staged_folder)(path, force) as staged:
        if format != "float" and not single_file:
            cards.write_card(checkpoint, format, path, staged)
        write(staged)
    if format != "float" and single_file:
        cards.write_card(checkpoint, format, path)
    if modelfile:
        cards.write_modelfile(path)
    return path


def check_export_path(source: Checkpoint, format: str, path: Path, force: bool) -> None:
    """Refuse, before any work, a format whose extra is missing, and a path whose writing would destroy something."""
    if format in ("gguf", "onnx"):
        import_extra(format, format, format.upper())
    is_own = _IS_OWN_EXPORT[format] if _is_single_file(format, path) else None
    atomic.check_output(path, [*source.files, *filter(None, [source.location.folder])], force, is_own)


def _is_single_file(format: str, output: Path) -> bool:
    """Whether the output is one file, and not a folder."""
    implied = _SUFFIXES.get(output.suffix.lower())
    if implied not in (None, format):
        raise InputError(f"{output}: this name is for --format {implied}, not {format}. Choose another with -o.")
    return implied is not None or format == "gguf"


def _open(model: str | Path | None, loading: LoadOptions, needs_config: bool) -> Checkpoint:
    checkpoint = loading.open(find_quantized_model(model))
    location, record = checkpoint.location, checkpoint.record
    if record is None:
        raise InputError(
            f"{location.weights}: not quantized by quantkit. Run `quantkit quantize` on the float model, "
            "and export what that writes."
        )
    if needs_config and location.folder is None and record.files:  # a single file that was moved away from its config
        try:
            checkpoint = checkpoint.with_folder(find_float(checkpoint).location.folder)
        except InputError:
            raise InputError(f"{location.weights}: its config is not to be found. Name it with --config.") from None
    if loading.config is None:
        checkpoint.verify_sidecars()
    return checkpoint


def _writer(
    checkpoint: Checkpoint,
    format: str,
    dtype: str,
    architecture: str | Factory | None,
    single_file: bool,
    data: str | Path | None,
) -> Callable[[Path], None]:
    """The function that writes the output. A model that the format cannot hold is refused before weights are read."""
    if format == "float":
        return partial(write_floats, checkpoint, dtype=dtype)
    if architecture is not None and checkpoint.graph is None and format != "onnx":
        raise InputError(
            f"{format} holds {FORMAT_CONSTRAINTS[format].supported_models}. A model of your own goes to onnx or float."
        )
    loaded = build(checkpoint, architecture)
    check_fit(loaded, FORMAT_CONSTRAINTS[format])
    if format == "compressed-tensors":
        return partial(write_compressed, loaded)
    return GgufExport(loaded).write if format == "gguf" else OnnxExport(loaded, single_file, data).write


def _check_memory(checkpoint: Checkpoint, limit: int, whole_layers: bool) -> None:
    """Refuse a memory limit that is too low. Export always streams, so a limit cannot make it use less."""
    needed = resident_memory() + max(working_bytes(source, whole_layers) for source in checkpoint.tensors.values())
    if needed > limit:
        raise InputError(
            f"Even a chunk at a time, this export needs about {format_size(needed)}, "
            f"and there is {format_size(limit)}. Raise --max-memory."
        )
