"""Detecting a model in another format, and opening it beside its float model."""

from __future__ import annotations

from pathlib import Path

from quantkit import nn
from quantkit.architectures import Architecture
from quantkit.architectures.build import LoadedModel
from quantkit.architectures.registry import Factory
from quantkit.base.errors import InputError
from quantkit.base.paths import user_path
from quantkit.checkpoint import Checkpoint, hub
from quantkit.checkpoint.container import read_header
from quantkit.checkpoint.locate import is_hub_path
from quantkit.checkpoint.onnx_file import load_without_data
from quantkit.formats.folder import ORIGIN_KEY
from quantkit.formats.foreign import ForeignModel
from quantkit.formats.gguf.container import is_gguf, read_container

_SUFFIXES = (".gguf", ".onnx")


def foreign_file(model: str | Path, revision: str | None = None) -> Path | None:
    """The GGUF or ONNX file that `model` is, or that it holds in place of safetensors. One on the hub is downloaded."""
    if is_hub_path(model) and str(model).endswith(_SUFFIXES):
        return hub.download(str(model), revision, weights=True)
    path = user_path(model)
    try:
        if not path.is_dir():
            return path if path.is_file() and (path.suffix.lower() in _SUFFIXES or is_gguf(path)) else None
        files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    except (OSError, ValueError):
        return None
    if any(file.suffix.lower() == ".safetensors" for file in files):
        return None
    found = [file for file in files if file.suffix.lower() in _SUFFIXES and file.is_file()]
    if len(found) > 1:
        raise InputError(f"{path}: holds several models ({', '.join(file.name for file in found[:4])}). Name one.")
    return found[0] if found else None


def open_foreign(
    model: Path | Checkpoint, original: LoadedModel, architecture: str | Factory | None, threads: int
) -> ForeignModel:
    # Imported here, so that measuring one of quantkit's own models does not wait for them.
    from quantkit.formats.gguf.reader import open_gguf
    from quantkit.formats.onnx.reader import open_onnx
    from quantkit.formats.safetensors_models import load_quantized

    if isinstance(model, Path):
        if is_gguf(model):
            return open_gguf(model, original)
        name = model.absolute().parent.name if model.stem == "model" else model.stem
        return open_onnx(model, name, original.network, threads)
    loaded, foreign = load_quantized(model, architecture)
    check_same_layers(loaded, original)
    return foreign


def check_same_layers(quantized: LoadedModel, original: LoadedModel) -> None:
    if _task_and_shapes(quantized.network) != _task_and_shapes(original.network):
        raise InputError(
            f"{quantized.checkpoint.location.weights}: not made from {original.checkpoint.location.name}, as their "
            "layers differ. Name its float model with --against."
        )


def _task_and_shapes(network: Architecture) -> tuple[str, list[tuple[int, ...]]]:
    return network.traits.task, [layer.source.shape for layer in network.modules() if isinstance(layer, nn.Weighted)]


def recorded_origin(model: Path | Checkpoint) -> object:
    """What one of our own exports records of where its float model is, or None."""
    if not isinstance(model, Path):
        return read_header(model.files[-1]).metadata.get(ORIGIN_KEY)
    if is_gguf(model):
        return read_container(model).metadata.get(ORIGIN_KEY)
    return next((entry.value for entry in load_without_data(model).metadata_props if entry.key == ORIGIN_KEY), None)
