"""Memory estimates for calibration and sensitivity analysis, and splitting the work to fit `--max-memory`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from quantkit import nn
from quantkit.algorithms.calibration.sample_store import BATCH_TOKENS, BATCH_VALUES, load_inputs
from quantkit.algorithms.calibration.stages import layers_by_input, stage_count
from quantkit.algorithms.statistics import hessian_positions, output_block_size
from quantkit.architectures.base import Architecture
from quantkit.backends import native
from quantkit.base.errors import InputError
from quantkit.base.units import format_size
from quantkit.data import Inputs
from quantkit.data.samples import token_count
from quantkit.execution.machine import resident_memory

_SPARE_BYTES = 60_000_000  # tiles that are being quantized, and the allocator's overhead
_IMAGE_GROWTH = 32  # values that a stage holds at once, for each value of its model's input
_AUDIO_GROWTH = 256
_BACKWARD_GROWTH = 3  # a backward pass also holds transposed weights, every activation, and its gradient
_MAX_LIVE_OUTPUTS = 24  # times the widest input. A token meets few of a layer's experts
_STATE_VALUES = 2048  # between blocks, for each patch or frame: a ViT has fewer, and a ResNet's first blocks more


def relative_batch_size(batch_files: Iterable[Path]) -> float:
    """The ratio of the largest batch's activations to a usual batch's. One long sample can make it large."""

    def of(inputs: Inputs) -> float:
        if "input_ids" in inputs:
            return float(token_count(inputs) / BATCH_TOKENS)
        growth = _AUDIO_GROWTH / _IMAGE_GROWTH if "input_values" in inputs else 1
        return growth * sum(array.size for array in inputs.values()) / BATCH_VALUES

    return max([1.0, *(of(load_inputs(file)) for file in batch_files)])


def _hessian_bytes(layer: nn.Weighted) -> int:
    """Two Hessians are held at once: the running sum, and either one batch's or the copy that is factored."""
    shape = layer.source.shape
    return 2 * 4 * (shape[layer.input_axis] * hessian_positions(shape)) ** 2


def _running_bytes(groups: Sequence[tuple[nn.Weighted, ...]], head: nn.Linear | None, batch_ratio: float) -> int:
    """A stage's packed weights, one matmul's unpacked weights, and a batch's activations."""
    run = [group for group in groups if group[0] is not head]
    weights = [sum(layer.source.nbytes for layer in group) for group in run]
    if any(isinstance(group[0], nn.Conv2d) for group in run):
        values = _IMAGE_GROWTH * BATCH_VALUES
    else:
        inputs = [group[0].source.shape[group[0].input_axis] for group in groups]
        outputs = sum(layer.outputs for group in run for layer in group)
        outputs = min(outputs, _MAX_LIVE_OUTPUTS * max(inputs, default=0))
        values = BATCH_TOKENS * (outputs + 3 * max(inputs, default=0))
    return sum(weights) + 2 * max(weights, default=0) + int(4 * batch_ratio * values)


def idle_bytes() -> int:
    """The process's memory between stages. The kernels' idle buffers are freed, or activations would count twice."""
    native.free_idle_buffers()
    return resident_memory() + _SPARE_BYTES


def state_bytes(network: Architecture, rows: float) -> int:
    """The size of the hidden states between two blocks, for so many tokens, patches or frames."""
    if network.traits.inputs[0] != "input_ids":
        return int(4 * rows * _STATE_VALUES)
    layers = (layer for stage in range(stage_count(network)) for layer, *_ in layers_by_input(network, stage))
    return int(4 * rows * max((min(layer.source.shape) for layer in layers), default=1))


def check_limit(doing: str, needed: int, limit: int | None, advice: str = "") -> None:
    if limit is not None and needed > limit:
        raise InputError(
            f"{doing} even one block of layers needs about {format_size(needed)}, "
            f"and there is {format_size(limit)}. Raise --max-memory{advice}."
        )


