"""Decoding with a KV cache. The step is recorded once, and replayed with new tokens and positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import cast

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture, Batch
from quantkit.architectures.tracing import interpreter
from quantkit.architectures.traits import DECODER_INPUTS, Traits
from quantkit.backends import Backend, Cache, Sequences, Tensor
from quantkit.base.errors import InputError, brief, check_count
from quantkit.graph.interpreter import State
from quantkit.quant.arrays import Array, namespace

_DEFAULT_NEW_TOKENS = 128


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

    def choose(self, ops: Backend, logits: Tensor, random: np.random.Generator) -> np.ndarray:
        """`draw`, from logits that are on the backend."""
        return self.draw(ops.download(logits), random)

    def draw(self, logits: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Sample one token id for each row of logits."""
        if not self.temperature:
            return logits.argmax(axis=1)
        with np.errstate(all="ignore"):  # a tiny temperature leaves all but the best at minus infinity
            scores = (logits - logits.max(axis=1, keepdims=True)).astype(np.float64) / self.temperature
        if self.top_k is not None or self.top_p < 1:
            ranked = np.sort(scores, axis=1)[:, ::-1][:, : self.top_k]
            mass = np.exp(ranked).cumsum(axis=1)
            last = (mass < self.top_p * mass[:, -1:]).sum(axis=1, keepdims=True)
            scores[scores < np.take_along_axis(ranked, last, axis=1)] = -np.inf
        return (scores + random.gumbel(size=scores.shape)).argmax(axis=1)


def sample_tokens(logits: Array, uniforms: np.ndarray) -> tuple[Array, Array]:
    """For each row of logits, the token that a number in [0, 1) picks from its softmax; and those softmaxes."""
    xp = namespace(logits)
    probabilities = xp.exp(logits - logits.max(axis=1, keepdims=True))
    totals = probabilities.cumsum(axis=1)
    probabilities /= totals[:, -1:]
    picks = (totals[:, :-1] <= xp.asarray(uniforms[:, None], np.float32) * totals[:, -1:]).sum(axis=1)
    return picks, probabilities


def decode(
    network: Architecture,
    ops: Backend,
    inputs: Mapping[str, np.ndarray],
    count: int,
    stop_at_eos: bool = False,
    sampling: Sampling | None = None,
    resident_blocks: int | None = None,
) -> Iterator[np.ndarray]:
    """Yield the next token id of each sequence, up to `count` times.

    With `resident_blocks`, the weights of the blocks after so many are read again for each token, to save memory.
    """
    traits, head, sampling = network.traits, network.head, sampling or Sampling()
    if "generation" not in traits.capabilities or (head is None and network.has_kv_cache):
        raise InputError(
            f"Only a causal language model or an encoder-decoder generates, and this model's task is {traits.task}."
        )
    prompt, decoding = network.prepare(ops, inputs), traits.decoding
    assert prompt.mask is not None
    lengths, positions = prompt.mask.sum(axis=1), decoding.max_tokens if decoding else traits.max_tokens
    capacity = int(lengths.max()) + count - 1
    if positions is not None and capacity > positions:
        raise InputError(
            f"{lengths.max():,} tokens and {count:,} new ones are past this model's {positions:,} positions."
        )
    if count == 0:
        return
    ids, ended = np.zeros(len(lengths), np.int64), np.zeros(len(lengths), bool)
    random = np.random.default_rng(sampling.seed)

    def next_token(hidden: Tensor) -> Tensor:
        logits = hidden if head is None else head.forward(ops, hidden)
        return logits if sampling.temperature or decoding else ops.argmax(logits)

    if network.has_kv_cache:
        results = _cached_steps(network, ops, network.encoded(ops, prompt), capacity, next_token, resident_blocks)
    else:
        results = _full_passes(network, ops, inputs["input_ids"], prompt.mask, next_token)
    for index in range(count):
        result = results.send(ids) if index else next(results)
        if decoding:
            chosen = sampling.draw(decoding.restrict(ops.download(result), index), random)
        else:
            chosen = sampling.choose(ops, result, random) if sampling.temperature else ops.download(result)
        ids = np.where(ended, ids, chosen)
        yield ids
        if stop_at_eos:
            ended = np.isin(ids, traits.eos_tokens)
        if ended.all():
            return


