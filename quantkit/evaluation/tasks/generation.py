"""Both models answer each prompt by greedy decoding. The answers are compared with each other and with references."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, cast

import numpy as np

from quantkit.architectures import Architecture, Traits
from quantkit.architectures.generation import cache_bytes
from quantkit.backends import Backend
from quantkit.base.errors import warn
from quantkit.base.words import common_prefix_length, percent
from quantkit.data import DataOptions, Sample, Samples, Tokenizer, load_tokenizer
from quantkit.data.preprocess import tool_calls
from quantkit.data.tasks.generation import PromptSample, new_tokens, open_prompts, stop_texts
from quantkit.evaluation.accumulators import Accumulators, Count, Counts, Mean, TopK
from quantkit.evaluation.language_runners import NO_TOKEN, GenerationRunner, text_until
from quantkit.evaluation.metrics import AGREEMENT, CHANCE, GAIN, Metric
from quantkit.evaluation.paired_scores import Score, figures_of, metrics_of, score_rows
from quantkit.evaluation.runners import Runner
from quantkit.evaluation.tasks import examples
from quantkit.evaluation.tasks.answers import CHRF, answer_statistics
from quantkit.evaluation.tasks.base import Outputs, Scores, Task
from quantkit.evaluation.tasks.scoring import ANSWER_AGREEMENT, EXACT_MATCH, WORD_F1, with_scores
from quantkit.evaluation.unit_errors import UnitErrors

CALL_MATCH = Score.fraction("tool_call_match", "rate of right tool calls", "how often the calls are the reference's")
CALL_VALID = Score.fraction(
    "tool_call_valid", "rate of valid tool calls", "how often a call parses, and fits one of the tools"
)
_SCORES = (CALL_MATCH, CALL_VALID, EXACT_MATCH, WORD_F1, CHRF)
_SHARED_PREFIX = Metric(
    "the mean share of an answer that comes before the two part", replace(AGREEMENT, discrete=False), True, CHANCE
)


class Generation(Task):
    name = capability = "generation"
    unit = "prompt"
    option_names = (
        *("template", "shots", "shots_data", "chat", "system"),
        *("max_new_tokens", "stop", "answer_pattern", "metric"),
    )
    is_single_pass = False
    batch_size: ClassVar[int | None] = 16
    metrics = ANSWER_AGREEMENT | {"shared_prefix": _SHARED_PREFIX} | metrics_of(*_SCORES)
    figures = figures_of(*_SCORES) | {
        "first_divergence": Metric("the median number of tokens before two answers part, where they do", GAIN)
    }

    @classmethod
    def accepts(cls, traits: Traits) -> bool:
        return super().accepts(traits) and traits.takes_text

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def samples(self, options: DataOptions) -> Samples:
        return open_prompts(self.folder, self.traits, options, self.options)

    def runner(self, model: Runner) -> Runner:
        count = new_tokens(self.traits, self.options)
        return GenerationRunner(model, self.traits, self._tokenizer, count, stop_texts(self.options))

    def held_bytes(self, network: Architecture, samples: Sequence[Sample]) -> int:
        length = max(len(sample.inputs["input_ids"]) for sample in samples) + new_tokens(self.traits, self.options)
        return len(samples) * cache_bytes(network, length)

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        prompts = cast(Sequence[PromptSample], samples)
        sides = [[row[row != NO_TOKEN] for (rows,) in side.tensors for row in rows] for side in (expected, actual)]
        before, after = ([self._text(ids) for ids in side] for side in sides)
        rows = [
            {score: (first[score], second[score]) for score in first}
            for sample, *pair in zip(prompts, *sides, strict=True)
            for first, second in [[self._statistics(sample, ids) for ids in pair]]
        ]
        scored, errors = score_rows(samples, rows)
        differs = np.not_equal(*(np.array(side, object) for side in (before, after)))
        parted = np.array([common_prefix_length(a, b) for a, b in zip(*sides, strict=True)])
        shared = np.where(differs, parted / [max(len(a), len(b), 1) for a, b in zip(*sides, strict=True)], 1)
        references = [
            list(each.references) if each.references[1:] else next(iter(each.references), None) for each in prompts
        ]
        # An answer that turned right or wrong comes before one that only parts early.
        changes = (
            1 - shared + sum(np.asarray(errors[name][0]) for name in errors if name in ("flips", *CALL_MATCH.flips))
        )
        changed = [_example(prompts[at], changes[at], before[at], after[at]) for at in np.flatnonzero(differs).tolist()]
        return {
            **scored,
            **self.metric_rows(samples, before, after, references),
            "same_answer": Mean.of(~differs),
            "shared_prefix": Mean.of(shared),
            "parted": Counts(Counter(parted[differs].tolist())),
            "unfinished": Count(sum(len(ids) == new_tokens(self.traits, self.options) for ids in sides[0])),
            "changed": TopK(changed),
            "units": UnitErrors.of(
                samples, errors | {"answer_agreement": (differs, 1), "shared_prefix": (1 - shared, 1)}
            ),
        }

    def _text(self, ids: np.ndarray, special_tokens: bool = False) -> str:
        return text_until(self._tokenizer.decode(ids, special_tokens), stop_texts(self.options)).strip()

    def _statistics(self, sample: PromptSample, ids: np.ndarray) -> dict[Score, Sequence[float]]:
        found: dict[Score, Sequence[float]] = {}
        if sample.references:
            found |= answer_statistics(self._text(ids), sample.references, self.options.answer_pattern)
        if sample.tools or sample.calls:
            calls = tool_calls.calls_in_text(self._text(ids, special_tokens=True))
            if sample.calls is not None:
                found[CALL_MATCH] = (tool_calls.are_same(calls, sample.calls), 1)
            if sample.calls != []:  # where the right answer is no call, there is none to parse
                found[CALL_VALID] = (tool_calls.are_valid(calls, sample.tools), 1)
        return found

    def summarize(self, accumulated: Accumulators) -> Scores:
        same, parted = accumulated["same_answer"], accumulated["parted"].counts
        if (unfinished := accumulated["unfinished"].value) * 4 > same.units:
            warn(f"{unfinished:,} of the float model's {same.units:,} answers were cut off. Raise --max-new-tokens.")
        divergence = {"first_divergence": sorted(parted.elements())[parted.total() // 2]} if parted else {}
        where = "".join(f", and the others typically part after {count:,} tokens" for count in divergence.values())
        scores = Scores(
            samples=same.units,
            original={},
            quantized=dict(divergence),
            metrics={"answer_agreement": same.proportion(), "shared_prefix": accumulated["shared_prefix"].proportion()},
            sentence=f"writes the float model's answer {percent(same.value)} of the time{where}",
            changed=examples.with_thumbnails(accumulated["changed"], self.folder),
        )
        return with_scores(scores, accumulated, _SCORES)


def _example(sample: PromptSample, change: float, before: str, after: str) -> dict[str, Any]:
    reference = "\n".join(f"{name} {arguments}" for name, arguments in sample.calls or ())
    entry = examples.entry(
        sample, change, {"float": before, "quantized": after, "label": reference or next(iter(sample.references), None)}
    )
    return entry | {"shared_characters": common_prefix_length(before, after)}
