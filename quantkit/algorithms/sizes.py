"""The bytes that a tensor will take in the file, known before it is quantized."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from quantkit.algorithms.registry import expected_plan
from quantkit.quant import Smooth
from quantkit.quant.roles import TensorInfo
from quantkit.quant.settings import Settings

# Upper bounds on the header's text, apart from names.
_PART_BYTES = 130  # a plain tensor's place and checksum
_DESCRIPTION_BYTES = 400
_TRANSFORM_BYTES = 36


def float_bytes(name: str, nbytes: int) -> int:
    return nbytes + 2 * len(name) + _PART_BYTES


def quantized_bytes(tensor: TensorInfo, settings: Settings) -> int:
    """A quantized tensor's size with its share of the header, which may be a slight overestimate."""
    scheme, name = settings.scheme_for(tensor), tensor.name
    transforms = expected_plan(tensor, settings).transforms
    smooths = sum(isinstance(transform, Smooth) for transform in transforms)
    header = (2 + scheme.affine + smooths) * float_bytes(f"{name}.scales", 0)
    header += len(name) + _DESCRIPTION_BYTES + _TRANSFORM_BYTES * len(transforms)
    return header + scheme.stored_bytes(tensor.shape, tensor.input_axis) + smooths * 4 * tensor.shape[tensor.input_axis]


def fitted_to_plain(
    tensors: Mapping[str, TensorInfo], chosen: Mapping[str, Settings], groups: Iterable[tuple[str, ...]]
) -> dict[str, Settings]:
    """`chosen`, with the block size doubled in enough of `groups` that the file is no larger than under `plain`.

    The largest layers go first, since each of their weights matters least, and among equals those near 60% of the
    model's depth. Nothing changes if it would take over 75% of the weights.
    """
    excess = 2_000 + sum(  # the recipe's own text is longer too
        quantized_bytes(tensors[name], settings) - quantized_bytes(tensors[name], _plain(settings))
        for name, settings in chosen.items()
    )
    able = [group for group in groups if all(_can_widen(tensors[name], chosen.get(name)) for name in group)]
    sizes = [sum(math.prod(tensors[name].shape) for name in group) for group in able]
    allowance = sum(math.prod(tensors[name].shape) for name in chosen) * 0.75
    fitted = dict(chosen)
    for index in sorted(range(len(able)), key=lambda index: (-sizes[index], abs(index - 0.6 * len(able)))):
        if excess <= 0:
            break
        if sizes[index] > allowance:  # such as a multilingual embedding, which is most of its model
            continue
        allowance -= sizes[index]
        for name in able[index]:
            fitted[name] = replace(chosen[name], block_size=2 * chosen[name].block_size)
            excess -= quantized_bytes(tensors[name], chosen[name]) - quantized_bytes(tensors[name], fitted[name])
    return fitted if excess <= 0 else dict(chosen)


def _plain(settings: Settings) -> Settings:
    return Settings(bits=settings.bits, number_format=settings.number_format)


def _can_widen(tensor: TensorInfo, settings: Settings | None) -> bool:
    if settings is None or tensor.role == "head" or settings.scheme_for(tensor).granularity != "block":
        return False
    if settings.scheme.format.fixed_block:
        return False
    return tensor.shape[tensor.input_axis] % (2 * settings.block_size) == 0