def cache_bytes(network: Architecture, length: int) -> int:
    """The size of all layers' caches for one sequence."""
    layers = list(network.modules())
    values = sum(2 * length * m.spec.kv_heads * m.spec.head_dim for m in layers if isinstance(m, nn.Attention))
    return 4 * (values + sum(m.spec.state_size for m in layers if isinstance(m, nn.DeltaNet)))


def default_new_tokens(traits: Traits, prompt_tokens: int = 1) -> int:
    """How many tokens to generate at most: 128 or as many as fit, and for speech, as many as the decoder holds."""
    room = ((traits.decoding.max_tokens if traits.decoding else traits.max_tokens) or 2**31) - prompt_tokens + 1
    return max(room - 1 if traits.is_speech_recognizer else min(_DEFAULT_NEW_TOKENS, room), 1)


def greedy_outputs(network: Architecture, ops: Backend, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """An encoder-decoder's own output for each input, from its start token through its end token, if it gets there."""
    traits, decoding = network.traits, network.traits.decoding
    assert decoding is not None
    count = min(default_new_tokens(traits), (decoding.max_tokens or 2**31) - 1)
    encoder_inputs = {name: values for name, values in inputs.items() if name not in DECODER_INPUTS}
    rows = np.stack(list(decode(network, ops, encoder_inputs, count, stop_at_eos=True)), axis=1)
    ends = (np.append(np.isin(row, traits.eos_tokens), True).argmax() + 1 for row in rows)
    return [np.append(decoding.start_token, row[:end]) for row, end in zip(rows, ends, strict=True)]


_Steps = Generator[Tensor, np.ndarray, None]  # yields `next_token` of each sequence's last state, and is sent the ids


def _cached_steps(
    network: Architecture,
    ops: Backend,
    prompt: Batch,
    capacity: int,
    next_token: Callable[[Tensor], Tensor],
    resident_blocks: int | None,
) -> _Steps:
    assert prompt.mask is not None
    lengths = prompt.mask.sum(axis=1)
    layers = (module for module in network.modules() if isinstance(module, nn.Attention | nn.DeltaNet))
    caches: dict[nn.Module, Cache] = {layer: layer.new_cache(ops, len(lengths), capacity) for layer in layers}

    def forward(batch: Batch) -> Tensor:
        if resident_blocks is None:
            return network.forward(ops, batch)
        staged, state = interpreter(network, ops, batch, by_stage=True), cast(State, ())
        for stage in range(len(network.blocks) + 2):
            state = staged.run_stage(stage, state)
            if resident_blocks < stage <= len(network.blocks):
                network.blocks[stage - 1].release()
        return state[0]

    hidden = forward(replace(prompt, caches=caches, is_prefill=True))
    if hidden.shape[0] > len(lengths):  # from a model with a `forward` of its own
        hidden = ops.take_rows(hidden, ops.upload(np.cumsum(lengths) - 1))
    result = next_token(hidden)
    sequences = Sequences.of(ops, [1] * len(lengths), lengths)
    values = ops.upload(np.zeros(len(lengths), np.int32))
    step = Batch(values, sequences, caches=caches, source=prompt.source, memory=prompt.memory)
    replay = None if resident_blocks is None else lambda: next_token(forward(step))
    for index in itertools.count():
        ops.write(step.values, (yield result).astype(np.int32))
        ops.write(sequences.positions, (lengths + index).astype(np.int32))
        replay = replay or interpreter(network, ops, step).recorded(lambda: next_token(forward(step)))
        result = replay()


def _full_passes(
    network: Architecture, ops: Backend, ids: np.ndarray, mask: np.ndarray, next_token: Callable[[Tensor], Tensor]
) -> _Steps:
    """For an imported graph, which has no KV cache: each step runs the whole text again."""
    while True:
        hidden = network.forward(ops, network.prepare(ops, {"input_ids": ids, "attention_mask": mask}))
        new = yield next_token(ops.take_rows(hidden, ops.upload(np.cumsum(mask.sum(axis=1)) - 1)))
        ids, mask = np.column_stack([ids, new]), np.column_stack([mask, np.ones(len(mask), bool)])
