"""Writing a folder in the compressed-tensors format: integers as `int-quantized` or `pack-quantized`, FP8 and FP4."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from quantkit import nn
from quantkit.algorithms.folding import recorded_folds
from quantkit.architectures.build import LoadedModel
from quantkit.base import progress
from quantkit.base.errors import warn
from quantkit.checkpoint.format import StoredQTensor
from quantkit.checkpoint.stored import DTYPES, StoredTensor
from quantkit.formats.chunks import row_chunks
from quantkit.formats.compressed import rotation
from quantkit.formats.compressed.minifloats import global_scale, minifloat_group, minifloat_scheme, rounds_scales
from quantkit.formats.compressed.packing import pack_words, words_for
from quantkit.formats.compressed.vllm import kernel_notes
from quantkit.formats.constraints import FORMAT_CONSTRAINTS, half_dtype
from quantkit.formats.floats import FLOAT_TYPES, float_group
from quantkit.formats.folder import TensorGroup, write_folder
from quantkit.quant import QTensor, Rotate, blocks
from quantkit.quant.number_formats import NVFP4
from quantkit.quant.scale_format import HALF_DTYPES
from quantkit.quant.sources import InMemoryWeight


def write_compressed(loaded: LoadedModel, folder: Path) -> None:
    sources = {name: loaded.checkpoint.tensors[name] for name in loaded.tensors}
    quantized = {name: source for name, source in sources.items() if isinstance(source, StoredQTensor)}
    dtype = _model_dtype(loaded, quantized)
    _note_kernels(loaded, quantized)
    names = loaded.model_type.vllm if loaded.model_type else None
    assert names is not None
    groups, ignored, global_scales = [], [names.head], _global_scales(loaded, quantized)
    floats = {layer.path for layer in loaded.network.modules() if isinstance(layer, nn.Linear)} - loaded.tensors.keys()
    # A wrapper's loader changes the prefixes of its names, so they are matched by their ends.
    is_wrapped = bool(loaded.carried)
    if is_wrapped:
        ignored += [f"re:.*{re.escape(part)}.*" for part in (names.head, *loaded.carried_parts)]
    targets: dict[str, list[str]] = {}  # by the JSON of their scheme
    rotated: Rotate | None = None
    for stored, source in sorted(loaded.checkpoint.tensors.items()):
        name, info = names.tensor_name(stored), loaded.tensors.get(stored)
        linear, path = info is not None and info.role == "linear", name.removesuffix(".weight")
        if linear and isinstance(source, StoredQTensor):
            if source.scheme.format.is_integer:
                groups.append(_integer_group(path, source, dtype))
            else:
                groups.append(minifloat_group(path, source, dtype or "F32", global_scales.get(stored, 1.0)))
            for step in source.plan.transforms:
                assert isinstance(step, Rotate)
                rotated = step
                matrix = InMemoryWeight(rotation.sign_matrix(step))
                groups.append(float_group(f"{path}.{rotation.MATRIX_SUFFIX}", matrix, "F32"))
            targets.setdefault(json.dumps(_scheme(source)), []).append(_pattern(path, is_wrapped))
            continue
        if isinstance(source, StoredQTensor):
            progress.note(f"{name} is written dequantized, as vLLM runs it in float.")
        if (
            info is not None and info.aliases and path.endswith(names.head)
        ):  # a tied pair is read from the embedding's name
            name = f"{names.embedding}.weight"
        groups.append(float_group(name, source, "F32" if isinstance(source, StoredQTensor) else source.dtype))
        ignored += [_pattern(path, is_wrapped)] * (linear or stored in floats)
    tied = any(info.aliases for info in loaded.tensors.values())
    config = _config(targets, ignored)
    if rotated:
        config["transform_config"] = rotation.transform_config(rotated, config["ignore"])
        warn(rotation.WARNING)
    settings = {"quantization_config": config, "tie_word_embeddings": tied}
    of_experts = {json.dumps(_scheme(source)) for name, source in quantized.items() if loaded.tensors[name].stack}
    if of_experts and not names.experts_in_transformers:
        warn("This export is for vLLM alone: transformers does not load this family's experts when they are quantized.")
    elif len(of_experts) > 1:
        warn("This model's layers differ in their experts' scheme. vLLM follows that, but transformers does not.")
    write_folder(loaded.checkpoint, folder, groups, FLOAT_TYPES[(dtype or "F32").lower()], **settings)


def _global_scales(loaded: LoadedModel, quantized: Mapping[str, StoredQTensor]) -> dict[str, float]:
    """The global scale of each NVFP4 tensor."""
    fused = {name: group for group in FORMAT_CONSTRAINTS["compressed-tensors"].fused_tensors(loaded) for name in group}
    groups = dict.fromkeys(fused.get(name, (name,)) for name, each in quantized.items() if each.scheme.format is NVFP4)
    scales = {group: global_scale(quantized[name] for name in group) for group in groups}
    found = {name: scale for group, scale in scales.items() for name in group}
    if rounded := [name for name, scale in found.items() if rounds_scales(quantized[name], scale)]:
        progress.note(f"NVFP4 rounds the scales of some near-zero blocks again, as in {rounded[0]}.")
    return found


def _pattern(path: str, by_end: bool) -> str:
    """How the config names a module. One pattern stands for all of a layer's experts."""
    if expert := re.search(r"layers\.(\d+)\.(\w+\.)?experts\.", path):
        return rf"re:.*layers\.{expert[1]}\.(\w+\.)?experts\..*"
    end = re.escape(path[max(path.find("layers."), 0) :])
    return f"re:.*{end}$" if by_end else path


