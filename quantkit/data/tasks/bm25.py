"""BM25 (Robertson and Zaragoza, 2009), as Lucene scores it. It finds a reranker's candidates."""

from __future__ import annotations

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

_K1, _B = 0.9, 0.4  # as BEIR sets them
_TERM = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|\w+")  # In scripts with no spaces, each character is a term.


class Bm25:
    def __init__(self, documents: Iterable[str]) -> None:
        self._postings: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))  # a document, then its count
        lengths = []
        for index, text in enumerate(documents):
            counts = Counter(_terms(text))
            lengths.append(counts.total())
            for term, count in counts.items():
                self._postings[term].extend((index, count))
        self._saturation = _K1 * (1 - _B + _B * np.array(lengths) * len(lengths) / max(sum(lengths), 1))

    def best(self, query: str, count: int) -> list[int]:
        scores = np.zeros(len(self._saturation))
        for term in (term for term in _terms(query) if term in self._postings):
            documents, counts = np.asarray(self._postings[term]).reshape(-1, 2).T
            rarity = math.log(1 + (len(scores) - len(documents) + 0.5) / (len(documents) + 0.5))
            scores[documents] += rarity * counts / (counts + self._saturation[documents])
        return list(np.argsort(-scores, kind="stable")[:count].tolist())


def _terms(text: str) -> list[str]:
    return _TERM.findall(text.casefold())
