"""Opening a GGUF file for `eval`: the float model's network, with the file's tensors in place of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantkit import nn
from quantkit.architectures.build import LoadedModel
from quantkit.architectures.model_type import GgufOrder
from quantkit.backends import Backend, Tensor
from quantkit.backends.specs import NormSpec
from quantkit.base.errors import InputError, brief, import_extra, warn
from quantkit.formats.constraints import FORMAT_CONSTRAINTS, GGUF_BLOCK
from quantkit.formats.folder import SOURCE_KEY
from quantkit.formats.foreign import (
    DequantizedWeight,
    ForeignModel,
    describe_arithmetic,
    row_spans,
)
from quantkit.formats.gguf.audit import Audit
from quantkit.formats.gguf.container import GgufTensor, read_container
from quantkit.formats.gguf.layout import ExpertPlace, layout_of, reordered
from quantkit.formats.gguf.rotation import read_rotations
from quantkit.quant import InputPlan, QTensor, Rotate, Scheme
from quantkit.quant.arrays import Shape
from quantkit.quant.fake_quantize import FakeQuantize
from quantkit.quant.ggml_layout import GGML_TYPES
from quantkit.quant.matrices import from_blocks
from quantkit.quant.sources import WeightSource

FLOAT_KINDS = ("F32", "F16", "BF16")
_SUPER_BLOCK = 256  # for K-quants, llama.cpp quantizes activations in blocks of this size


def dequantize(data: np.ndarray, kind: str) -> np.ndarray:
    if known := GGML_TYPES.get(kind):
        return from_blocks(data, Scheme(number_format=known.format_name)).dequantize()
    gguf = import_extra("gguf", "gguf", "GGUF")
    with np.errstate(all="ignore"):
        return np.asarray(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]), np.float32)


@dataclass(frozen=True, eq=False)
class _Matrix:
    entry: GgufTensor
    order: GgufOrder  # the permutation that restores the checkpoint's order
    transposed: bool
    transforms: tuple[Rotate, ...]

    def undone(self, values: np.ndarray) -> np.ndarray:
        """Dequantized rows, for inputs that are not rotated."""
        return np.ascontiguousarray(InputPlan(transforms=self.transforms).undo_on_weights(values))

    @property
    def shape(self) -> Shape:
        return self.entry.shape[::-1] if self.transposed else self.entry.shape

    def read(self, span: slice) -> np.ndarray:
        data = self.entry.data
        return data.read(span.start * data.shape[1], (span.stop - span.start, data.shape[1]))


def _four_axes(shape: Shape) -> Shape:
    """A shape as llama.cpp compares it."""
    return (1, 1, 1, *shape)[-4:]


def _rows_of(entry: GgufTensor, start: int, count: int) -> GgufTensor:
    """Some rows of a tensor, such as one expert's, as a matrix."""
    row_bytes = entry.data.shape[1]
    data = replace(entry.data, offset=entry.data.offset + start * row_bytes, shape=(count, row_bytes))
    return replace(entry, shape=(count, entry.shape[-1]), data=data)


@dataclass(frozen=True, eq=False)
class _BlockWeight:
    """A `WeightSource` of a matrix in one of our own number formats."""

    matrix: _Matrix
    shape: Shape
    scheme: Scheme
    nbytes: int
    plan: InputPlan

    def load(self, mapped: bool = False) -> QTensor:
        entry = self.matrix.entry
        weight = from_blocks(reordered(self.matrix.read(slice(0, entry.shape[0])), self.matrix.order), self.scheme)
        return weight.transpose() if self.matrix.transposed else weight


@dataclass(frozen=True, eq=False)
class _DequantizedGgufWeight(DequantizedWeight):
    matrix: _Matrix

    def load(self, mapped: bool = False) -> np.ndarray:
        matrix, entry = self.matrix, self.matrix.entry
        values = np.empty(entry.shape, np.float32)
        for span in row_spans(entry.shape, 1 if matrix.order.rows is None else len(matrix.order.rows)):
            values[span] = reordered(matrix.undone(dequantize(matrix.read(span), entry.kind)), matrix.order)
        return values.T if matrix.transposed else values


class _LazyEmbedding(nn.Embedding):
    """An embedding that dequantizes only the rows that are looked up."""

    source: _DequantizedGgufWeight

    def forward(self, ops: Backend, ids: Tensor) -> Tensor:
        matrix = self.source.matrix
        rows = matrix.entry.data.load(mapped=True)[ops.download(ids)]
        return ops.upload(matrix.undone(dequantize(rows, matrix.entry.kind)))


def open_gguf(path: Path, original: LoadedModel) -> ForeignModel:
    container = read_container(path)
    if reason := FORMAT_CONSTRAINTS["gguf"].model_obstacle(original):
        raise InputError(f"{path}: cannot be measured against {original.checkpoint.location.name}: {reason}.")
    audit = Audit(path, container, layout_of(original))
    audit.check_settings()
    loader = _TensorLoader(audit)
    loader.check_constants()
    network = original.network.replace(loader.replace_weights)
    if stray := sorted(container.tensors.keys() - loader.used):
        raise audit.mismatch(f"the float model has no place for {brief(stray[0])}")
    audit.check_tokenizer()
    if window := audit.layout.window:
        warn(f"{path}: llama.cpp ignores the sliding window of {window:,} tokens, so the file is measured without it.")
    source_hash = str(container.metadata[SOURCE_KEY]) if SOURCE_KEY in container.metadata else None
    return ForeignModel(
        path.stem, container.nbytes, describe_arithmetic(loader.kinds), network, source_hash=source_hash
    )


