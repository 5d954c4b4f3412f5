"""Calibration text that a language model writes itself, as in "self-calibration" (arXiv:2410.17170).

Each window is sampled at a temperature of one, from a seed of its own. So its tokens depend neither on how many windows
are written at once, nor on where. Most start at a random token. A chat model also writes chats, with the user's turns.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quantkit import nn
from quantkit.algorithms.calibration import memory
from quantkit.algorithms.calibration.context import BackendHandle, CalibrationContext
from quantkit.architectures.base import Architecture
from quantkit.architectures.generation import Sampling, cache_bytes, decode, sample_tokens
from quantkit.backends import Backend, Tensor
from quantkit.base import progress
from quantkit.base.errors import InputError, muting_warnings
from quantkit.base.units import format_size
from quantkit.data import Sample, collate
from quantkit.data.preprocess.chat import ChatTemplate
from quantkit.data.preprocess.tokenizer import has_tokenizer, load_tokenizer
from quantkit.execution.machine import return_free_memory

WINDOW = 256  # half the usual, for twice as many beginnings in half the steps
_CHAT_PERIOD = 4  # every so many windows, one is a chat
_MAX_AT_ONCE = 64
_PLACEHOLDER = "\ue000"  # a character that no template holds
_PACKING = 1.15  # the memory of packed weights, over their size in the file


def can_write(network: Architecture) -> bool:
    """An imported graph has no KV cache, and would take too long."""
    return network.traits.is_causal_lm and network.has_kv_cache and bool(network.head and network.traits.vocabulary)


def write_windows(
    network: Architecture, folder: Path, seeds: range, length: int, context: CalibrationContext
) -> Iterator[Sample]:
    """One window of up to `length` tokens for each seed. `folder` has the tokenizer, if the model has one."""
    plain, chat = (start if len(start) < length // 2 else [] for start in _beginnings(folder, network))
    firsts = {seed: int(np.random.default_rng([seed, 0]).integers(network.traits.vocabulary or 1)) for seed in seeds}
    prompts = {seed: chat if chat and seed % _CHAT_PERIOD == 1 else [*plain, first] for seed, first in firsts.items()}
    count, resident = _plan_memory(network, length, context.memory)
    units = [{seed: prompts[seed] for seed in seeds[start : start + count]} for start in range(0, len(seeds), count)]
    writer = _Writer(network, context.backend_handle, length - max(len(plain) + 1, len(chat)), resident)
    with progress.track("Writing calibration text", len(seeds)) as advance:
        for windows in context.executor.map(writer, units):
            yield from (Sample({"input_ids": window}) for window in windows)
            advance(len(windows))
    network.release()
    return_free_memory()


def _beginnings(folder: Path, network: Architecture) -> tuple[list[int], list[int]]:
    """The tokens before a plain text, and those before a user's first message, if there is a chat template."""
    plain, chat = list[int](), list[int]()
    with contextlib.suppress(InputError), muting_warnings():
        if has_tokenizer(folder):
            plain = (tokenizer := load_tokenizer(folder)).prefix
            text = ChatTemplate(tokenizer).render([{"role": "user", "content": _PLACEHOLDER}], str(folder))
            chat = tokenizer.encode(text.partition(_PLACEHOLDER)[0], False)
    return (plain, chat) if max([0, *plain, *chat]) < (network.traits.vocabulary or 0) else ([], [])


def _plan_memory(network: Architecture, length: int, limit: int | None) -> tuple[int, int | None]:
    """How many windows to write at once, and how many blocks stay in memory, if not all."""
    if limit is None:
        return _MAX_AT_ONCE, None
    assert network.head is not None
    window = cache_bytes(network, length) + 4 * 5 * network.head.outputs
    sizes = [
        int(_PACKING * sum(each.source.nbytes for each in block.modules() if isinstance(each, nn.Linear)))
        for block in network.blocks
    ]
    room = limit - memory.idle_bytes() - int((1 + _PACKING) * network.head.source.nbytes) - 2 * max(sizes, default=0)
    if room >= sum(sizes) + window:
        return min((room - sum(sizes)) // window, _MAX_AT_ONCE), None
    progress.note(
        f"The model does not fit in {format_size(limit)}, so it writes its calibration text slowly, reading its "
        "weights for each token. --own-text 0 leaves that out."
    )
    count = min(max(room // window, 1), _MAX_AT_ONCE)
    return count, int(np.searchsorted(np.cumsum(sizes), room - count * window))


@dataclass(frozen=True)
class _SeededRows(Sampling):
    """Samples each row by a generator of its own."""

    generators: list[np.random.Generator] = field(default_factory=list)

    @np.errstate(all="ignore")
    def choose(self, ops: Backend, logits: Tensor, random: np.random.Generator) -> np.ndarray:
        return ops.download(sample_tokens(logits, np.array([each.random() for each in self.generators]))[0])


@dataclass(frozen=True)
class _Writer:
    network: Architecture
    backend_handle: BackendHandle
    new_tokens: int
    resident_blocks: int | None

    def __call__(self, prompts: dict[int, list[int]]) -> list[np.ndarray]:
        """`prompts` are by their seeds."""
        inputs = collate([{"input_ids": np.array(prompt, np.int64)} for prompt in prompts.values()])
        sampling = _SeededRows(1.0, generators=[np.random.default_rng([seed, 1]) for seed in prompts])
        ops = self.backend_handle.open()
        rows = np.column_stack(
            list(decode(self.network, ops, inputs, self.new_tokens, False, sampling, self.resident_blocks))
        )
        return [np.concatenate([prompt, row]) for prompt, row in zip(prompts.values(), rows, strict=True)]
