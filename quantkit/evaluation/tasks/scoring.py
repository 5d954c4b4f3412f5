"""The scores that several tasks share, and adding scores to a task's results."""

from __future__ import annotations

import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit.base.words import counted, percent
from quantkit.evaluation.accumulators import Accumulators
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.metrics import AGREEMENT, CHANCE, Metric
from quantkit.evaluation.paired_scores import Score, measured_scores, ratio
from quantkit.evaluation.tasks.accuracy import ACCURACY_METRICS
from quantkit.evaluation.tasks.base import Scores

ANSWER_AGREEMENT = {
    "answer_agreement": Metric("how often the answer is the same", AGREEMENT, percent=True, worst=CHANCE)
}
EXACT_MATCH = replace(
    Score.fraction("exact_match", "exact match", "how often the answer is the reference"),
    flips={"flips": ACCURACY_METRICS["flips"]},
)
WORD_F1 = Score.fraction("f1", "F1", "the harmonic mean of precision and recall")
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _micro_f1(sums: np.ndarray) -> np.ndarray:
    return ratio(sums)


# Its statistics are twice the hits, and the predictions and labels together. So unlike a mean's, its weight differs
# between the models, and a row has no error of its own.
MICRO_F1 = replace(WORD_F1, of_sums=_micro_f1)


def set_statistics(found: set[object], wanted: set[object]) -> tuple[int, int]:
    """One row's statistics for `MICRO_F1`."""
    return 2 * len(found & wanted), len(found) + len(wanted)


def squad_words(text: str) -> list[str]:
    """As SQuAD compares answers: in lower case, with no ASCII punctuation and no English articles."""
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def word_f1(answer: str, references: Sequence[str]) -> float:
    """SQuAD's F1, against the nearest reference."""
    words, others = Counter(squad_words(answer)), (Counter(squad_words(each)) for each in references)
    return max(2 * (words & each).total() / (words + each).total() if words + each else 1.0 for each in others)


def with_scores(results: Scores, accumulated: Accumulators, scores: Sequence[Score], described: int = 1) -> Scores:
    """Add those of `scores` that the data had labels for. The first `described` of them also go in the sentence."""
    for index, (score, sums) in enumerate(measured_scores(accumulated, scores)):
        before, after, delta = sums.change(score)
        flips = sums.flips.proportion()
        if math.isnan(next(iter(results.metrics.values())).value):  # Outputs that overflowed predict nothing.
            before, after, delta, flips = math.nan, math.nan, Estimate(math.nan), Estimate(math.nan)
        rose, fell = sums.moves[1], sums.moves[-1]
        moves = f" (it fell on {counted(fell, 'row')} and rose on {rose:,})" * bool(score.flips and (rose or fell))
        clause = change_clause(score.words, before, after, delta, score.figure.percent, moves)
        results = replace(
            results,
            original=results.original | {score.name: before},
            quantized=results.quantized | {score.name: after},
            metrics=results.metrics | {f"{score.name}_delta": delta} | dict.fromkeys(score.flips, flips),
            sentence=results.sentence + clause * (index < described),
        )
    return results


def change_clause(words: str, before: float, after: float, delta: Estimate, is_percent: bool, detail: str = "") -> str:
    first, second = (percent(value, 2) if is_percent else f"{value:.4g}" for value in (before, after))
    if before == after:
        return f", and its {words} stays at {first}{detail}"
    return f", and its {words} goes from {first} to {second}{detail}, {delta.significance(0)}"