def _model_dtype(loaded: LoadedModel, quantized: Mapping[str, StoredQTensor]) -> str | None:
    """The float model's 16-bit type, if it holds every value that quantization made. None stands for float32."""
    dtype, checkpoint = half_dtype(loaded), loaded.checkpoint
    if dtype is None:
        return None
    assert checkpoint.record is not None
    folded = (
        checkpoint.tensors[name] for fold in recorded_folds(checkpoint.record.notes) for name in fold.target.vectors
    )
    if all(isinstance(vector, StoredTensor) and vector.dtype == dtype for vector in folded) and all(
        loaded.tensors[name].role == "linear" and _scales_fit(source, dtype) for name, source in quantized.items()
    ):
        return dtype
    warn(
        f"This model was not quantized for {FLOAT_TYPES[dtype.lower()]}, so its config says float32: transformers "
        "takes twice the memory, and vLLM rounds the scales again. Quantize it again with --target compressed-tensors."
    )
    return None


def _scales_fit(source: StoredQTensor, dtype: str) -> bool:
    scales = np.append(source.parts["scales"].load(), np.float32(source.plan.scale or 0))
    with np.errstate(over="ignore", under="ignore"):
        return np.array_equal(scales.astype(HALF_DTYPES[dtype]).astype(np.float32), scales)


def _note_kernels(loaded: LoadedModel, quantized: Mapping[str, StoredQTensor]) -> None:
    for note in kernel_notes(
        loaded.tensors, {name: (source.scheme, source.plan) for name, source in quantized.items()}
    ):
        progress.note(note)
    linear = (source for name, source in quantized.items() if loaded.tensors[name].role == "linear")
    if any(source.scheme.format.signed_scales and (source.parts["scales"].load() < 0).any() for source in linear):
        warn(
            "This model has negative int4 scales, for which vLLM's Marlin kernel with int8 inputs is reported to give "
            "wrong results. Quantize it again with --target compressed-tensors, which makes them positive."
        )


