"""Decoding with a KV cache. The step is recorded once, and replayed with new tokens and positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture, Batch
from quantkit.architectures.tracing import interpreter
from quantkit.backends import Backend, Cache, Sequences, Tensor
from quantkit.base.errors import InputError, brief, check_count


@dataclass(frozen=True)
class Sampling:
    """Greedy at a temperature of zero. Otherwise top-k sampling, followed by top-p (nucleus) sampling."""

    temperature: float = 0.0
    seed: int = 0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= float(self.temperature) < math.inf):
            raise InputError(f"The temperature must be a finite number, 0 or more, not {brief(self.temperature)}.")
        if not (isinstance(self.top_p, Real) and 0 < float(self.top_p) <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {brief(self.top_p)}.")
        check_count("The seed", self.seed, 0, 2**64 - 1)
        if self.top_k is not None:
            check_count("top_k", self.top_k)

    def draw(self, logits: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Sample one token id for each row of logits."""
        with np.errstate(all="ignore"):  # a tiny temperature leaves all but the best at minus infinity
            scores = (logits - logits.max(axis=1, keepdims=True)).astype(np.float64) / self.temperature
        if self.top_k is not None or self.top_p < 1:
            ranked = np.sort(scores, axis=1)[:, ::-1][:, : self.top_k]
            mass = np.exp(ranked).cumsum(axis=1)
            last = (mass < self.top_p * mass[:, -1:]).sum(axis=1, keepdims=True)
            scores[scores < np.take_along_axis(ranked, last, axis=1)] = -np.inf
        return (scores + random.gumbel(size=scores.shape)).argmax(axis=1)


def decode(
    network: Architecture,
    ops: Backend,
    inputs: Mapping[str, np.ndarray],
    count: int,
    stop_at_eos: bool = False,
    sampling: Sampling | None = None,
) -> Iterator[np.ndarray]:
    """Yield the next token id of each sequence, up to `count` times."""
    traits, head, sampling = network.traits, network.head, sampling or Sampling()
    if traits.task != "causal-lm" or (head is None and network.has_kv_cache):
        raise InputError(f"Only a causal language model generates text, and this model's task is {traits.task}.")
    prompt = network.prepare(ops, inputs)
    assert prompt.mask is not None
    lengths = prompt.mask.sum(axis=1)
    capacity = int(lengths.max()) + count - 1
    if traits.max_tokens is not None and capacity > traits.max_tokens:
        raise InputError(
            f"{lengths.max():,} tokens and {count:,} new ones are past this model's {traits.max_tokens:,} positions."
        )
    if count == 0:
        return
    ids, ended = np.zeros(len(lengths), np.int64), np.zeros(len(lengths), bool)
    random = np.random.default_rng(sampling.seed)

    def next_token(hidden: Tensor) -> Tensor:
        logits = hidden if head is None else head.forward(ops, hidden)
        return logits if sampling.temperature else ops.argmax(logits)

    if network.has_kv_cache:
        results = _cached_steps(network, ops, prompt, capacity, next_token)
    else:
        results = _full_passes(network, ops, inputs["input_ids"], prompt.mask, next_token)
    for index in range(count):
        chosen = ops.download(results.send(ids) if index else next(results))
        if sampling.temperature:
            chosen = sampling.draw(chosen, random)
        ids = np.where(ended, ids, chosen)
        yield ids
        if stop_at_eos:
            ended = np.isin(ids, traits.eos_tokens)
        if ended.all():
            return


_Steps = Generator[Tensor, np.ndarray, None]  # yields `next_token` of each sequence's last state, and is sent the ids


def _cached_steps(
    network: Architecture, ops: Backend, prompt: Batch, capacity: int, next_token: Callable[[Tensor], Tensor]
) -> _Steps:
    assert prompt.mask is not None
    lengths = prompt.mask.sum(axis=1)
    layers = (module for module in network.modules() if isinstance(module, nn.Attention | nn.DeltaNet))
    caches: dict[nn.Module, Cache] = {layer: layer.new_cache(ops, len(lengths), capacity) for layer in layers}
    hidden = network.forward(ops, replace(prompt, caches=caches))
    result = next_token(ops.take_rows(hidden, ops.upload(np.cumsum(lengths) - 1)))
    sequences = Sequences.of(ops, [1] * len(lengths), lengths)
    step = Batch(ops.upload(np.zeros(len(lengths), np.int32)), sequences, caches=caches)
    replay: Callable[[], Tensor] | None = None
    for index in itertools.count():
        ops.write(step.values, (yield result).astype(np.int32))
        ops.write(sequences.positions, (lengths + index).astype(np.int32))
        replay = replay or interpreter(network, ops, step).recorded(lambda: next_token(network.forward(ops, step)))
        result = replay()


def _full_passes(
    network: Architecture, ops: Backend, ids: np.ndarray, mask: np.ndarray, next_token: Callable[[Tensor], Tensor]
) -> _Steps:
    """For an imported graph, which has no KV cache: each step runs the whole text again."""
    while True:
        hidden = network.forward(ops, network.prepare(ops, {"input_ids": ids, "attention_mask": mask}))
        new = yield next_token(ops.take_rows(hidden, ops.upload(np.cumsum(mask.sum(axis=1)) - 1)))
        ids, mask = np.column_stack([ids, new]), np.column_stack([mask, np.ones(len(mask), bool)])
