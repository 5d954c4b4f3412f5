"""How compressed-tensors stores FP8, NVFP4 and MXFP4 weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from quantkit.checkpoint.format import StoredQTensor
from quantkit.checkpoint.stored import DTYPES
from quantkit.formats.chunks import row_chunks
from quantkit.formats.folder import TensorGroup
from quantkit.quant import QTensor
from quantkit.quant.number_formats import FP8, MXFP4, NVFP4
from quantkit.quant.number_formats.minifloat import MiniFloat

E8M0_BIAS = 127


def minifloat_scheme(source: StoredQTensor) -> dict[str, Any]:
    """A config group, without its targets."""
    scheme = source.scheme
    shared = {"type": "float", "num_bits": scheme.bits, "symmetric": True, "dynamic": False}
    if scheme.format is not FP8:
        strategy, dtype = ("tensor_group", "float8_e4m3fn") if scheme.format is NVFP4 else ("group", "uint8")
        weights = shared | {"strategy": strategy, "group_size": scheme.block_size, "scale_dtype": f"torch.{dtype}"}
        return {"format": f"{scheme.format.name}-pack-quantized", "weights": weights, "input_activations": None}
    weights, inputs = shared | {"strategy": "channel"}, shared | {"strategy": "token", "dynamic": True}
    if scheme.granularity == "tile":
        weights |= {"strategy": "block", "block_structure": [scheme.block_size] * 2}
        inputs |= {"strategy": "group", "group_size": scheme.block_size}
    if source.plan.activations == "float":
        return {"format": "naive-quantized", "weights": weights, "input_activations": None}
    return {"format": "float-quantized", "weights": weights, "input_activations": inputs}


def global_scale(fused: Iterable[StoredQTensor]) -> float:
    """NVFP4's scale for layers that vLLM fuses: the largest power of two that keeps their block scales within E4M3."""
    peak = max(float(source.parts["scales"].load().max()) for source in fused)
    return float(2.0 ** min(math.floor(math.log2(FP8.largest / peak)), 100)) if peak else 1.0


def rounds_scales(source: StoredQTensor, global_scale: float) -> bool:
    """Whether a block is so far below the largest, about 30,000 times, that E4M3 has too few bits for its scale."""
    scales = source.parts["scales"].load().astype(np.float32) * np.float32(global_scale)
    return not np.array_equal(FP8.rounded(scales), scales)


def minifloat_group(path: str, source: StoredQTensor, scale_dtype: str, global_scale: float) -> TensorGroup:
    (rows, inputs), number_format = source.shape, source.scheme.format
    assert isinstance(number_format, MiniFloat)
    grid, is_tiled = source.parts["scales"].shape, source.scheme.granularity == "tile"
    codes, scales, factor = (
        f"{path}.weight{end}" for end in ("" if number_format is FP8 else "_packed", "_scale", "_global_scale")
    )
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {
        codes: ("F8_E4M3", source.shape) if number_format is FP8 else ("U8", (rows, inputs // 2)),
        scales: (
            {NVFP4: "F8_E4M3", MXFP4: "U8"}.get(number_format, scale_dtype),
            grid if is_tiled else (rows, grid[1]),
        ),  # type: ignore[call-overload]
        **({factor: ("F32", (1,))} if number_format is NVFP4 else {}),
    }

    def stored_scales(values: np.ndarray) -> np.ndarray:
        """A block of zeros gets a scale of one, since loaders divide by scales."""
        values = np.where(values == 0, np.float32(1 / global_scale), values.astype(np.float32))
        if number_format is NVFP4:
            return FP8.to_bits(np.maximum(FP8.encode(values * np.float32(global_scale)), 1).astype(np.int8))
        if number_format is MXFP4:
            return np.asarray(np.clip(np.frexp(values)[1] - 1 + E8M0_BIAS, 0, 254), np.uint8)
        return values.astype(DTYPES[scale_dtype])

    def values() -> Iterator[tuple[str, np.ndarray]]:
        if factor in tensors:
            yield factor, np.array([global_scale], np.float32)
        if is_tiled:
            yield scales, stored_scales(source.parts["scales"].load())
        for chunk in row_chunks(source):
            assert isinstance(chunk, QTensor)
            yield codes, number_format.pack(number_format.to_bits(chunk.codes).view(np.int8))
            if not is_tiled:
                yield scales, stored_scales(chunk.scales)

    return TensorGroup(tensors, values)