def _scheme(source: StoredQTensor) -> dict[str, Any]:
    scheme, plan = source.scheme, source.plan
    if not scheme.format.is_integer:
        return minifloat_scheme(source)
    grouped = scheme.granularity == "block"
    weights = {
        "type": "int",
        "num_bits": scheme.bits,
        "symmetric": not scheme.affine,
        "strategy": "group" if grouped else "channel",
        "group_size": scheme.block_size if grouped else None,
        "dynamic": False,
    }
    if plan.activations == "float":
        return {"format": "pack-quantized", "weights": weights, "input_activations": None}
    dynamic = plan.activations == "dynamic"
    inputs = {"type": "int", "num_bits": 8, "symmetric": not plan.affine, "dynamic": dynamic}
    inputs["strategy"] = "token" if dynamic else "tensor"
    return {"format": "int-quantized", "weights": weights, "input_activations": inputs}


def _config(targets: dict[str, list[str]], ignored: list[str]) -> dict[str, Any]:
    schemes = [
        json.loads(key) | {"targets": list(dict.fromkeys(names)) if len(targets) > 1 else ["Linear"]}
        for key, names in targets.items()
    ]
    formats = {scheme["format"] for scheme in schemes}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        "ignore": list(dict.fromkeys(ignored)),
    }


def _without_zero_scales(weight: QTensor) -> QTensor:
    """An equal tensor in which all-zero groups have a scale of one, since loaders divide by scales."""
    empty = weight.scales == 0
    if not empty.any():
        return weight
    zero = 0 if weight.zero_points is None else blocks.spread(weight.zero_points)
    codes = np.where(blocks.spread(empty), zero, blocks.split(weight.codes, weight.block_shape))
    return replace(weight, codes=blocks.join(codes, weight.shape), scales=np.where(empty, 1, weight.scales))


def _integer_group(path: str, source: StoredQTensor, half: str | None) -> TensorGroup:
    """A quantized layer's tensors. Scales are written in the 16-bit type `half`, or with None, as they are stored."""
    (rows, inputs), scheme, plan = source.shape, source.scheme, source.plan
    columns, packed = source.parts["scales"].shape[1], plan.activations == "float"
    codes = f"{path}.weight_packed" if packed else f"{path}.weight"
    scale_dtype, input_dtype = half or scheme.scale_dtype.upper(), half or "F32"
    tensors = {
        codes: ("I32", (rows, words_for(inputs, scheme.bits))) if packed else ("I8", source.shape),
        f"{path}.weight_scale": (scale_dtype, (rows, columns)),
    }
    fixed: dict[str, tuple[str, np.ndarray]] = {}
    if packed:
        fixed["weight_shape"] = "I64", np.array(source.shape, np.int64)
    if scheme.affine:
        tensors[f"{path}.weight_zero_point"] = "I32", (words_for(rows, scheme.bits), columns)
    if plan.scale is not None:
        # A scale of zero quantizes every input to zero, and so does the largest scale.
        largest = ml_dtypes.finfo(DTYPES[input_dtype]).max
        fixed["input_scale"] = input_dtype, np.array([plan.scale or largest], DTYPES[input_dtype])
        if plan.affine:
            fixed["input_zero_point"] = "I8", np.array([plan.zero_point], np.int8)
    tensors |= {f"{path}.{suffix}": (dtype, array.shape) for suffix, (dtype, array) in fixed.items()}

    def values() -> Iterator[tuple[str, np.ndarray]]:
        yield from ((f"{path}.{suffix}", array) for suffix, (_, array) in fixed.items())
        for chunk in row_chunks(source, 8):  # zero points are packed down the rows, up to 8 to a word
            assert isinstance(chunk, QTensor)
            chunk = _without_zero_scales(chunk)
            yield codes, pack_words(chunk.codes, scheme.bits) if packed else chunk.codes
            yield f"{path}.weight_scale", chunk.scales.astype(DTYPES[scale_dtype])
            if chunk.zero_points is not None:
                yield f"{path}.weight_zero_point", pack_words(chunk.zero_points.T, scheme.bits).T

    return TensorGroup(tensors, values)
