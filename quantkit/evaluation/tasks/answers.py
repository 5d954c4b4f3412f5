"""Scoring a written answer against its references: exact match, F1 and chrF."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np

from quantkit.evaluation.paired_scores import Score
from quantkit.evaluation.tasks.scoring import EXACT_MATCH, WORD_F1, word_f1

_NUMBER = r"-?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<![\w.])\.\d+)"
_GSM8K_ENDING = re.compile(rf"^#### *({_NUMBER})\s*\Z", re.MULTILINE)
_ORDERS, _BETA = 6, 2  # sacreBLEU's defaults


def _chrf(sums: np.ndarray) -> np.ndarray:
    """Popović (2015). For each order, the statistics count the answer's n-grams, the reference's, and the matches."""
    written, wanted, matches = np.moveaxis(sums.reshape(*sums.shape[:-1], _ORDERS, 3), -1, 0)
    orders = np.maximum(((written > 0) & (wanted > 0)).sum(axis=-1), 1)
    precision, recall = ((matches / np.maximum(each, 1)).sum(axis=-1) / orders for each in (written, wanted))
    return np.asarray((1 + _BETA**2) * precision * recall / np.maximum(_BETA**2 * precision + recall, 1e-300))


CHRF = replace(Score.fraction("chrf", "chrF", "the F-score of character n-grams, over all rows"), of_sums=_chrf)


def answer_statistics(text: str, references: Sequence[str], pattern: str | None) -> dict[Score, Sequence[float]]:
    """With no pattern, a reference that ends as GSM8K's do is compared with the answer's last number."""
    if pattern is None and all(map(_GSM8K_ENDING.search, references)):
        pattern = _NUMBER
    answer = _extracted(text, pattern)
    wanted = [_extracted(each, _GSM8K_ENDING) or _extracted(each, pattern) or each for each in references]
    is_exact = answer is not None and _plain(answer) in map(_plain, wanted)
    are_numbers = all(isinstance(_plain(each), Decimal) for each in (answer or "", *wanted))
    return {
        EXACT_MATCH: (is_exact, 1),
        WORD_F1: (is_exact if answer is None or are_numbers else word_f1(answer, wanted), 1),
        CHRF: max((_ngram_statistics(text, each) for each in references), key=lambda row: float(_chrf(np.array(row)))),
    }


def _extracted(text: str, pattern: str | re.Pattern[str] | None) -> str | None:
    """The pattern's last match, or that match's first group that took part."""
    if pattern is None:
        return text
    matches = list(re.finditer(pattern, text))
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]) if matches else None


def _plain(answer: str) -> str | Decimal:
    """Case, spacing and a final full stop do not count, and numbers are compared by value."""
    text = " ".join(answer.casefold().split()).removesuffix(".")
    return Decimal(number[1].replace(",", "")) if (number := re.fullmatch(rf"\$?({_NUMBER})", text)) else text


def _ngram_statistics(answer: str, reference: str) -> list[float]:
    texts, statistics = ["".join(each.split()) for each in (answer, reference)], list[float]()
    for order in range(1, _ORDERS + 1):
        written, wanted = (Counter(text[at : at + order] for at in range(len(text) - order + 1)) for text in texts)
        statistics += [written.total() * bool(wanted), wanted.total(), (written & wanted).total()]
    return statistics
