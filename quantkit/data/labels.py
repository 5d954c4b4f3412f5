"""Labels as people write them, turned into a model's class indices, or into scores."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from quantkit.architectures.traits import Traits
from quantkit.base import limits
from quantkit.base.documents import parse_json, read_text
from quantkit.base.errors import InputError, brief, suggestion
from quantkit.data import names
from quantkit.data.options import DataOptions
from quantkit.data.samples import Label
from quantkit.data.stream import Tally

Parser = Callable[[object, str], Label]

_MISSING = ("na", "n/a", "#n/a", "nan", "null", "none", "-", "?")
_TRUTH = {"false": 0, "true": 1, "no": 0, "yes": 1}


class Classes:
    def __init__(self, traits: Traits, options: DataOptions) -> None:
        given = None if options.labels is None else _given_names(options.labels)
        if given is not None and traits.labels and len(given) != len(traits.labels):
            raise InputError(
                f"--labels gives {len(given):,} names, and the model has {len(traits.labels):,} classes. "
                "Give one for each, in the model's order."
            )
        self._names = list(given or traits.labels)
        self._multiple = traits.multi_label
        # Later spellings serve only where the earlier ones find nothing.
        self._spellings = [self._index(spell) for spell in (_exact, _folded, _synonyms)]
        self._renumbered = any(names.as_number(name) not in (None, index) for index, name in enumerate(self._names))

    def _index(self, spell: Callable[[str], Sequence[str]]) -> dict[str, set[int]]:
        found: dict[str, set[int]] = {}
        for index, name in enumerate(self._names):
            for spelling in spell(name):
                found.setdefault(spelling, set()).add(index)
        return found

    def find(self, cell: object) -> set[int]:
        """The classes that a name or number may mean."""
        text, number = str(cell).strip(), names.as_number(cell)
        if number is not None and number.is_integer():
            text = text if text in self._spellings[0] else str(int(number))
        for spellings, spelling in zip(self._spellings, (text, *_folded(text) * 2), strict=True):
            if spelling in spellings and (number is None or spellings is self._spellings[0]):
                return spellings[spelling]
        if generic := re.fullmatch(r"label[_ ]?(\d{1,9})", text, re.IGNORECASE | re.ASCII):
            number = int(generic[1])
        elif len(self._names) == 2 and text.lower() in _TRUTH:
            number = _TRUTH[text.lower()]
        elif self._renumbered:  # Where classes are named by other numbers, an index would be taken for a name.
            return set()
        valid = number is not None and number == int(number) and 0 <= number < (len(self._names) or 2**31)
        return {int(number or 0)} if valid else set()

    def one(self, cell: object, where: str) -> int | None:
        found = self.find(cell)
        if len(found) == 1:
            return min(found)
        if not found and (_is_missing(cell) or names.as_number(cell) in (-1, -100)):
            return None
        if found:
            raise InputError(f"{where}: label {brief(cell)} fits classes {brief(sorted(found))}. Give its number.")
        raise InputError(
            f"{where}: label {brief(cell)} is not one of the model's {len(self._names):,} classes, "
            f"{brief(self._names, 60)}.{suggestion(str(cell), self._names)} "
            "Give your names for them, in the model's order, with --labels; or use no labels, with --label-column none."
        )

    def parse(self, cell: object, where: str) -> Label:
        if not self._multiple:
            return self.one(cell[0] if isinstance(cell, list) and len(cell) == 1 else cell, where)
        if cell is None:
            return None
        whole = [cell] if self.find(cell) and names.as_number(cell) is None else None
        items = cell if isinstance(cell, list) else whole or _split(str(cell))
        marks = [names.as_number(item) for item in items]
        if len(items) == len(self._names) and set(marks) <= {0, 1}:  # one mark for each class
            return tuple(index for index, mark in enumerate(marks) if mark)
        return tuple(sorted({index for item in items if (index := self.one(item, where)) is not None}))


def parse_score(cell: object, where: str) -> Label:
    number = float(cell) if isinstance(cell, bool) else names.as_number(cell)
    if number is None and not _is_missing(cell):
        raise InputError(
            f"{where}: the score {brief(cell)} is not a number. Name another column, or none, with --label-column."
        )
    return number


def parse_transcript(cell: object, where: str) -> Label:
    return None if names.is_empty(cell) else " ".join(str(cell).split())


def label_parser(traits: Traits, options: DataOptions) -> tuple[Parser, Sequence[str]]:
    """How the task's labels are read, and what their column may be called."""
    if traits.task == "speech-ctc":
        return parse_transcript, names.TRANSCRIPT
    if traits.task == "embeddings" or len(traits.labels) == 1:
        return parse_score, names.SCORE
    return Classes(traits, options).parse, names.CLASS


def counted(label: Label, tally: Tally) -> Label:
    """For data that has labels: a row without one is still compared, and counts toward no accuracy."""
    if label is None:
        tally.count("unlabelled")
    return label


def _is_missing(cell: object) -> bool:
    return names.is_empty(cell) or str(cell).strip().lower() in _MISSING


def _split(text: str) -> list[str]:
    items = re.split(r"[,;|]" if re.search(r"[,;|]", text) else r"\s", text.strip(" []()"))
    return [item.strip(" '\"") for item in items if item.strip()]


def _exact(name: str) -> list[str]:
    return [name.strip()]


def _folded(name: str) -> list[str]:
    """Without case, accents, full-width forms, or a full stop at the end."""
    letters = "".join(mark for mark in unicodedata.normalize("NFKD", name[:1000]) if not "\u0300" <= mark <= "\u036f")
    return [" ".join(re.sub(r"[_-]", " ", letters.casefold()).split()).removesuffix(".")]


def _synonyms(name: str) -> list[str]:
    """ImageNet's classes are written as "tench, Tinca tinca", at times with the synset's id in front."""
    parts = re.sub(r"^(n\d{8}) ", r"\1,", name).split(",")
    return [spelling for part in parts for spelling in _folded(part)]


def _given_names(labels: str | Path) -> list[str]:
    if isinstance(labels, str) and "," in labels and not os.path.isfile(labels):  # noqa: PTH113 (too long for Path)
        return [name.strip() for name in labels.split(",")]
    text = read_text(Path(labels), limits.JSON_BYTES)
    if Path(labels).suffix.lower() != ".json":
        return [line.strip() for line in text.split("\n") if line.strip()]
    value = parse_json(text, labels)
    if isinstance(value, dict):
        by_index = value if "0" in value else {str(index): name for name, index in value.items()}
        value = [by_index.get(str(index)) for index in range(len(value))]
    if not isinstance(value, list) or not value or None in value:
        raise InputError(f"{labels}: must hold a list of class names, or an object that numbers them from 0.")
    return [", ".join(map(str, name)) if isinstance(name, list) else str(name) for name in value]
