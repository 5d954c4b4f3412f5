"""A model folder as transformers reads it: small files, a config, and safetensors shards written in chunks."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.base import progress
from quantkit.base.errors import InputError
from quantkit.checkpoint import Checkpoint, writer
from quantkit.checkpoint.container import read_header, write_streams
from quantkit.checkpoint.locate import INDEX_SUFFIX
from quantkit.checkpoint.sidecars import copy_sidecars
from quantkit.checkpoint.stored import stored_bytes
from quantkit.quant.arrays import Shape

SOURCE_KEY = "quantkit.source_hash"  # marks every export, and holds the content hash of the float model

ORIGIN_KEY = "quantkit.origin"  # where the float model is


def source_keys(checkpoint: Checkpoint) -> dict[str, str]:
    """What an export records of its float model. The export workflow puts the origin among the notes."""
    assert checkpoint.record is not None
    origin = checkpoint.record.notes.get(ORIGIN_KEY)
    return {SOURCE_KEY: checkpoint.record.source.hash, **({ORIGIN_KEY: origin} if origin else {})}


def is_exported_safetensors(file: Path) -> bool:
    try:
        return SOURCE_KEY in read_header(file).metadata
    except InputError:
        return False


@dataclass(frozen=True)
class TensorGroup:
    """The output tensors of one weight: their types and shapes by name, and a generator of their values in chunks."""

    tensors: dict[str, tuple[str, Shape]]
    values: Callable[[], Iterable[tuple[str, np.ndarray]]]

    @property
    def nbytes(self) -> int:
        return sum(stored_bytes(*kind) for kind in self.tensors.values())


def write_file(checkpoint: Checkpoint, file: Path, groups: Sequence[TensorGroup]) -> None:
    def values() -> Iterator[tuple[str, np.ndarray]]:
        with progress.track("Exporting", sum(group.nbytes for group in groups)) as advance:
            for group in groups:
                for name, chunk in group.values():
                    yield name, chunk
                    advance(chunk.nbytes)

    tensors = {name: kind for group in groups for name, kind in group.tensors.items()}
    write_streams(file, tensors, {"format": "pt", **source_keys(checkpoint)}, values())


def write_folder(
    checkpoint: Checkpoint, folder: Path, groups: Sequence[TensorGroup], dtype: str, **settings: Any
) -> None:
    """`dtype` is what transformers is to load the weights as, and `settings` are further keys for the config."""
    copy_sidecars(checkpoint.location.folder, folder)
    if checkpoint.config is not None:
        # Under another type, or with none named, a loader would round our values a second time.
        types = dict.fromkeys(("dtype", "torch_dtype"), dtype)
        _write_json(folder / "config.json", checkpoint.config | types | settings)
    shards = _shards(groups)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_file(checkpoint, folder / name, shard)
        weight_map |= {tensor: name for group in shard for tensor in group.tensors}
    if len(shards) > 1:
        metadata = {"total_size": sum(group.nbytes for group in groups)}
        _write_json(folder / f"model{INDEX_SUFFIX}", {"metadata": metadata, "weight_map": weight_map})


def _write_json(file: Path, value: object) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _shards(groups: Sequence[TensorGroup]) -> list[list[TensorGroup]]:
    shards: list[list[TensorGroup]] = [[]]
    free_bytes = writer.SHARD_BYTES
    for group in groups:
        if shards[-1] and (group.nbytes > free_bytes or len(shards[-1]) == writer.SHARD_TENSORS):
            shards.append([])
            free_bytes = writer.SHARD_BYTES
        shards[-1].append(group)
        free_bytes -= group.nbytes
    return shards