def sensitivity_bytes(network: Architecture, batch_ratio: float) -> tuple[int, int]:
    """The bytes of a float block with one variant of it, and the bytes of each variant's hidden states."""
    stages = (layers_by_input(network, stage) for stage in range(stage_count(network)))
    held = idle_bytes() + 2 * max(_running_bytes(groups, None, batch_ratio) for groups in stages)
    tokens = network.traits.inputs[0] == "input_ids"
    return held, state_bytes(network, batch_ratio * BATCH_TOKENS) if tokens else int(
        batch_ratio * _IMAGE_GROWTH * BATCH_VALUES
    )


def variants_at_once(network: Architecture, most: int, limit: int | None, batch_ratio: float) -> int:
    if limit is None:
        return most
    held, state = sensitivity_bytes(network, batch_ratio)
    check_limit("Measuring the sensitivity of", held + state, limit)
    return min(most, (limit - held) // state)


def _stage_bytes(
    groups: Sequence[tuple[nn.Weighted, ...]],
    head: nn.Linear | None,
    with_hessians: Collection[str],
    batch_ratio: float,
    sequential: Collection[str],
) -> tuple[int, list[int]]:
    """The bytes needed to run the stage, and the bytes of each input's Hessian, with any drift that goes with it."""
    needs = [
        _hessian_bytes(group[0])
        * sum(any(layer.path in names for layer in group) for names in (with_hessians, sequential))
        for group in groups
    ]
    return idle_bytes() + _running_bytes(groups, head, batch_ratio), needs


def calibration_bytes(
    groups: Sequence[tuple[nn.Weighted, ...]],
    head: nn.Linear | None,
    with_hessians: Collection[str],
    limit: int | None,
    batch_ratio: float,
    sequential: Collection[str] = (),
) -> int:
    """A stage's peak memory: with all its Hessians where `limit` allows, and at least with the largest."""
    return peak_bytes(*_stage_bytes(groups, head, with_hessians, batch_ratio, sequential), limit)


def peak_bytes(held: int, needs: list[int], limit: int | None) -> int:
    whole = held + sum(needs)
    return max(held + max(needs, default=0), whole if limit is None else min(whole, limit))


def split_by_hessian_memory(
    groups: Sequence[tuple[nn.Weighted, ...]],
    head: nn.Linear | None,
    with_hessians: Collection[str],
    limit: int | None,
    batch_ratio: float,
    sequential: Collection[str] = (),
) -> list[list[nn.Weighted]]:
    """Split the stage's layers into as few passes over the data as leave room for their Hessians."""
    return _split(groups, *_stage_bytes(groups, head, with_hessians, batch_ratio, sequential), limit)


def gradient_bytes(
    groups: Sequence[tuple[nn.Weighted, ...]], with_hessians: Collection[str], batch_ratio: float
) -> tuple[int, list[int]]:
    """The bytes needed to backpropagate through a stage, and the bytes of each group's output Hessians."""
    needs = [
        sum(2 * 4 * layer.outputs * output_block_size(layer.outputs) for layer in group if layer.path in with_hessians)
        for group in groups
    ]
    return idle_bytes() + _BACKWARD_GROWTH * _running_bytes(groups, None, batch_ratio), needs


def split_by_gradient_memory(
    groups: Sequence[tuple[nn.Weighted, ...]], with_hessians: Collection[str], limit: int | None, batch_ratio: float
) -> list[list[nn.Weighted]]:
    return _split(groups, *gradient_bytes(groups, with_hessians, batch_ratio), limit)


def _split(
    groups: Sequence[tuple[nn.Weighted, ...]], held: int, needs: list[int], limit: int | None
) -> list[list[nn.Weighted]]:
    """Pack the groups into passes that fit the limit, with at least one Hessian in each.

    It never refuses: callers check the limit before any work, and `held` can grow by what the allocator keeps.
    """
    layers_per_pass: list[list[nn.Weighted]] = [[]]
    filled = 0
    for group, need in zip(groups, needs, strict=True):
        if limit is not None and filled and need and held + filled + need > limit:
            layers_per_pass.append([])
            filled = 0
        layers_per_pass[-1] += group
        filled += need
    return layers_per_pass
