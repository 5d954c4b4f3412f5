"""quantkit's file format: what its safetensors metadata records. docs/format.md is the specification."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import xxhash

from quantkit.base.documents import parse_json
from quantkit.base.errors import InputError, brief, check_choice, check_count
from quantkit.checkpoint.container import Header
from quantkit.checkpoint.stored import FLOAT_DTYPES, StoredTensor
from quantkit.quant import InputPlan, QTensor, Rotate, Scheme, Smooth
from quantkit.quant.arrays import Shape
from quantkit.quant.ggml_layout import own_layout
from quantkit.quant.inputs import Transform
from quantkit.quant.matrices import from_blocks
from quantkit.quant.number_formats import INT4, INT8
from quantkit.quant.scheme import grid_shape
from quantkit.quant.serial import parse_layout

FORMAT_VERSION = 2  # the newest
MANIFEST_KEY = "quantkit"
CHECKSUM_KEY = "quantkit_checksum"
GRAPH_TENSOR = "quantkit.graph"  # the bytes of an imported model's ONNX graph
BLANK_CHECKSUM = "0" * 16
BLANK_HASH = "0" * 32


@dataclass(frozen=True)
class FloatOrigin:
    """The float model that a quantized one came from. Paths are relative to the folder of the quantized weights."""

    hash: str = BLANK_HASH
    path: str | None = None
    hub_id: str | None = None
    revision: str | None = None
    config: str | None = None  # where the config was, for weights that are saved as a single file


@dataclass(frozen=True)
class QuantizationRecord:
    """The model-wide metadata of a quantized checkpoint, repeated in every shard."""

    source: FloatOrigin = field(default_factory=FloatOrigin)
    recipe: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # the checksums of config, tokenizer and preprocessor
    tied: dict[str, str] = field(
        default_factory=dict
    )  # each tied tensor that is not stored, and the tensor that it equals
    notes: dict[str, Any] = field(default_factory=dict)  # facts that do not change how the weights are read
    shards: int = 1


@dataclass(frozen=True)
class QTensorMetadata:
    """All that is stored about a quantized tensor except its arrays. `dtype` is that of the float weight."""

    scheme: Scheme
    shape: Shape
    block_shape: Shape
    input_axis: int
    plan: InputPlan
    dtype: str

    def parts(self) -> dict[str, tuple[str, Shape]]:
        """The dtype and shape of each safetensors entry that stores the tensor, by its name's suffix."""
        scheme, grid = self.scheme, grid_shape(self.shape, self.block_shape)
        parts = {
            "codes": (scheme.format.packed_dtype, scheme.format.packed_shape(self.shape)),
            "scales": (scheme.scale_dtype.upper(), grid),
        }
        if scheme.affine:
            parts["zero_points"] = ("I8", grid)
        if layout := own_layout(scheme.format):
            parts = {"blocks": ("U8", (self.shape[1 - self.input_axis], layout.row_bytes(self.shape[self.input_axis])))}
        return parts | {suffix: ("F32", values.shape) for suffix, values in self.multipliers().items()}

    def multipliers(self) -> dict[str, Any]:
        """The SmoothQuant scales, by their name's suffix."""
        steps = enumerate(self.plan.transforms)
        return {f"smooth{index}": step.multipliers for index, step in steps if isinstance(step, Smooth)}

    def to_dict(self) -> dict[str, Any]:
        plan = self.plan
        transforms = [
            {"kind": "rotate", "size": step.size} if isinstance(step, Rotate) else {"kind": "smooth"}
            for step in plan.transforms
        ]
        return {
            "scheme": self.scheme.to_dict(),
            "shape": list(self.shape),
            "block_shape": list(self.block_shape),
            "input_axis": self.input_axis,
            "dtype": self.dtype,
            "activations": {
                "mode": plan.activations,
                "affine": plan.affine,
                "scale": plan.scale,
                "zero_point": plan.zero_point,
                **({"int8_residual": True} if plan.int8_residual else {}),
            },
            "transforms": transforms,
        }


