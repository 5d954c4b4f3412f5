"""Estimates the memory that an evaluation needs, and plans to stream the weights block by block if they do not fit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from quantkit import nn
from quantkit.architectures import Architecture
from quantkit.base import progress
from quantkit.base.errors import InputError, warn
from quantkit.base.units import format_size, parse_size
from quantkit.data import Sample
from quantkit.evaluation.comparison import BATCH_TOKENS, BATCH_VALUES, BatchGroup, sample_size
from quantkit.execution.machine import available_memory, resident_memory
from quantkit.nn.experts import active_shares
from quantkit.quant.number_formats import INT4, INT8

_PACKING = 1.15  # packed panels pad their edges, and carry wider scales and column sums
_LOGITS_BYTES = 40_000_000
_OVERHEAD_BYTES = 24_000_000  # overhead of the tokenizer and the allocator
_MAX_GROUP_BYTES = 2_000_000_000  # with groups this large, reloading the weights takes little of the time
# For images and audio: an upper estimate of the activations between blocks, per value of the input.
_STATE_GROWTH = {"pixel_values": 8, "input_values": 128}
_ARRAY_GROWTH = 32  # for any other input


def _layers(module: nn.Module) -> list[nn.Weighted]:
    return [m for m in module.modules() if isinstance(m, nn.Weighted) and not isinstance(m, nn.Embedding)]


def packed_bytes(module: nn.Module) -> int:
    """The size of a module's packed weights. Embeddings do not count, as they are read from their file."""
    return int(sum(map(_running_bytes, _layers(module))) * _PACKING)


def _running_bytes(layer: nn.Weighted) -> int:
    source = layer.source
    if source.scheme is None or source.scheme.format in (INT4, INT8):
        return source.nbytes
    return int(math.prod(source.shape) * (4 if layer.runs_dequantized else 1.25))


def _loading_bytes(module: nn.Module) -> int:
    """The peak temporary memory for packing one matmul: its weights, and their stacked copy if it is fused."""

    def unpacked(layer: nn.Weighted) -> int:
        scheme = layer.source.scheme
        return _running_bytes(layer) * (3 if scheme and scheme.format is not INT8 else 1)  # packed and unpacked

    stacked = (2 * sum(map(unpacked, m.layers)) for m in module.modules() if isinstance(m, nn.Fused))
    return max([0, *stacked, *map(unpacked, _layers(module))])


def _widths(network: Architecture) -> tuple[int, int]:
    """The activations per token (or per input value) between blocks, and in total inside one block."""
    if (first := network.traits.inputs[0]) != "input_ids":
        growth = _ARRAY_GROWTH if network.traits.takes_raw_tensors else _STATE_GROWTH.get(first, _ARRAY_GROWTH)
        return growth, 4 * growth
    blocks, shares = [_layers(block) for block in network.blocks or [network]], active_shares(network)
    width = max((min(layer.source.shape) for layers in blocks for layer in layers), default=1)
    return width, 3 * width + int(
        max(sum(layer.outputs * shares.get(layer, 1) for layer in layers) for layers in blocks)
    )


def _expected_batch_size(network: Architecture, batch_size: int | None, device: str) -> int:
    """The expected size of a batch, in tokens or input values."""
    tokens = network.traits.inputs[0] == "input_ids"
    if batch_size is None:
        return (BATCH_TOKENS if tokens else BATCH_VALUES)[device]
    return batch_size * (512 if tokens else 150_000)


def _working_bytes(network: Architecture, size: int) -> int:
    return 4 * size * _widths(network)[1] + (_LOGITS_BYTES if network.head else 0)


def _weight_bytes(networks: Sequence[Architecture]) -> int:
    return sum(map(packed_bytes, networks)) + max(map(_loading_bytes, networks))


def required_bytes(networks: Sequence[Architecture], batch_size: int | None = None, device: str = "cpu") -> int:
    """The memory needed to run these networks with all their weights loaded."""
    size = max(_expected_batch_size(networks[0], count, device) for count in (None, batch_size))
    total = _weight_bytes(networks) + _working_bytes(networks[0], size)
    if device != "cuda":
        return total
    # A GPU also holds the embeddings, two larger tiles of logits, and scratch for dequantized weights.
    embeddings = sum(m.source.nbytes for each in networks for m in each.modules() if isinstance(m, nn.Embedding))
    head = networks[0].head
    return total + embeddings + 2**29 + (8 * min(2**28, BATCH_TOKENS["cuda"] * head.outputs) if head else 0)


def memory_limit(max_memory: str | int | None) -> int | None:
    """The process's memory limit: --max-memory, or by default its current use plus 85% of the available memory."""
    if max_memory is not None:
        return parse_size(max_memory)
    free = available_memory()
    return None if free is None else int(0.85 * free) + resident_memory()


@dataclass(frozen=True)
class MemoryPlan:
    streamed: bool = False  # whether the weights are loaded one block at a time
    group_size: int = 0  # in tokens or input values
    largest_batch: float = math.inf  # that fits in the limit, in tokens or input values

    def groups(self, batches: Iterable[list[Sample]]) -> Iterator[BatchGroup]:
        group: BatchGroup = []
        filled = 0
        for batch in batches:
            size = sum(map(sample_size, batch))
            if size > self.largest_batch:
                warn("Some samples are much longer than the first, so the run may pass its memory limit.")
            if group and filled + size > self.group_size:
                yield group
                group, filled = [], 0
            group.append(batch)
            filled += size
        if group:
            yield group


def plan_memory(
    networks: Sequence[Architecture],
    max_memory: str | int | None,
    batch_size: int | None,
    first: Iterable[Sample] = (),
    extra: int = 0,
) -> MemoryPlan:
    """Plan to run each network in turn on a group of batches, and then all their heads together.

    `first` is the first batch, which may be larger than the default if the window is long. `extra` bytes are
    held beside the models.
    """
    if (limit := memory_limit(max_memory)) is None:
        return MemoryPlan()
    size = max(_expected_batch_size(networks[0], batch_size, "cpu"), sum(map(sample_size, first)))
    working, (state_width, working_width) = _working_bytes(networks[0], size), _widths(networks[0])
    held = resident_memory() + _OVERHEAD_BYTES + working + extra
    if (spare := limit - held - _weight_bytes(networks)) >= 0:
        return MemoryPlan(largest_batch=size + spare / (4 * working_width))
    parts = [part for network in networks for _, part in network.children()]
    heads = [network.head for network in networks if network.head]
    peak_weights = max(
        max(packed_bytes(part) + _loading_bytes(part) for part in parts),
        sum(map(packed_bytes, heads)) + max(map(_loading_bytes, heads), default=0),
    )
    minimum = held + peak_weights
    if minimum > limit:
        advice = "Raise --max-memory" if max_memory is not None else "Use a larger machine"
        advice += ", or give a small --batch-size or --window." if minimum - 0.75 * (working + extra) < limit else "."
        raise InputError(
            f"Even one block of layers at a time needs about {format_size(minimum)}, "
            f"and there is {format_size(limit)}. {advice}"
        )
    progress.note(f"The models do not fit in {format_size(limit)}, so they run one block of layers at a time.")
    group_bytes = min(int(0.8 * (limit - minimum)), _MAX_GROUP_BYTES)
    largest = size + (limit - minimum) / (4 * working_width)
    return MemoryPlan(True, group_bytes // (4 * state_width * len(networks) + 32), largest)
