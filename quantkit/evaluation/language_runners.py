"""Runners that use a language model to score continuations or to write them. Each output is a tuple of one array."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np

from quantkit.architectures.continuations import Continuations
from quantkit.architectures.generation import decode
from quantkit.architectures.traits import DECODER_INPUTS, Traits
from quantkit.backends import Backend, Tensor
from quantkit.data import Inputs, Tokenizer, collate
from quantkit.evaluation.runners import NetworkRunner, Runner, tile_count

CONTEXT_LENGTHS = "context_lengths"
NO_TOKEN = -1


@dataclass(frozen=True, eq=False)
class _LanguageRunner(Runner):
    runner: Runner
    traits: Traits

    def logits(self, ops: Backend, hidden: Tensor) -> Tensor:
        return self.runner.logits(ops, hidden)

    def release(self) -> None:
        self.runner.release()

    def _whole_texts(self, ops: Backend, texts: Sequence[np.ndarray], kept: Sequence[slice]) -> np.ndarray:
        """Some rows of each text's output, for a model that has no KV cache."""
        size, rows = self.traits.max_batch or len(texts), []
        for start in range(0, len(texts), size):
            some = texts[start : start + size]
            (output,) = self.runner.outputs(ops, [collate([{"input_ids": ids} for ids in some])], lambda fraction: None)
            parts = np.split(ops.download(output), np.cumsum([len(ids) for ids in some])[:-1])
            rows += [part[span].copy() for part, span in zip(parts, kept[start:], strict=False)]
        return np.concatenate(rows)


class LikelihoodRunner(_LanguageRunner):
    """A batch also has `CONTEXT_LENGTHS`. Neighbouring texts with one context share it.

    Each text gets a row of two numbers: its continuation's log-likelihood, and 1 if greedy decoding would write it.
    """

    def outputs(self, ops: Backend, batches: Sequence[Inputs], advance: Callable[[float], None]) -> list[Tensor]:
        pairs, runner = [_contexts_and_endings(batch) for batch in batches], self.runner
        if isinstance(runner, NetworkRunner) and runner.network.has_kv_cache:
            runs = [Continuations(runner.network, ops, *_by_context(each)) for each in pairs]
            for stage in range(stages := len(runner.network.blocks) + 2):
                for run in runs:
                    run.run_stage(stage)
                advance(1 / stages)
                runner.release()
            states = (run.hidden_states() for run in runs)
        else:
            states = (
                self._whole_texts(ops, [np.append(*pair) for pair in each], [slice(len(c) - 1, -1) for c, _ in each])
                for each in pairs
            )
        return [(self._scores(ops, rows, [e for _, e in each]),) for rows, each in zip(states, pairs, strict=True)]

    def _scores(self, ops: Backend, hidden: np.ndarray, endings: list[np.ndarray]) -> np.ndarray:
        targets, tiles, results = np.concatenate(endings), tile_count(ops, len(hidden), self.traits.vocabulary or 1), []
        for rows, wanted in zip(np.array_split(hidden, tiles), np.array_split(targets, tiles), strict=True):
            logits = self.logits(ops, ops.upload(rows))
            compared = ops.compare_logits(logits, logits, ops.upload(wanted))
            results.append(np.column_stack([-compared.expected_loss, compared.expected_top != wanted]))
        totals = np.add.reduceat(np.concatenate(results), np.cumsum([0, *map(len, endings[:-1])]))
        return np.column_stack([totals[:, 0], totals[:, 1] == 0])


def _contexts_and_endings(batch: Inputs) -> list[tuple[np.ndarray, np.ndarray]]:
    rows = zip(batch["input_ids"], batch[CONTEXT_LENGTHS], batch["attention_mask"].sum(axis=1), strict=True)
    return [(ids[:start], ids[start:end]) for ids, start, end in rows]


def _by_context(pairs: list[tuple[np.ndarray, np.ndarray]]) -> tuple[list[np.ndarray], list[list[np.ndarray]]]:
    groups = [list(group) for _, group in groupby(pairs, lambda pair: pair[0].tobytes())]
    return [group[0][0] for group in groups], [[ending for _, ending in group] for group in groups]


@dataclass(frozen=True, eq=False)
class GenerationRunner(_LanguageRunner):
    """Greedy decoding, up to an EOS, a stop text or `count` tokens. It gives [prompts, count] ids, and no EOS."""

    tokenizer: Tokenizer
    count: int
    stops: tuple[str, ...] = ()

    def outputs(self, ops: Backend, batches: Sequence[Inputs], advance: Callable[[float], None]) -> list[Tensor]:
        return [(self._answers(ops, batch, lambda fraction: advance(fraction / len(batches))),) for batch in batches]

    def _answers(self, ops: Backend, batch: Inputs, advance: Callable[[float], None]) -> np.ndarray:
        answers = np.full((len(batch["input_ids"]), self.count), NO_TOKEN)
        running, tail = set(range(len(answers))), max((len(stop.encode()) for stop in self.stops), default=0) + 1
        for index, ids in enumerate(islice(self._steps(ops, batch), self.count)):
            running -= {row for row in running if ids[row] in self.traits.eos_tokens}
            for row in list(running):
                answers[row, index] = ids[row]
                last = self.tokenizer.decode(answers[row, : index + 1][-tail:], True) if self.stops else ""
                if any(stop in last for stop in self.stops):
                    running.remove(row)
            advance(1 / self.count)
            if not running:
                break
        return answers

    def _steps(self, ops: Backend, batch: Inputs) -> Iterator[np.ndarray]:
        if isinstance(runner := self.runner, NetworkRunner):
            inputs = {name: values for name, values in batch.items() if name not in DECODER_INPUTS}
            yield from decode(runner.network, ops, inputs, self.count, resident_blocks=0 if runner.streamed else None)
            return
        texts = [ids[mask == 1] for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
        while True:
            hidden = self._whole_texts(ops, texts, [slice(-1, None)] * len(texts))
            yield (ids := ops.download(self.logits(ops, ops.upload(hidden))).argmax(axis=1))
            texts = list(map(np.append, texts, ids))


def text_until(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
