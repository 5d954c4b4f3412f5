"""A model's tensors by name, over one file or several, or in an ONNX file. Opening reads headers alone."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from quantkit.base import progress
from quantkit.base.documents import read_json_object
from quantkit.base.errors import InputError, brief
from quantkit.checkpoint import lora, sidecars
from quantkit.checkpoint.borrowing import adapted_folder
from quantkit.checkpoint.container import Header, check_tensor_count, read_header
from quantkit.checkpoint.format import GRAPH_TENSOR, QuantizationRecord, StoredQTensor, content_hash, read_manifest
from quantkit.checkpoint.locate import Location, locate, with_borrowed
from quantkit.checkpoint.lora_config import ADAPTER_CONFIG, LoraConfig
from quantkit.checkpoint.onnx_file import check_graph_bytes, is_onnx, read_onnx
from quantkit.checkpoint.stored import FLOAT_DTYPES, NARROW_FLOAT_BITS, StoredTensor
from quantkit.execution import Threads

_FOREIGN_ENDINGS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".SCB", ".absmax")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    location: Location
    files: tuple[Path, ...]
    tensors: dict[str, StoredTensor | StoredQTensor]
    stored: dict[str, StoredTensor]  # the raw safetensors entries, of which a quantized tensor has several
    record: QuantizationRecord | None  # None unless quantkit quantized it
    checksums: dict[str, str]
    graph: bytes | None = None  # of an imported model, as `onnx_file` describes it

    @cached_property
    def config(self) -> dict[str, Any] | None:
        folder = self.location.folder
        return None if folder is None else read_json_object(folder / "config.json")

    @property
    def nbytes(self) -> int:
        """The size of the weight files. With an adapter, the size that the merged model would be saved in."""
        if self.location.adapter:
            return sum(map(lora.saved_bytes, self.stored.values()))
        sizes = {tensor.file: tensor.stamp[0] for tensor in self.stored.values()}
        graph_apart = is_onnx(self.location.weights) and self.location.weights not in sizes
        return sum(sizes.values()) + (self.location.weights.stat().st_size if graph_apart else 0)

    @property
    def weight_count(self) -> int:
        """The number of parameters, not counting integer buffers."""
        weights = (t for t in self.tensors.values() if isinstance(t, StoredQTensor) or t.dtype in FLOAT_DTYPES)
        return sum(math.prod(tensor.shape) for tensor in weights)

    def distinct_weight_count(self, copies: Iterable[str]) -> int:
        """The number of parameters without the tied `copies`, which a quantized model does not store."""
        return self.weight_count - sum(math.prod(self.tensors[name].shape) for name in copies)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / max(self.weight_count, 1)

    def with_folder(self, folder: Path | None) -> Checkpoint:
        return replace(self, location=replace(self.location, folder=folder))

    def with_graph(self, graph: bytes | None) -> Checkpoint:
        return replace(self, graph=graph)

    def foreign_quantization(self) -> str | None:
        """The evidence that another tool quantized this model, or None."""
        if settings := (self.config or {}).get("quantization_config"):
            method = settings.get("quant_method") if isinstance(settings, dict) else None
            return f"its config.json has a quantization_config, {brief(method)}"
        for name, tensor in self.tensors.items():
            if isinstance(tensor, StoredTensor):
                quantized = tensor.dtype in ("I8", "U8") and name.endswith("weight") and len(tensor.shape) > 1
                if quantized or tensor.dtype in NARROW_FLOAT_BITS or name.endswith(_FOREIGN_ENDINGS):
                    return f"it holds {brief(name)} as {tensor.dtype}"
        return None

    def require_float(self) -> None:
        if evidence := "by quantkit" if self.record else self.foreign_quantization():
            raise InputError(f"{self.location.weights}: already quantized ({evidence}). Give the float model.")

    def content_hash(self, threads: int = 1) -> str:
        """Hash every tensor's name, dtype, shape and values. Sharding and metadata do not affect the result."""
        found = self._read_checksums(threads)
        return content_hash({name: (tensor.dtype, tensor.shape, found[name]) for name, tensor in self.stored.items()})

    def verify(self, threads: int = 1) -> None:
        """Check a quantized model's every tensor against its checksum."""
        for name, found in self._read_checksums(threads).items() if self.record else ():
            if found != self.checksums[name]:
                raise InputError(
                    f"{self.stored[name].file}: damaged, as the checksum of {brief(name)} differs. "
                    "Copy or quantize it again."
                )

    def changed_sidecar(self) -> str | None:
        """The name of a config or tokenizer file that differs from the one recorded at quantization, or None."""
        folder = self.location.folder
        if not (self.record and folder):
            return None
        present = sidecars.sidecars(folder)
        recorded = self.record.files.items()
        return next((n for n, known in recorded if n not in present or sidecars.checksum(folder / n) != known), None)

    def verify_sidecars(self) -> None:
        if changed := self.changed_sidecar():
            raise InputError(
                f"{self.location.folder}: {changed} is missing, damaged or edited. Restore it, or quantize again."
            )

    def _read_checksums(self, threads: int) -> dict[str, str]:
        found = {}
        with progress.track(f"Checking {self.location.name}", self.nbytes) as advance:
            checksums = Threads(min(threads, 8)).map(StoredTensor.checksum, self.stored.values())
            for (name, tensor), checksum in zip(self.stored.items(), checksums, strict=True):
                found[name] = checksum
                advance(tensor.nbytes)
        return found


