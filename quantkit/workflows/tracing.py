"""Giving a checkpoint a graph by tracing its torch module on the first samples of the data."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.architectures.build import LoadedModel, build, config_of
from quantkit.architectures.config import Config
from quantkit.architectures.imported.interface import sample_input
from quantkit.architectures.traits import Output, Traits
from quantkit.base import atomic, progress
from quantkit.base.errors import InputError, check_keys, muting_warnings, warn
from quantkit.base.units import format_size
from quantkit.checkpoint import Checkpoint, open_checkpoint
from quantkit.checkpoint.container import read_header, write_streams
from quantkit.checkpoint.format import GRAPH_TENSOR
from quantkit.checkpoint.stored import DTYPE_NAMES
from quantkit.data import DataOptions, Inputs, collate, open_samples
from quantkit.data.arrays import array_names
from quantkit.data.preprocess.images import load_image_processor
from quantkit.data.synthetic import synthetic_image
from quantkit.evaluation.memory import memory_limit
from quantkit.formats.torch import modules
from quantkit.formats.torch.export import run_module
from quantkit.formats.torch.modules import LoadedModule
from quantkit.formats.torch.tracing import trace

_BATCH = 2  # torch takes a size of 1 for a fixed one
_TOKENS = 64
_BYTES_PER_WEIGHT = 12  # in float32: torch's copy, ours that is checked against it, and the exporter's work
_SAVED_MODULE_KEY = "quantkit.module"


def trace_own_module(checkpoint: Checkpoint, builder: Callable[[], Any], data: DataOptions | None) -> LoadedModel:
    return _traced(modules.own_module(builder, checkpoint), checkpoint, data)


def trace_library_model(unknown: LoadedModel, data: DataOptions | None, max_memory: str | int | None) -> LoadedModel:
    """The model as transformers or timm builds it. Where that fails, it stays unknown, and says why."""
    checkpoint, config = unknown.checkpoint, config_of(unknown.checkpoint)
    if not (config.get("model_type") or config.get("architecture")):
        return unknown
    try:
        needed, limit = _BYTES_PER_WEIGHT * checkpoint.weight_count, memory_limit(max_memory)
        if limit is not None and needed > limit:
            raise InputError(f"Tracing it needs about {format_size(needed)}, and there is {format_size(limit)}.")
        traced = _traced(modules.library_module(config, checkpoint), checkpoint, data)
    except _DataError as error:
        raise InputError(str(error)) from error
    except InputError as error:
        return replace(unknown, why_unknown=f"{unknown.why_unknown}. {str(error).removesuffix('.')}")
    if traced.network.traits.inputs[0] == "pixel_values" and not traced.network.traits.takes_raw_tensors:
        _check_image_processor(config, traced.folder)
    return traced


class _DataError(InputError):
    """The user's data is at fault, and not the model."""


def _traced(loaded: LoadedModule, checkpoint: Checkpoint, data: DataOptions | None) -> LoadedModel:
    config = config_of(checkpoint)
    folder = checkpoint.location.folder or checkpoint.location.weights.parent
    options = data or DataOptions()
    needed = loaded.needed_inputs
    if loaded.is_transformers and needed == ["input_ids", "decoder_input_ids"]:
        with contextlib.suppress(InputError):  # BART and its like make the second from the first
            run_module(loaded, {"input_ids": np.full((1, 4), 5)})
            needed = ["input_ids"]
    given = array_names(Path(options.data or ""), options, needed) if _is_npz(options) else []
    samples = sample_input([*needed, *(name for name in given if name in loaded.parameters)], config)
    if samples is None or (given and not loaded.is_transformers):
        inputs, any_size = _first_rows(loaded, needed, folder, options), True
    else:
        inputs, any_size = _example(loaded, samples, needed[0], config, folder, options)
    return build(checkpoint.with_graph(trace(loaded, checkpoint, inputs, any_size)))


def _is_npz(options: DataOptions) -> bool:
    return Path(options.data or "").suffix.lower() == ".npz"


def _first_rows(loaded: LoadedModule, needed: list[str], folder: Path, options: DataOptions) -> Inputs:
    if not _is_npz(options):
        raise InputError(f"Tracing it needs --data, an .npz file of forward's arguments: {', '.join(needed)}.")
    path = Path(options.data or "")
    given = array_names(path, options, needed if loaded.is_transformers else loaded.parameters)
    if len(given) == len(needed) == 1 and given[0] not in loaded.parameters:
        given = needed
    if not loaded.takes_any_keyword:
        check_keys(f"{path}, as the arguments of forward", given, loaded.parameters)
    names = [name for name in dict.fromkeys((*loaded.parameters, *given)) if name in given or name in needed]
    traits = Traits("tensors", tuple(names), outputs=(Output("", 0),))
    rows = _read(folder, traits, options)
    return {name: np.stack([row[name] for row in rows]) for name in names}


