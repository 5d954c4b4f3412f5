"""The weights of a compressed-tensors model, as quantkit's engine takes them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from quantkit.architectures import Config
from quantkit.base.errors import InputError, brief
from quantkit.checkpoint import Checkpoint
from quantkit.checkpoint.stored import FLOAT_DTYPES, StoredTensor
from quantkit.formats.compressed.minifloats import E8M0_BIAS
from quantkit.formats.compressed.packing import unpack_words, words_for
from quantkit.formats.compressed.rotation import read_rotations, sign_matrix
from quantkit.formats.compressed.settings import ConfigGroup, group_for, read_groups
from quantkit.formats.foreign import (
    DequantizedWeight,
    QuantizedTensors,
    RegroupedWeight,
    row_spans,
)
from quantkit.quant import InputPlan, QTensor, Rotate, Scheme
from quantkit.quant.arrays import Shape
from quantkit.quant.fake_quantize import FakeQuantize
from quantkit.quant.number_formats import FP8, INT8, MXFP4, NUMBER_FORMATS, NVFP4
from quantkit.quant.number_formats.minifloat import MiniFloat
from quantkit.quant.scheme import grid_shape

_SCALE = ".weight_scale"
_PARTS = (
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_shape",
    "weight_zero_point",
    "weight_g_idx",
    "weight_global_scale",
)
_INPUT_PARTS = ("input_scale", "input_zero_point", "input_global_scale")


@dataclass(frozen=True, eq=False)
class _CompressedWeight:
    """A `WeightSource` of one module's quantized weight."""

    parts: dict[str, StoredTensor]
    shape: Shape
    block_shape: Shape
    bits: int
    scheme: Scheme
    plan: InputPlan

    @property
    def nbytes(self) -> int:
        return self.scheme.stored_bytes(self.shape)

    def load(self, mapped: bool = False) -> QTensor:
        scales = self.parts["weight_scale"].load().astype(np.float32).reshape(grid_shape(self.shape, self.block_shape))
        points = self._zero_points(scales.shape) if self.scheme.affine else None
        return QTensor(self._codes(), scales, points, self.scheme, self.block_shape)

    def _zero_points(self, grid: Shape) -> np.ndarray:
        stored = self.parts["weight_zero_point"].load()
        if stored.dtype == np.int32:  # packed down the rows
            stored = unpack_words(stored.reshape(-1, grid[1]).T, grid[0], self.bits).T
        return np.ascontiguousarray(stored, np.int8).reshape(grid)

    def _codes(self) -> np.ndarray:
        if "weight" in self.parts:
            return self.parts["weight"].load()
        words, codes = self.parts["weight_packed"].load(mapped=True), np.empty(self.shape, np.int8)
        for span in row_spans(self.shape):
            codes[span] = unpack_words(words[span], self.shape[1], self.bits)
        return codes


@dataclass(frozen=True, eq=False)
class _MiniFloatWeight(DequantizedWeight):
    codes: StoredTensor
    scales: StoredTensor
    format: MiniFloat
    block_shape: Shape
    global_scale: float

    def load(self, mapped: bool = False) -> np.ndarray:
        if self.format is FP8:
            scales = self.scales.load().astype(np.float32)
        elif self.format is NVFP4:
            scales = _fp8_values(replace(self.scales, dtype="U8").load()) / np.float32(self.global_scale)
        else:
            scales = np.ldexp(np.float32(1), self.scales.load().astype(np.int32) - E8M0_BIAS)
        scales, values = scales.reshape(grid_shape(self.shape, self.block_shape)), np.empty(self.shape, np.float32)
        data, (rows, columns) = replace(self.codes, dtype="U8").load(mapped=True), self.block_shape
        for span in row_spans(self.shape):
            if self.format is FP8:
                values[span] = _fp8_values(data[span])
            else:
                bits = self.format.unpack(data[span], values[span].shape).view(np.uint8) & np.uint8(15)
                values[span] = self.format.decode(self.format.from_bits(bits))
            own = scales[np.arange(span.start, span.stop) // rows]
            values[span] *= own if own.shape[1] == 1 else own.repeat(columns, axis=1)[:, : self.shape[1]]
        return values


def _fp8_values(data: np.ndarray) -> np.ndarray:
    return np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32).take(data)