class _TensorLoader:
    def __init__(self, audit: Audit) -> None:
        self.path, self.container, self.layout, self.mismatch = (
            audit.path,
            audit.container,
            audit.layout,
            audit.mismatch,
        )
        self.rotations = read_rotations(self.container.metadata, list(self.container.tensors), self.path)
        self.used: set[str] = set()
        self.kinds: list[tuple[str, str]] = []

    def check_constants(self) -> None:
        for name, values in self.layout.constants.items():
            if not np.allclose(self._floats(name, values.shape), values, rtol=1e-4):
                raise self.mismatch(f"its {name} gives other {'rotary frequencies' if 'rope' in name else 'values'}")

    def replace_weights(self, module: nn.Module) -> nn.Module:
        if isinstance(module, nn.Attention):
            spec, window = module.spec, None if self.layout.window else module.spec.window
            query_norm, key_norm = self._norm(spec.query_norm), self._norm(spec.key_norm)
            return nn.Attention(replace(spec, window=window, query_norm=query_norm, key_norm=key_norm))
        if not isinstance(module, nn.LayerNorm | nn.Weighted) or not module.path:
            return module
        name, place = self.layout.name_of(module.path, module), self.layout.expert_places.get(module.path)
        order = GgufOrder(*(None if part is None else np.argsort(part) for part in self.layout.order(name)))
        bias = module.bias
        if bias is not None:
            biases = self._floats(f"{name}.bias", (place.experts if place else 1, len(bias)))
            bias = reordered(biases[place.expert if place else 0], GgufOrder(order.rows))
        if isinstance(module, nn.LayerNorm):
            assert module.weight is not None
            return module.copy_with(weight=self._floats(f"{name}.weight", module.weight.shape), bias=bias)
        if name == "output" and "output.weight" not in self.container.tensors:
            name = "token_embd"
        transposed, shape = module.input_axis == 0, module.source.shape
        entry = self._matrix_entry(name, shape[::-1] if transposed else shape, place)
        matrix = _Matrix(entry, order, transposed, tuple(filter(None, [self.rotations.get(f"{name}.weight")])))
        InputPlan(transforms=matrix.transforms).check_width(entry.shape[1])
        if isinstance(module, nn.Embedding):
            return _LazyEmbedding(_DequantizedGgufWeight(shape, None, matrix), path=module.path)
        return module.copy_with(source=self._source(matrix), bias=bias)

    def _matrix_entry(self, name: str, shape: Shape, place: ExpertPlace | None) -> GgufTensor:
        """A layer's matrix, which may be one expert's part of a tensor, or one of two that were merged."""
        rows, (block, _, last) = shape[0], name.rpartition(".")
        if place:
            return _rows_of(self._entry(f"{name}.weight", (place.experts, *shape)), place.expert * rows, rows)
        for merged, parts in self.layout.mapping.merged.items():
            entry = self.container.tensors.get(merged := f"{block}.{merged}.weight")
            if entry and last in parts and entry.shape[0] > rows:
                entry = self._entry(merged, (entry.shape[0], shape[1]))
                return _rows_of(entry, parts.index(last) * (entry.shape[0] - rows), rows)
        return _rows_of(self._entry(f"{name}.weight", shape), 0, rows)

    def _source(self, matrix: _Matrix) -> WeightSource:
        kind, fake_quantize = matrix.entry.kind, None
        plan = InputPlan("dynamic", matrix.transforms)
        if known := GGML_TYPES.get(kind):
            self.kinds.append((kind, f"on int8 kernels, with int8 inputs in blocks of {known.row_multiple}"))
            return _BlockWeight(
                matrix,
                matrix.shape,
                Scheme(scale_dtype="f16", number_format=known.format_name),
                matrix.entry.data.nbytes,
                plan,
            )
        if kind not in FLOAT_KINDS:
            fake_quantize = FakeQuantize(plan, _SUPER_BLOCK if matrix.entry.block == _SUPER_BLOCK else GGUF_BLOCK)
        kernel = (
            f"dequantized to float32, with inputs quantized to int8 in blocks of {fake_quantize.block}"
            if fake_quantize
            else "in float32"
        )
        self.kinds.append((kind, kernel))
        return _DequantizedGgufWeight(matrix.shape, fake_quantize, matrix)

    def _norm(self, spec: NormSpec | None) -> NormSpec | None:
        if spec is None or spec.weight is None:
            return spec
        return replace(spec, weight=self._floats(f"{self.layout.name_of(spec.path)}.weight", spec.weight.shape))

    def _floats(self, name: str, shape: Shape) -> np.ndarray:
        entry = self._entry(name, shape)
        return dequantize(entry.data.load(), entry.kind).reshape(shape)

    def _entry(self, name: str, shape: Shape) -> GgufTensor:
        entry = self.container.tensors.get(name)
        if entry is None or _four_axes(entry.shape) != _four_axes(shape):
            found = "missing" if entry is None else f"{list(entry.shape)}, not {list(shape)}"
            raise self.mismatch(f"{name} is {found}")
        try:
            dequantize(entry.data.read(0, (1, entry.data.shape[1])), entry.kind)
        except NotImplementedError:
            raise InputError(
                f"{self.path}: {name} is {entry.kind}, which the gguf package cannot dequantize."
            ) from None
        self.used.add(name)
        return entry