@dataclass(frozen=True, eq=False)
class StoredQTensor:
    """A `WeightSource` for a quantized tensor in a file."""

    description: QTensorMetadata
    parts: dict[str, StoredTensor]

    @property
    def shape(self) -> Shape:
        return self.description.shape

    @property
    def scheme(self) -> Scheme:
        return self.description.scheme

    @property
    def plan(self) -> InputPlan:
        return self.description.plan

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def load(self, mapped: bool = False) -> QTensor:
        if "blocks" in self.parts:
            weight = from_blocks(self.parts["blocks"].load(mapped), self.scheme)
            return weight if self.description.input_axis else weight.transpose()
        codes = self.scheme.format.unpack(self.parts["codes"].load(mapped), self.shape)
        zero_points = self.parts["zero_points"].load() if self.scheme.affine else None
        return QTensor(codes, self.parts["scales"].load(mapped), zero_points, self.scheme, self.description.block_shape)

    def check_unchanged(self) -> None:
        next(iter(self.parts.values())).check_unchanged()


@dataclass(frozen=True)
class Manifest:
    """The parsed quantkit metadata of one file of a quantized model."""

    record: QuantizationRecord
    quantized: dict[str, StoredQTensor]
    checksums: dict[str, str]  # of every plain tensor in the file


def format_version(tensors: Iterable[QTensorMetadata]) -> int:
    """The oldest version that holds these tensors."""

    def fits_first(scheme: Scheme, plan: InputPlan) -> bool:
        return scheme.format in (INT8, INT4) and scheme.granularity != "tile" and not plan.int8_residual

    return 1 if all(fits_first(each.scheme, each.plan) for each in tensors) else 2


def metadata(
    record: QuantizationRecord, tensor_metadata: Mapping[str, QTensorMetadata], checksums: Mapping[str, str]
) -> dict[str, str]:
    """A file's metadata, with its header's checksum still blank."""
    tensors = {name: description.to_dict() for name, description in tensor_metadata.items()}
    version = format_version(tensor_metadata.values())
    manifest = {"format_version": version, **asdict(record), "tensors": tensors, "checksums": checksums}
    return {MANIFEST_KEY: json.dumps(manifest, sort_keys=True, separators=(",", ":")), CHECKSUM_KEY: BLANK_CHECKSUM}


def _replace_checksum(header: bytes, old: str, new: str) -> bytes:
    before, after = (f'"{CHECKSUM_KEY}":"{value}"'.encode(errors="replace") for value in (old, new))
    return header.replace(before, after, 1)


def with_header_checksum(header: bytes) -> bytes:
    return _replace_checksum(header, BLANK_CHECKSUM, xxhash.xxh3_64_hexdigest(header))


def content_hash(tensors: Mapping[str, tuple[str, Shape, str]]) -> str:
    """A hash of each tensor's name, dtype, shape and checksum, independent of sharding, order and metadata."""
    return xxhash.xxh3_128_hexdigest(json.dumps(sorted(tensors.items()), separators=(",", ":")).encode())