def compressed_tensors(checkpoint: Checkpoint, settings: Config) -> QuantizedTensors:
    where, stored = checkpoint.location.weights, checkpoint.stored
    groups, rotations = read_groups(settings), read_rotations(settings)
    found = QuantizedTensors(dict(stored))
    for module in (name.removesuffix(_SCALE) for name in stored if name.endswith(_SCALE)):
        parts = found.take(module, (*_PARTS, *_INPUT_PARTS))
        is_embedding, named = "embed" in module, f"{where}: {brief(module)}"
        group = group_for(groups, module, "Embedding" if is_embedding else "Linear", where)
        source, kernel = _source(named, parts, group)
        for each in (each for each in rotations if not is_embedding and each.applies_to(module, where)):
            for matrix in found.take(module, (f"{each.group}_input.weight",)).values():
                if not np.array_equal(np.sign(matrix.load()), sign_matrix(each.rotation)):
                    raise InputError(f"{named} has another rotation than Sylvester's Hadamard matrix.")
            source = _rotated(source, each.rotation)
        found.add(module, source, str(group.weights), kernel)
    matrices = (name for name, each in found.tensors.items() if isinstance(each, StoredTensor) and len(each.shape) == 2)
    for module in (name.removesuffix(".weight") for name in matrices if "embed" not in name):
        if any(each.applies_to(module, where) for each in rotations):
            raise InputError(f"{where}: {brief(module)} is rotated but not quantized, which quantkit cannot run.")
    return found


def fp8_tensors(checkpoint: Checkpoint, settings: Config) -> QuantizedTensors:
    """A model with the quant_method "fp8", as Qwen and DeepSeek publish theirs: FP8 in tiles, under other names."""
    settings.choice("activation_scheme", ("dynamic",), "dynamic")
    tile = settings.counts("weight_block_size")
    weights = {"type": "float", "strategy": "block", "block_structure": list(tile)}
    inputs = {"type": "float", "strategy": "group", "group_size": tile[-1], "dynamic": True}
    listed = {"config_groups": {"fp8": {"targets": [], "weights": weights, "input_activations": inputs}}}
    renamed = {name.replace(".weight_scale_inv", _SCALE): tensor for name, tensor in checkpoint.stored.items()}
    return compressed_tensors(replace(checkpoint, stored=renamed), Config(listed, where=settings.where))


@dataclass(frozen=True, eq=False)
class _UnrotatedWeight(DequantizedWeight):
    rotated: DequantizedWeight
    rotation: Rotate

    def load(self, mapped: bool = False) -> np.ndarray:
        return np.ascontiguousarray(self.rotation.on_inputs(self.rotated.load()))


def _rotated(source: _CompressedWeight | DequantizedWeight, rotation: Rotate) -> _CompressedWeight | DequantizedWeight:
    """The source of a layer whose inputs are rotated first."""

    def with_rotation(plan: InputPlan) -> InputPlan:
        return replace(plan, transforms=(rotation, *plan.transforms))

    with_rotation(source.plan).check_width(source.shape[1])
    if isinstance(source, _CompressedWeight):
        return replace(source, plan=with_rotation(source.plan))
    rounding = source.fake_quantize and replace(source.fake_quantize, plan=with_rotation(source.fake_quantize.plan))
    return _UnrotatedWeight(source.shape, rounding, source, rotation)


def _source(
    where: str, parts: dict[str, StoredTensor], group: ConfigGroup
) -> tuple[_CompressedWeight | DequantizedWeight, str]:
    """A module's weight, and a description of how it runs."""
    weights, inputs = group.weights, group.inputs
    if weights.float_format:
        return _minifloat_source(where, parts, group)
    shape = _shape(where, parts, weights.bits)
    block_shape = tuple(min(span or size, size) for span, size in zip(weights.span, shape, strict=True))
    grid = grid_shape(shape, block_shape)
    _check(where, parts, "weight_scale", dict.fromkeys(FLOAT_DTYPES, math.prod(grid)))
    if weights.affine:
        packed = words_for(grid[0], weights.bits) * grid[1]
        _check(where, parts, "weight_zero_point", {"I8": math.prod(grid), "I32": packed})
    granularity = "block" if grid[1] > 1 else "channel"
    # Int8 holds any narrower integers, and nothing but their range would tell unpacked ones from it.
    number_format = INT8 if "weight" in parts else NUMBER_FORMATS.get(f"int{weights.bits}", INT8)
    scheme = Scheme(granularity, block_shape[1], number_format.bits, weights.affine)
    plan, columns = _plan(where, parts, group), _column_groups(where, parts, shape[1], grid[1])
    codes = _CompressedWeight(parts, shape, block_shape, weights.bits, scheme, plan)
    if inputs is None:
        return codes if columns is None else RegroupedWeight(shape, None, codes, columns), "with float inputs"
    block = min(inputs.span[1] or shape[1], shape[1])
    activations = f"{'dynamic' if inputs.dynamic else 'static'} {inputs} inputs"
    if columns is None and not inputs.float_format and block == block_shape[1] and not (inputs.affine and grid[1] > 1):
        return codes, f"on int8 kernels, with {activations}"
    return RegroupedWeight(
        shape, _fake_quantize(where, parts, group), codes, columns
    ), f"dequantized to float32, with {activations}"