def _read(folder: Path, traits: Traits, options: DataOptions) -> list[Inputs]:
    """The first samples, repeated if there are too few. The command's own reading of the data gives its warnings."""
    try:
        with muting_warnings(), progress.listening(None):
            samples = open_samples(folder, traits, options, calibration=True)
            rows = [sample.inputs for sample in islice(samples, _BATCH)]
    except InputError as error:
        raise (InputError if options.data is None else _DataError)(str(error)) from error
    return (rows * _BATCH)[:_BATCH]


def _example(
    loaded: LoadedModule, samples: str, argument: str, config: Config, folder: Path, options: DataOptions
) -> tuple[Inputs, bool]:
    """A batch of made-up tokens or built-in media, so that the graph does not depend on the data; and if sizes vary."""
    if samples == "input_ids":
        text = config.section("text_config") if config.get("text_config") else config
        length = max(min(_TOKENS, (text.get("max_position_embeddings") or 0) - 2), 0) or _TOKENS
        vocabulary = text.count("vocab_size", 100)
        mask = (np.arange(length) < np.array([[length], [length - length // 4]])).astype(np.int64)
        ids = np.random.default_rng(0).integers(min(5, vocabulary - 1), vocabulary, mask.shape)
        padding = text.get("pad_token_id", 0)
        inputs = {
            "input_ids": np.where(mask, ids, padding if padding in range(vocabulary) else 0),
            "attention_mask": mask,
        }
        if (text.get("type_vocab_size") or 0) > 1:
            inputs["token_type_ids"] = mask * (np.arange(length) >= length // 2)
        return {name: array for name, array in inputs.items() if name in loaded.parameters}, True
    is_npz = _is_npz(options)
    traits = Traits("tensors", (samples,), outputs=(Output("", 0),), has_preprocessor=True)
    first, second = (row[samples] for row in _read(folder, traits, options if is_npz else DataOptions()))
    batch = collate([{argument: first}, {argument: second if second.shape == first.shape else first[..., ::-1]}])
    return batch, is_npz or samples != "pixel_values" or not load_image_processor(folder).has_fixed_size


def _check_image_processor(config: Config, folder: Path) -> None:
    """Warn if quantkit reads an image otherwise than transformers does, whose processors have many more options."""
    image = synthetic_image("processor").resize((301, 203))
    if (theirs := modules.processed_image(config, folder, image)) is None:
        return
    ours = load_image_processor(folder)(image, folder)["pixel_values"]
    if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > 0.02 * np.abs(theirs).mean():
        warn(
            f"{folder}: quantkit does not prepare images quite as this model's processor does. Both models get the "
            "same pixels, but for figures on the processor's own, give --data an .npz file of its pixel_values."
        )


def save_module(module: Any, file: Path, data: DataOptions | None, config: str | Path | None, force: bool) -> None:
    """Write a module's weights and its graph to a safetensors file, which later commands take for the float model."""
    atomic.check_output(file, [], force, _is_saved_module)
    with modules.quietly("Copying the module"):
        loaded = LoadedModule(modules.detached_copy(module))
        by_identity = {
            id(each): (name, each) for name, each in reversed(loaded.module.state_dict(keep_vars=True).items())
        }
        arrays = {name: each.detach().numpy() for name, each in by_identity.values() if hasattr(each, "detach")}
    if not sum(math.prod(array.shape) for array in arrays.values()):
        raise InputError(f"{type(module).__name__} has no weights.")
    with atomic.temporary_folder() as folder:
        _write(weights := folder / f"{type(module).__name__}.safetensors", arrays)
        graph = _traced(loaded, open_checkpoint(weights, config=config), data).checkpoint.graph or b""
    with atomic.staged_file(file, force) as staged:
        _write(staged, arrays | {GRAPH_TENSOR: np.frombuffer(graph, np.uint8)})
    progress.note(f"The module's float weights and its graph are in {file}, which `evaluate` needs.")


def _write(file: Path, arrays: dict[str, np.ndarray]) -> None:
    kinds = {name: (DTYPE_NAMES[array.dtype], array.shape) for name, array in arrays.items()}
    write_streams(file, kinds, {"format": "pt", _SAVED_MODULE_KEY: "1"}, arrays.items())


def _is_saved_module(file: Path) -> bool:
    try:
        return _SAVED_MODULE_KEY in read_header(file).metadata
    except InputError:
        return False
