"""The link from a quantized model back to its float model, which survives moving the two together."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from quantkit.base.documents import parse_json
from quantkit.base.errors import InputError
from quantkit.checkpoint.format import FloatOrigin, QuantizationRecord
from quantkit.checkpoint.locate import Location, locate, locate_adapter
from quantkit.checkpoint.reader import Checkpoint, open_checkpoint

# Keys that saving a model again rewrites, and that do not change its outputs.
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache")
_PLACE_KEYS = ("path", "hub_id", "revision")


def _relative(path: Path, start: Path) -> str:
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:  # on another Windows drive
        return path.as_posix()


def origin_of(location: Location, output_folder: Path, single_file: bool) -> FloatOrigin:
    """The origin to record for weights written to `output_folder`. A `single_file` output has no config beside it."""
    start = output_folder.resolve()
    config = _relative(location.folder, start) if single_file and location.folder else None
    if location.hub_id:
        return FloatOrigin(hub_id=location.hub_id, revision=location.revision, config=config)
    return FloatOrigin(path=_relative(location.weights, start), config=config)


def adapter_notes(location: Location, output_folder: Path) -> dict[str, Any]:
    """What the output records about the adapter that was merged, if any."""
    if location.adapter is None:
        return {}
    origin = origin_of(location.adapter, output_folder, single_file=False)
    return {"adapter": {"path": origin.path, "hub_id": origin.hub_id, "revision": origin.revision}}


def recorded_adapter(quantized: Checkpoint) -> tuple[str | Path, str | None] | None:
    """The path or hub id of the adapter that was merged, and its revision."""
    return _adapter_place(quantized.location.weights, quantized.record and quantized.record.notes.get("adapter"))


def _adapter_place(weights: Path, noted: object) -> tuple[str | Path, str | None] | None:
    if not isinstance(noted, dict):
        return None
    if noted.get("hub_id"):
        return str(noted["hub_id"]), str(noted.get("revision"))
    return Path(os.path.normpath(weights.resolve().parent / str(noted.get("path")))), None


def find_float(quantized: Checkpoint, adapter: str | Path | None = None) -> Checkpoint:
    """The model that `quantized` records as its source. Its content is not checked here.

    `adapter` takes the place of the one that it records.
    """
    record = quantized.record or QuantizationRecord()
    return _find(quantized.location.weights, record.source, record.notes.get("adapter"), adapter)


def export_origin(quantized: Checkpoint, output_folder: Path) -> str:
    """Where the float model is, as JSON for an export in `output_folder` to record."""
    assert quantized.record is not None
    start, source = quantized.location.weights.resolve().parent, quantized.record.source

    def moved(place: Any) -> dict[str, Any] | None:
        if not isinstance(place, dict):
            return None
        path = place.get("path") and _relative(
            Path(os.path.normpath(start / str(place["path"]))), output_folder.resolve()
        )
        return {key: value for key, value in {**place, "path": path}.items() if value and key in _PLACE_KEYS}

    adapter = moved(quantized.record.notes.get("adapter"))
    return json.dumps({**(moved(asdict(source)) or {}), **({"adapter": adapter} if adapter else {})})


def find_exported_float(export: Path, origin: object, adapter: str | Path | None) -> Checkpoint:
    """The model that an export's `origin` names, as `export_origin` gave it."""
    found = parse_json(origin, export) if isinstance(origin, str) else None
    if not isinstance(found, dict):
        raise InputError(f"{export}: does not record its float model. Name that with --against.")
    source = FloatOrigin(**{key: str(found[key]) for key in _PLACE_KEYS if found.get(key)})
    return _find(export, source, found.get("adapter"), adapter)


def _find(weights: Path, source: FloatOrigin, noted_adapter: object, adapter: str | Path | None) -> Checkpoint:
    merged: str | Path | Location | None = adapter
    if adapter is None and (recorded := _adapter_place(weights, noted_adapter)):
        try:
            merged = locate_adapter(*recorded)
        except InputError as error:
            raise InputError(f"{error} Name this model's adapter with --adapter.") from error
    try:
        if source.hub_id:
            return open_checkpoint(locate(source.hub_id, source.revision, adapter=merged))
        for folder in (weights.parent, weights.resolve().parent) if source.path else ():
            if os.path.isfile(path := folder / str(source.path)):  # noqa: PTH113 - it takes any string
                return open_checkpoint(locate(path, adapter=merged))
    except InputError as error:
        raise InputError(f"{error} Name the float model with --against.") from error
    where = f"is no longer at {os.path.normpath(weights.parent / source.path)}" if source.path else "is not recorded"
    raise InputError(f"{weights}: its float model {where}. Name it with --against.")


def check_origin(quantized: Checkpoint, original: Checkpoint, content_hash: str) -> None:
    """Refuse a float model other than the one that was quantized."""
    fault = None
    if quantized.record and quantized.record.source.hash != content_hash:
        if adapter := original.location.adapter:
            raise InputError(
                f"{original.location.weights} with the adapter {adapter.weights}: not the float model that was "
                "quantized, as its content differs. Check --adapter and --against, or quantize again."
            )
        fault = "it lacks the --adapter that was merged" if recorded_adapter(quantized) else "its content differs"
    elif original.graph not in (None, quantized.graph):
        fault = "its graph differs"
    elif quantized.record and quantized.config is not None and original.config is not None:
        ours, theirs = quantized.config, original.config
        keys = sorted((ours.keys() | theirs.keys()).difference(_INCIDENTAL_KEYS))
        fault = next(
            (
                f"its config differs in {key!r}"
                for key in keys
                if repr(ours.get(key)) != repr(theirs.get(key)) and ours.get(key) != theirs.get(key)
            ),
            None,
        )
    if fault:
        raise InputError(
            f"{original.location.weights}: not the float model that was quantized, as {fault}. "
            "Name the right one with --against, or quantize again."
        )
