"""Token classification, such as NER: KL on all but the special tokens and, with tags, accuracy and entity F1."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.backends.protocol import LogitComparison
from quantkit.base.errors import warn
from quantkit.data import DataOptions, Inputs, Sample, Samples
from quantkit.data.readers.dataset_folders import open_dataset
from quantkit.data.readers.tables import open_table
from quantkit.data.tasks.tagging import TaggedSample, open_tagged
from quantkit.evaluation.accumulators import Accumulators
from quantkit.evaluation.paired_scores import RowStatistics, Score, figures_of, metrics_of, score_rows
from quantkit.evaluation.tasks.accuracy import ACCURACY_FIGURES
from quantkit.evaluation.tasks.base import Scores
from quantkit.evaluation.tasks.logits import LOGIT_METRICS, softmax
from quantkit.evaluation.tasks.scoring import MICRO_F1, set_statistics, with_scores
from quantkit.evaluation.tasks.tokens import TokenTask
from quantkit.evaluation.unit_errors import ErrorsByMetric

_WORD_ACCURACY = Score.fraction("accuracy", "accuracy", ACCURACY_FIGURES["accuracy"].description)
_SCORES = (MICRO_F1, _WORD_ACCURACY)


class TokenClassification(TokenTask):
    name = output_kind = "token-classification"
    predicts = "label for a token"
    option_names = ("metric",)
    metrics = LOGIT_METRICS | metrics_of(*_SCORES)
    figures = figures_of(*_SCORES)

    def samples(self, options: DataOptions) -> Samples:
        table = None
        if options.data is not None and not options.is_arrays and (path := Path(options.data)).exists():
            table = (
                open_dataset(path, (".txt", ".md"), options, "evaluation")
                if path.is_dir()
                else open_table(path, options)
            )
        return (table and open_tagged(self.folder, self.traits, options, table)) or super().samples(options)

    def score_labels(
        self, samples: Sequence[Sample], compared: Sequence[LogitComparison]
    ) -> tuple[Accumulators, ErrorsByMetric]:
        tags = [list(sample.tags) if isinstance(sample, TaggedSample) and sample.tags else None for sample in samples]
        before = [self._tags(sample, each.expected_top) for sample, each in zip(samples, compared, strict=True)]
        after = [self._tags(sample, each.actual_top) for sample, each in zip(samples, compared, strict=True)]
        scored, errors = score_rows(samples, list(map(_statistics, samples, before, after)))
        return scored | self.metric_rows(samples, before, after, tags), errors

    def _tags(self, sample: Sample, classes: np.ndarray) -> list[str]:
        """A model's tag for each word, or where the data has no words, for each token."""
        if not isinstance(sample, TaggedSample):
            return list(map(self.label_name, classes))
        return [
            sample.tag_names[each] for each in classes[np.searchsorted(self.positions(sample), sample.first_tokens)]
        ]

    def summarize(self, accumulated: Accumulators) -> Scores:
        scores = with_scores(super().summarize(accumulated), accumulated, _SCORES)
        if (f1 := scores.original.get("f1", 1)) < 0.5:
            warn(f"The float model's F1 is only {f1:.1%}. If the tags are in another order, map them with --labels.")
        return scores

    def class_name(self, index: int) -> str:
        return self.label_name(index)

    def predict(self, inputs: Inputs, output: np.ndarray) -> dict[str, Any]:
        tokenizer, ids = self.tokenizer, inputs["input_ids"].tolist()
        special = tokenizer.with_special_tokens([])[0]
        tokens: list[dict[str, Any]] = [
            {"token": text, "label": self.label_name(int(row.argmax())), "probability": row.max()}
            for token, text, row in zip(ids, tokenizer.token_texts(ids), softmax(output), strict=True)
            if token not in special
        ]
        return {"text": " ".join(f"{each['token'].strip()}/{each['label']}" for each in tokens), "tokens": tokens}


def _statistics(sample: Sample, before: list[str], after: list[str]) -> RowStatistics:
    if not (isinstance(sample, TaggedSample) and (tags := sample.tags)):
        return {}
    first, second = ((sum(map(str.__eq__, each, tags)), len(tags)) for each in (before, after))
    if not any(name.startswith(("B-", "I-")) for name in sample.tag_names):
        return {_WORD_ACCURACY: (first, second)}
    wanted = entities(tags)
    found = set_statistics(entities(before), wanted), set_statistics(entities(after), wanted)
    return {MICRO_F1: found, _WORD_ACCURACY: (first, second)}


def entities(tags: Sequence[str]) -> set[object]:
    """Each entity's type, first word and end, as conlleval finds them: an I- tag may start one. IOBES and BILOU fit."""
    found: set[object] = set()
    kind, start = None, 0
    for index, tag in enumerate([*tags, "O"]):
        mark, _, name = tag.partition("-")
        if kind is not None and (mark not in ("I", "E", "L") or name != kind):
            found.add((kind, start, index))
            kind = None
        if kind is None and mark in ("B", "I", "E", "L", "S", "U"):
            kind, start = name, index
        if mark in ("E", "L", "S", "U"):
            found.add((kind, start, index + 1))
            kind = None
    return found