def open_checkpoint(
    model: str | Path | Location,
    revision: str | None = None,
    config: str | Path | None = None,
    adapter: str | Path | None = None,
) -> Checkpoint:
    location = model if isinstance(model, Location) else locate(model, revision, adapter=adapter)
    checkpoint = _open_base(location, config)
    return checkpoint if location.adapter is None else _with_adapter(checkpoint, location.adapter.weights)


def _with_adapter(base: Checkpoint, file: Path) -> Checkpoint:
    if base.record or base.graph or base.foreign_quantization():
        raise InputError(
            f"{base.location.weights}: an adapter is merged into float weights from safetensors, which these are not. "
            "Give the float base as the model, and the adapter with --adapter."
        )
    settings, folder = LoraConfig.read(file.with_name(ADAPTER_CONFIG)), base.location.folder
    own = file.with_name("config.json")
    config = read_json_object(own) if own.is_file() else base.config or {}
    tensors, changes = lora.merge(base.stored, config, read_header(file).tensors, settings)
    merged = replace(base, files=(*base.files, file, settings.file), tensors=dict(tensors), stored=tensors)
    return merged.with_folder(folder and adapted_folder(file.parent, folder, changes))


def _open_base(location: Location, config: str | Path | None) -> Checkpoint:
    path = location.weights
    checkpoint = _open_onnx(location) if is_onnx(path) else _with_recorded_config(_open_safetensors(location))
    if config is None:
        return checkpoint
    own = checkpoint.location.folder if checkpoint.record else location.folder or path.parent
    if checkpoint.changed_sidecar() == "config.json":
        own = None
    return replace(checkpoint, location=with_borrowed(location, own, config))


def _open_onnx(location: Location) -> Checkpoint:
    found = read_onnx(location.weights)
    files = dict.fromkeys([location.weights, *(tensor.file for tensor in found.tensors.values())])
    return Checkpoint(location, tuple(files), dict(found.tensors), found.tensors, None, {}, found.graph)


def _open_safetensors(location: Location) -> Checkpoint:
    path = location.weights
    headers = _shard_headers(path) if path.suffix.lower() == ".json" else {path: read_header(path)}
    stored = {name: tensor for header in headers.values() for name, tensor in header.tensors.items()}
    if any(part in name for name in stored for part in ("lora_A", "lora_B", "lora_down", "lora_up")):
        raise InputError(
            f"{path}: holds LoRA tensors, and is not an adapter as peft saves it, with {ADAPTER_CONFIG} beside it."
        )
    manifests = [read_manifest(file, header) for file, header in headers.items()]
    record = manifests[0].record if manifests[0] else None
    if any((manifest and manifest.record) != record for manifest in manifests) or (
        record and record.shards != len(headers)
    ):
        raise InputError(f"{path}: the shards are not those of one whole model. Copy or quantize it again.")
    tensors: dict[str, StoredTensor | StoredQTensor] = dict(stored)
    checksums: dict[str, str] = {}
    for manifest in filter(None, manifests):
        checksums |= manifest.checksums
        for name, tensor in manifest.quantized.items():
            for suffix in tensor.parts:
                tensors.pop(f"{name}.{suffix}")
        tensors |= manifest.quantized
    graph = None
    if GRAPH_TENSOR in stored:
        graph = _read_graph(stored[GRAPH_TENSOR], checksums.get(GRAPH_TENSOR))
        del tensors[GRAPH_TENSOR]
    return Checkpoint(location, tuple(dict.fromkeys([path, *headers])), tensors, stored, record, checksums, graph)


def _read_graph(tensor: StoredTensor, checksum: str | None) -> bytes:
    """The graph is parsed before the weights are verified, so its own checksum is verified here."""
    check_graph_bytes(tensor.nbytes, tensor.file)
    if checksum not in (None, tensor.checksum()):
        raise InputError(f"{tensor.file}: damaged, as the checksum of its graph differs. Copy or quantize it again.")
    return tensor.load().tobytes()


def _with_recorded_config(checkpoint: Checkpoint) -> Checkpoint:
    """Pair a single quantized file with the config that it recorded, not with one that happens to lie beside it."""
    record = checkpoint.record
    if record and not record.files:
        return checkpoint.with_folder(None)
    if not record or record.source.config is None:
        return checkpoint
    weights = checkpoint.location.weights
    recorded = (place.parent / record.source.config for place in (weights, weights.resolve()))
    for folder in (checkpoint.location.folder, *recorded):
        # Unlike Path.is_file, it takes any string.
        if folder and os.path.isfile(folder / "config.json") and not checkpoint.with_folder(folder).changed_sidecar():  # noqa: PTH113
            return checkpoint.with_folder(folder.resolve())
    return checkpoint.with_folder(None)


def _shard_headers(index: Path) -> dict[Path, Header]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index}: not a shard index, as it has no weight_map. Give the model's folder.")
    check_tensor_count(index, len(weight_map))
    listed = {name: sidecars.inside(index.parent, shard, index) for name, shard in weight_map.items()}
    headers: dict[Path, Header] = {}
    holder: dict[str, Path] = {}
    for shard in sorted(set(listed.values())):
        if not shard.is_file():
            raise InputError(f"{index}: the shard {shard.name} is missing. Download or copy it again.")
        headers[shard] = read_header(shard)
        for name in headers[shard].tensors:
            if holder.setdefault(name, shard) != shard:
                raise InputError(f"{index}: {brief(name)} is in both {holder[name].name} and {shard.name}.")
            if name not in listed:
                raise InputError(f"{index}: does not list {brief(name)}, which is in {shard.name}.")
    for name, shard in listed.items():
        if holder.get(name) != shard:
            raise InputError(f"{index}: lists {brief(name)} in {shard.name}, which does not hold it.")
    return headers