def read_manifest(path: Path, header: Header) -> Manifest | None:
    """Verify and parse a file's manifest. Return None if quantkit did not quantize the file."""
    if MANIFEST_KEY not in header.metadata and CHECKSUM_KEY not in header.metadata:
        return None
    damaged = InputError(f"{path}: damaged or edited, as its header's checksum differs. Copy or quantize it again.")
    try:
        manifest = parse_json(header.metadata.get(MANIFEST_KEY, ""), path)
    except InputError:
        raise damaged from None
    version = manifest.pop("format_version", None) if isinstance(manifest, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(f"{path}: format version {version} needs a newer quantkit; this one reads {FORMAT_VERSION}.")
    checksum = header.metadata.get(CHECKSUM_KEY, "")
    if (
        version not in (1, FORMAT_VERSION)
        or xxhash.xxh3_64_hexdigest(_replace_checksum(header.raw, checksum, BLANK_CHECKSUM)) != checksum
    ):
        raise damaged
    try:
        return _parse(manifest, header.tensors)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _fields(value: object, what: str, **kinds: Any) -> dict[str, Any]:
    """Check that `value` is an object with exactly these keys, whose values are of these types."""
    if not isinstance(value, dict):
        raise InputError(f"{what} must be an object.")
    if unknown := sorted(value.keys() - kinds.keys()):
        raise InputError(f"{what} has the feature {brief(unknown[0])}, which needs a newer quantkit.")
    for key, kind in kinds.items():
        if key not in value or not isinstance(value[key], kind):
            raise InputError(f"{what} lacks a valid {key!r}.")
    return value


def _parse(manifest: dict[str, Any], stored: dict[str, StoredTensor]) -> Manifest:
    objects = dict.fromkeys(("source", "recipe", "files", "tied", "notes", "tensors", "checksums"), dict)
    _fields(manifest, "The manifest", shards=int, **objects)
    tensors, checksums = manifest.pop("tensors"), manifest.pop("checksums")
    origin = _fields(manifest.pop("source"), "The source", **{item.name: str | None for item in fields(FloatOrigin)})
    texts = (*manifest["files"].values(), *manifest["tied"].values(), *checksums.values())
    if checksums.keys() != stored.keys() or not all(isinstance(text, str) for text in texts):
        raise InputError("The manifest's checksums do not cover the file.")
    quantized = {name: _parse_qtensor(name, entry, stored) for name, entry in tensors.items()}
    return Manifest(QuantizationRecord(FloatOrigin(**origin), **manifest), quantized, checksums)


def _parse_qtensor(name: str, entry: object, stored: dict[str, StoredTensor]) -> StoredQTensor:
    what = f"Tensor {brief(name)}"
    layout = {"scheme": dict, "shape": list, "block_shape": list}
    entry = _fields(entry, what, **layout, input_axis=int, dtype=str, activations=dict, transforms=list)
    scheme, shape, block_shape = parse_layout({key: entry[key] for key in layout})
    axis = check_count(f"{what}: the input axis", entry["input_axis"], low=0, high=len(shape) - 1)
    if own_layout(scheme.format) and (len(shape) != 2 or 0 in shape or block_shape != scheme.block_shape(shape, axis)):
        raise InputError(f"{what} is not a matrix in the blocks of {scheme}.")
    check_choice(f"{what}: the dtype", entry["dtype"], FLOAT_DTYPES)

    def part(suffix: str, dtype: str, part_shape: Shape) -> StoredTensor:
        found = stored.get(f"{name}.{suffix}")
        if found is None or (found.dtype, found.shape) != (dtype, part_shape):
            raise InputError(f"{what} lacks its {suffix}, {dtype} of shape {list(part_shape)}.")
        return found

    def transform(index: int, step: object) -> Transform:
        kind = step.get("kind") if isinstance(step, dict) else None
        if kind == "rotate":
            return Rotate(_fields(step, what, kind=str, size=int)["size"])
        if kind == "smooth" and _fields(step, what, kind=str):
            return Smooth(part(f"smooth{index}", "F32", (shape[axis],)).load())
        raise InputError(f"{what} has the input transform {brief(kind)}, which needs a newer quantkit.")

    given = {"int8_residual": False} | entry["activations"]
    _fields(given, what, mode=str, affine=bool, scale=float | None, zero_point=int, int8_residual=bool)
    transforms = tuple(transform(index, step) for index, step in enumerate(entry["transforms"]))
    plan = InputPlan(
        given["mode"], transforms, given["affine"], given["scale"], given["zero_point"], given["int8_residual"]
    )
    plan.check_width(shape[axis])
    description = QTensorMetadata(scheme, shape, block_shape, axis, plan, entry["dtype"])
    return StoredQTensor(description, {suffix: part(suffix, *kind) for suffix, kind in description.parts().items()})
