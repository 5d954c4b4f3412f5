"""Speech recognition: KL and top-1 agreement per frame or token and, with transcripts, the word error rate."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from quantkit.backends import Backend
from quantkit.backends.protocol import LogitComparison
from quantkit.base.errors import InputError, warn
from quantkit.data import Inputs, Sample, Tokenizer, collate, load_tokenizer
from quantkit.data.preprocess.alphabet import Alphabet
from quantkit.data.samples import DECODER_IDS
from quantkit.evaluation.accumulators import Accumulators, Mean, TopK
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.metrics import AGREEMENT, CHANCE, MISTAKE_RATE, Metric
from quantkit.evaluation.tasks import examples
from quantkit.evaluation.tasks.base import Outputs, Scores, Task
from quantkit.evaluation.tasks.logits import (
    LOGIT_METRICS,
    agreement_accumulators,
    agreement_errors,
    agreement_metrics,
    compare_on_host,
    compare_rows,
    kl_histogram,
)
from quantkit.evaluation.unit_errors import UnitErrors
from quantkit.execution import merge_into

_MIN_CLIPS = 20  # for an interval on the word error rate, since one clip can change many words


class Speech(Task):
    name = output_kind = "speech-ctc"
    metrics = LOGIT_METRICS | {
        "transcript_agreement": Metric("how often the transcript is the same", AGREEMENT, percent=True, worst=CHANCE),
        "wer_delta": Metric("the change in word error rate", MISTAKE_RATE, percent=True, worst=1, unchanged=0),
    }
    figures: ClassVar[dict[str, Metric]] = {"wer": Metric("the word error rate", MISTAKE_RATE, percent=True, worst=1)}
    option_names = ("metric",)

    @cached_property
    def _alphabet(self) -> Alphabet:
        return Alphabet(self.folder)

    def inputs(self, samples: Sequence[Sample]) -> list[Inputs]:
        """Each clip runs alone, since padding would change wav2vec2's normalization statistics."""
        return [collate([sample.inputs]) for sample in samples]

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        total: Accumulators = {}
        for index, sample in enumerate(samples):
            sides = (replace(side, tensors=side.tensors[index : index + 1]) for side in (expected, actual))
            merge_into(total, self._score_clip(sample, *self._compare(ops, sample, *sides)))
        return total

    def _compare(
        self, ops: Backend, sample: Sample, expected: Outputs, actual: Outputs
    ) -> tuple[LogitComparison, str, str]:
        """The comparison of one clip's logits, and both models' transcripts."""
        sides = (ops.download(side.runner.logits(ops, side.tensors[0])) for side in (expected, actual))
        compared = compare_on_host(*(logits.reshape(-1, logits.shape[-1]) for logits in sides))
        return compared, self._alphabet.decode(compared.expected_top), self._alphabet.decode(compared.actual_top)

    def _score_clip(self, sample: Sample, compared: LogitComparison, before: str, after: str) -> Accumulators:
        label, change = sample.label if isinstance(sample.label, str) else None, compared.kl.mean()
        frames = np.array([len(compared.kl)])
        unit_errors = agreement_errors(compared, frames) | {"transcript_agreement": (int(before != after), 1)}
        accumulated = agreement_accumulators(compared, frames) | {
            "same_text": Mean.of([math.nan if math.isnan(change) else before == after]),
            "changed": TopK([examples.entry(sample, change, {"float": before, "quantized": after, "label": label})]),
        }
        if reference := words(label or ""):
            first, second = (word_errors(reference, words(text)) for text in (before, after))
            errors = {"float_errors": first, "quantized_errors": second, "wer_delta": second - first}
            accumulated |= {name: Mean.of([count], len(reference)) for name, count in errors.items()}
            unit_errors["wer_delta"] = (second - first, len(reference))
        return (
            accumulated
            | self.metric_rows([sample], [before], [after])
            | {"units": UnitErrors.of([sample], unit_errors)}
        )

    def summarize(self, accumulated: Accumulators) -> Scores:
        same = accumulated["same_text"]
        scores = Scores(
            samples=accumulated["kl"].items,
            original={},
            quantized={},
            metrics=agreement_metrics(accumulated) | {"transcript_agreement": same.proportion()},
            sentence=f"writes the float model's transcript for {same.total:,.0f} of {same.units:,} clips",
            spread=kl_histogram(accumulated),
            changed=examples.with_thumbnails(accumulated["changed"], self.folder),
        )
        if "wer_delta" not in accumulated:
            return scores
        before, after = accumulated["float_errors"].value, accumulated["quantized_errors"].value
        delta = accumulated["wer_delta"].difference(_MIN_CLIPS)
        if math.isnan(same.value):
            before, after, delta = math.nan, math.nan, Estimate(math.nan)
        if before > 0.9:
            warn(f"The float model gets {before:.0%} of the words wrong. Check that the transcripts fit the clips.")
        change = f"goes from {before:.2%} to {after:.2%}, {delta.significance(0)}"
        change = change if delta.value else f"stays at {before:.2%}"
        return replace(
            scores,
            original={"wer": before},
            quantized={"wer": after},
            metrics=scores.metrics | {"wer_delta": delta},
            sentence=f"{scores.sentence}, and its word error rate {change}",
        )

    def predict(self, inputs: Inputs, output: np.ndarray) -> dict[str, Any]:
        return {"text": self._alphabet.decode(output.argmax(axis=-1))}


class SpeechSeq2Seq(Speech):
    """Logits are compared along the float model's transcript. Each model then writes its own, by greedy decoding."""

    name = output_kind = "speech-seq2seq"

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def _compare(
        self, ops: Backend, sample: Sample, expected: Outputs, actual: Outputs
    ) -> tuple[LogitComparison, str, str]:
        ids, inputs = sample.inputs[DECODER_IDS], collate([sample.inputs])
        if sample.scored is None:  # the data gave the decoder's tokens
            scored, own = np.arange(1, len(ids)), expected.runner.generate(ops, inputs)[0]
        else:
            scored, own = np.flatnonzero(sample.scored), ids
        if not scored.size:
            raise InputError(f"{sample.display}: {DECODER_IDS} needs a token after the start token.")
        compared = compare_rows(ops, expected, actual, scored - 1, ids[scored], self.traits.vocabulary or 1)
        before, after = (self._tokenizer.decode(each).strip() for each in (own, actual.runner.generate(ops, inputs)[0]))
        return compared, before, after


def words(text: str) -> list[str]:
    """Split a transcript into words, ignoring case and punctuation, except for apostrophes inside a word."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    spaced = "".join(" " if unicodedata.category(mark)[0] == "P" and mark != "'" else mark for mark in text)
    return re.sub(r"(?<!\S)'+|'+(?!\S)", " ", spaced).split()


def word_errors(reference: list[str], hypothesis: list[str]) -> int:
    """The edit distance between two lists of words."""
    steps, others = np.arange(len(hypothesis) + 1), np.array(hypothesis, object)
    costs = steps
    for word in reference:
        best = np.concatenate([costs[:1] + 1, np.minimum(costs[1:] + 1, costs[:-1] + (others != word))])
        costs = np.minimum.accumulate(best - steps) + steps  # insertions
    return int(costs[-1])
