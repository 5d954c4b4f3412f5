"""Decoding with a KV cache. The step is recorded once, and replayed with new tokens and positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture, Batch
from quantkit.backends import Backend, Sequences, Tensor
from quantkit.base.errors import InputError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf or self.seed < 0:
            raise InputError("The temperature must be finite, and neither it nor the seed may be negative.")


def decode(
    network: Architecture,
    ops: Backend,
    inputs: Mapping[str, np.ndarray],
    count: int,
    stop_at_eos: bool = False,
    sampling: Sampling | None = None,
) -> Iterator[np.ndarray]:
    """Each row's next id, up to `count` times."""
    traits, head, sampling = network.traits, network.head, sampling or Sampling()
    if traits.task != "causal-lm" or head is None:
        raise InputError(f"Only a causal language model generates text, and this model's task is {traits.task}.")
    prompt = network.prepare(ops, inputs)
    assert prompt.mask is not None
    lengths = prompt.mask.sum(axis=1)
    capacity = int(lengths.max()) + count - 1
    if traits.max_tokens is not None and capacity > traits.max_tokens:
        raise InputError(
            f"{lengths.max():,} tokens and {count:,} new ones are more than this model's {traits.max_tokens:,} positions."
        )
    if count == 0:
        return
    layers = (module for module in network.modules() if isinstance(module, nn.Attention))
    caches = {layer: ops.new_cache(layer.packed(ops), len(lengths), capacity) for layer in layers}

    def choices(hidden: Tensor) -> Tensor:
        logits = head.forward(ops, hidden)
        return logits if sampling.temperature else ops.argmax(logits)

    hidden = network.forward(ops, replace(prompt, caches=caches))
    result = choices(ops.take_rows(hidden, ops.upload(np.cumsum(lengths) - 1)))
    sequences = Sequences.of(ops, [1] * len(lengths), lengths)
    step = Batch(ops.upload(np.zeros(len(lengths), np.int32)), sequences, caches=caches)
    replay: Callable[[], Tensor] | None = None
    random = np.random.default_rng(sampling.seed)
    ids, ended = np.zeros(len(lengths), np.int64), np.zeros(len(lengths), bool)
    for index in range(count):
        chosen = ops.download(result)
        if sampling.temperature:
            chosen = (chosen + sampling.temperature * random.gumbel(size=chosen.shape)).argmax(axis=1)
        ids = np.where(ended, ids, chosen)
        yield ids
        if stop_at_eos:
            ended = np.isin(ids, traits.eos_tokens)
        if index == count - 1 or ended.all():
            return
        ops.write(step.values, ids.astype(np.int32))
        ops.write(sequences.positions, (lengths + index).astype(np.int32))
        replay = replay or ops.record(lambda: choices(network.forward(ops, step)))
        result = replay()