def _minifloat_source(where: str, parts: dict[str, StoredTensor], group: ConfigGroup) -> tuple[_MiniFloatWeight, str]:
    number_format, inputs = group.weights.float_format, group.inputs
    assert number_format is not None
    name, dtype = ("weight", "F8_E4M3") if number_format is FP8 else ("weight_packed", "U8")
    codes = parts.get(name)
    if codes is None or codes.dtype != dtype or len(codes.shape) != 2 or 0 in codes.shape:
        raise InputError(f"{where}: its config means a matrix {name} of {dtype}. Save the model with save_compressed.")
    shape = (codes.shape[0], codes.shape[1] * 8 // number_format.bits)
    block_shape = tuple(min(span or size, size) for span, size in zip(group.weights.span, shape, strict=True))
    dtypes = ("F8_E4M3",) if number_format is NVFP4 else ("U8",) if number_format is MXFP4 else FLOAT_DTYPES
    scales = _check(where, parts, "weight_scale", dict.fromkeys(dtypes, math.prod(grid_shape(shape, block_shape))))
    factor = _global_scale(where, parts, "weight_global_scale") if number_format is NVFP4 else 1.0
    source = _MiniFloatWeight(
        shape, _fake_quantize(where, parts, group), codes, scales, number_format, block_shape, factor
    )
    activations = "float" if inputs is None else f"{'dynamic' if inputs.dynamic else 'static'} {inputs}"
    return source, f"dequantized to float32, with {activations} inputs"


def _fake_quantize(where: str, parts: dict[str, StoredTensor], group: ConfigGroup) -> FakeQuantize | None:
    if (inputs := group.inputs) is None:
        return None
    factor = _global_scale(where, parts, "input_global_scale") if inputs.float_format is NVFP4 else None
    return FakeQuantize(_plan(where, parts, group), inputs.span[1], inputs.float_format or INT8, factor)


def _global_scale(where: str, parts: dict[str, StoredTensor], name: str) -> float:
    scale = float(_check(where, parts, name, dict.fromkeys(FLOAT_DTYPES, 1)).load().ravel()[0])
    if not 0 < scale < math.inf:
        raise InputError(f"{where} has the {name} {scale}.")
    return scale


def _check(where: str, parts: dict[str, StoredTensor], name: str, counts: dict[str, int]) -> StoredTensor:
    """The named tensor, checked to have the number of values that `counts` gives for its type."""
    part = parts.get(name)
    if part is None or counts.get(part.dtype) != math.prod(part.shape):
        found = "none" if part is None else f"{part.dtype} of shape {list(part.shape)}"
        dtype, count = next(iter(counts.items()))
        raise InputError(f"{where}: its config means a {name} of {count:,} values such as {dtype}, and it has {found}.")
    return part


def _shape(where: str, parts: dict[str, StoredTensor], bits: int) -> Shape:
    if "weight" in parts:
        codes = parts["weight"]
        if codes.dtype in FLOAT_DTYPES:
            raise InputError(
                f"{where} has scales, but its weight is not quantized. Save the model with save_compressed."
            )
        shape, fits = codes.shape, codes.dtype == "I8"
    else:
        shape = tuple(_check(where, parts, "weight_shape", {"I64": 2, "I32": 2}).load().ravel().tolist())
        codes = _check(where, parts, "weight_packed", {"I32": shape[0] * words_for(shape[1], bits)})
        fits = codes.shape[:-1] == shape[:1]
    if not fits or len(shape) != 2 or min(shape) < 1:
        raise InputError(
            f"{where} is not a matrix of quantized integers, but {codes.dtype} of shape {list(codes.shape)}."
        )
    return shape


def _plan(where: str, parts: dict[str, StoredTensor], group: ConfigGroup) -> InputPlan:
    inputs = group.inputs
    if inputs is None or inputs.dynamic:
        return InputPlan() if inputs is None else InputPlan("dynamic", affine=inputs.affine)
    scale = float(_check(where, parts, "input_scale", dict.fromkeys(FLOAT_DTYPES, 1)).load().ravel()[0])
    point = int(_check(where, parts, "input_zero_point", {"I8": 1}).load().ravel()[0]) if inputs.affine else 0
    if not scale >= 0 or math.isinf(scale):
        raise InputError(f"{where} has the input_scale {scale}.")
    return InputPlan("static", affine=inputs.affine, scale=scale if scale < 3e38 else 0.0, zero_point=point)


def _column_groups(where: str, parts: dict[str, StoredTensor], width: int, count: int) -> np.ndarray | None:
    if "weight_g_idx" not in parts:
        return None
    groups = _check(where, parts, "weight_g_idx", {"I32": width, "I64": width}).load().ravel()
    if groups.min() < -1 or groups.max() >= count:
        raise InputError(f"{where} has a weight_g_idx outside its {count} groups.")
    return None if groups.min() == -1 else groups  # -1 marks one that was never filled
