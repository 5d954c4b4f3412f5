"""Choosing an output path, saving a quantized model there, and finding one when the user names none."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.architectures.build import LoadedModel
from quantkit.backends import native
from quantkit.base import atomic, progress
from quantkit.base.errors import InputError, brief, warn
from quantkit.base.paths import user_path
from quantkit.checkpoint import Checkpoint, sidecars
from quantkit.checkpoint.container import read_header
from quantkit.checkpoint.format import CHECKSUM_KEY, GRAPH_TENSOR, MANIFEST_KEY, QuantizationRecord
from quantkit.checkpoint.locate import QUANTIZED_STEM
from quantkit.checkpoint.origin import adapter_notes, origin_of
from quantkit.checkpoint.stored import FLOAT_DTYPES
from quantkit.checkpoint.writer import OutputTensor, write_model
from quantkit.execution import Executor
from quantkit.quant.sources import InMemoryWeight
from quantkit.version import __version__

_SUFFIX = ".safetensors"
_FLOAT_SHARE_TO_NOTE, _FLOAT_SHARE_TO_WARN = 1 / 5, 1 / 3


def is_single_file(output: Path) -> bool:
    return output.suffix.lower() == _SUFFIX


def is_quantized_file(path: Path) -> bool:
    with contextlib.suppress(InputError):
        return not read_header(path).metadata.keys().isdisjoint((MANIFEST_KEY, CHECKSUM_KEY))
    return False


def choose_output(checkpoint: Checkpoint, output: str | Path | None, suffix: str, force: bool) -> Path:
    """The path to write, by default `./<name>-<suffix>`. It is refused if writing it would destroy something."""
    location = checkpoint.location
    path = Path(f"{location.name}-{suffix}") if output is None else user_path(output)
    check_output_path(path, [*checkpoint.files, *([location.folder] if location.folder else [])], force)
    return path


def check_output_path(path: Path, inputs: list[Path], force: bool) -> None:
    if (form := path.suffix.lower()[1:]) in ("gguf", "onnx"):
        raise InputError(
            f"{path}: this command writes quantkit's own format. Give -o a folder and add --target {form}; "
            f"then `quantkit export --format {form}` writes that file."
        )
    atomic.check_output(path, inputs, force, is_quantized_file if is_single_file(path) else None)


def save_quantized(
    loaded: LoadedModel,
    output: Path,
    tensors: Mapping[str, OutputTensor],
    recipe: dict[str, Any],
    notes: dict[str, Any],
    executor: Executor,
    extra_files: Mapping[str, str] | None = None,
    force: bool = True,
) -> None:
    """Write the model, with `tensors` in place of the float ones of those names. Tied weights are stored once.

    `extra_files` maps file names to texts, for a folder. Without `force`, an output that appeared meanwhile is kept.
    """
    checkpoint, single_file = loaded.checkpoint, is_single_file(output)
    folder = checkpoint.location.folder
    floats = checkpoint.tensors if loaded.stacks else checkpoint.stored
    outputs = {name: OutputTensor(tensor) for name, tensor in floats.items()} | dict(tensors)
    outputs = {name: tensor for name, tensor in outputs.items() if name not in loaded.copies}
    _report_float_share(loaded, outputs)
    if checkpoint.graph is not None:
        outputs[GRAPH_TENSOR] = OutputTensor(InMemoryWeight(np.frombuffer(checkpoint.graph, np.uint8)))
    output_folder = output.resolve().parent if single_file else output
    record = QuantizationRecord(
        source=origin_of(checkpoint.location, output_folder, single_file),
        recipe=recipe,
        files={name: sidecars.checksum(folder / name) for name in sidecars.sidecars(folder)} if folder else {},
        tied=loaded.copies,
        notes={
            "written_by": f"quantkit {__version__}",
            "borrowed_config": checkpoint.location.borrowed,
            **adapter_notes(checkpoint.location, output_folder),
            **stack_notes(loaded),
            **notes,
        },
    )
    if single_file:
        with atomic.staged_file(output, force) as staged:
            write_model(staged, outputs, record, checkpoint.stored, executor, quantizer=native.block_quantizer())
        return
    with atomic.staged_folder(output, force) as staged:
        sidecars.copy_sidecars(folder, staged)
        for name, text in (extra_files or {}).items():
            (staged / name).write_text(text, encoding="utf-8")
        weights = staged / (QUANTIZED_STEM + _SUFFIX)
        write_model(
            weights, outputs, record, checkpoint.stored, executor, sharded=True, quantizer=native.block_quantizer()
        )


def stack_notes(loaded: LoadedModel) -> dict[str, Any]:
    """What the output records about fused experts, so that a float export can fuse them again."""
    return {"stacks": [asdict(stack) for stack in loaded.stacks]} if loaded.stacks else {}


def _report_float_share(loaded: LoadedModel, tensors: Mapping[str, OutputTensor]) -> None:
    """Say if much of the model stays float: in a warning if no recipe could quantize it, and otherwise in a note."""
    if loaded.carried:
        progress.note(loaded.not_run)
    stored, carried = loaded.checkpoint.stored, set(loaded.carried)
    sizes = {
        name: math.prod(tensor.source.shape)
        for name, tensor in tensors.items()
        if name not in carried and (name not in stored or stored[name].dtype in FLOAT_DTYPES)
    }
    floats = [name for name in sizes if not (tensors[name].scheme or tensors[name].source.scheme)]
    unsupported = [name for name in floats if name not in loaded.tensors]
    total = sum(sizes.values()) or 1

    def share(names: list[str]) -> float:
        return sum(sizes[name] for name in names) / total

    def message(names: list[str]) -> str:
        return f"{share(names):.0%} of the weights stay float, the most in {brief(max(names, key=sizes.__getitem__))}"

    if share(unsupported) >= _FLOAT_SHARE_TO_WARN:
        warn(
            f"{message(unsupported)}, as quantkit does not recognize them as the weights of a matmul or a convolution."
        )
    elif share(floats) >= _FLOAT_SHARE_TO_NOTE:
        progress.note(f"{message(floats)}.")


def _is_export(path: Path) -> bool:
    from quantkit.formats.folder import is_exported_safetensors
    from quantkit.formats.gguf.container import is_exported_gguf
    from quantkit.formats.onnx.files import is_exported_onnx

    checks = {".gguf": is_exported_gguf, ".onnx": is_exported_onnx, _SUFFIX: is_exported_safetensors}
    with contextlib.suppress(OSError):
        files = sorted(path.glob("model*")) if path.is_dir() else [path]
        return any(file.suffix in checks and file.is_file() and checks[file.suffix](file) for file in files)
    return False


def find_quantized_model(given: str | Path | None) -> str | Path:
    """The model that the user named, or else the only one in the current folder."""
    if given is not None:
        return given

    def is_model_folder(path: Path) -> bool:
        with contextlib.suppress(OSError):
            return any((path / f"{QUANTIZED_STEM}{_SUFFIX}{end}").is_file() for end in ("", ".index.json"))
        return False

    if is_model_folder(Path()):
        return Path()
    visible = sorted(path for path in Path().iterdir() if not path.name.startswith("."))
    found = [path for path in visible if is_model_folder(path) or (is_single_file(path) and is_quantized_file(path))]
    found = found or [path for path in visible if _is_export(path)]
    if not found:
        raise InputError(
            "There is no quantized model in this folder. Name one, or run `quantkit quantize MODEL` first."
        )
    if len(found) > 1:
        raise InputError(f"There are several quantized models here: {', '.join(map(str, found))}. Name one.")
    return found[0]
