"""Parses the data's labels into class indices, scores or transcripts."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from quantkit.architectures.traits import Traits
from quantkit.base import limits
from quantkit.base.documents import read_json, read_text
from quantkit.base.errors import InputError, brief, suggestion
from quantkit.data.options import DataOptions
from quantkit.data.readers import names
from quantkit.data.readers.text import argument_text
from quantkit.data.samples import Label
from quantkit.data.stream import ReadLog

Parser = Callable[[object, str], Label]

_MINUS_ONE = '-1 is read as no label. If it is a class, map it with --labels "-1=CLASS".'
_TRUTH = {"false": 0, "true": 1, "no": 0, "yes": 1}


class Classes:
    """Maps labels in the data to the model's class indices, following --labels if it is given."""

    def __init__(self, traits: Traits, options: DataOptions) -> None:
        given = {} if options.labels is None else given_names(options.labels)
        if isinstance(given, list) and traits.labels and len(given) != len(traits.labels):
            raise InputError(
                f"--labels gives {len(given):,} names, and the model has {len(traits.labels):,} classes. "
                "Give one for each, in the model's order, or map some as LABEL=CLASS."
            )
        self.names = list(given if isinstance(given, list) else traits.labels)
        self.multi_label = traits.multi_label
        # Later spellings serve only where the earlier ones find nothing.
        self._spellings = [self._index(spell) for spell in (_exact, _folded, _synonyms)]
        self._renumbered = any(names.as_number(name) not in (None, index) for index, name in enumerate(self.names))
        self._mapped: dict[str, set[int]] = {}
        if isinstance(given, dict):
            self._mapped = {_key(name): {self._target(name, target)} for name, target in given.items()}
        elif sorted(map(_key, given)) == sorted(own := list(map(_key, traits.labels))) and not self._renumbered:
            # The model's own names in another order can only say what the data's numbers stand for.
            self._mapped = {str(number): {own.index(_key(name))} for number, name in enumerate(given)}

    def _target(self, name: str, target: object) -> int:
        if len(found := self.find(target)) != 1:
            hint = suggestion(str(target), self.names)
            raise InputError(
                f"--labels maps {brief(name)} to {brief(target)}, which is not one class of the model.{hint}"
            )
        return min(found)

    def _index(self, spell: Callable[[str], Sequence[str]]) -> dict[str, set[int]]:
        found: dict[str, set[int]] = {}
        for index, name in enumerate(self.names):
            for spelling in spell(name):
                found.setdefault(spelling, set()).add(index)
        return found

    def find(self, cell: object) -> set[int]:
        """The classes that a name or number may mean."""
        if mapped := self._mapped.get(_key(cell)):
            return mapped
        text, number = str(cell).strip(), names.as_number(cell)
        if number is not None and number.is_integer():
            text = text if text in self._spellings[0] else str(int(number))
        for spellings, spelling in zip(self._spellings, (text, *_folded(text) * 2), strict=True):
            if spelling in spellings and (number is None or spellings is self._spellings[0]):
                return spellings[spelling]
        if generic := re.fullmatch(r"label[_ ]?(\d{1,9})", text, re.IGNORECASE | re.ASCII):
            number = int(generic[1])
        elif len(self.names) == 2 and text.lower() in _TRUTH:
            number = _TRUTH[text.lower()]
        elif self._renumbered:  # Where classes are named by other numbers, an index would be taken for a name.
            return set()
        valid = number is not None and number == int(number) and 0 <= number < (len(self.names) or 2**31)
        return {int(number or 0)} if valid else set()

    def one(self, cell: object, where: str) -> int | None:
        found = self.find(cell)
        if len(found) == 1:
            return min(found)
        if not found and (names.is_missing(cell) or names.as_number(cell) in (-1, -100)):
            return None
        if found:
            raise InputError(f"{where}: label {brief(cell)} fits classes {brief(sorted(found))}. Give its number.")
        raise InputError(
            f"{where}: label {brief(cell)} is not one of the model's {len(self.names):,} classes, "
            f"{brief(self.names, 60)}.{suggestion(str(cell), self.names)} "
            "Map it with --labels LABEL=CLASS, or use no labels with --label-column none."
        )

    def parse(self, cell: object, where: str) -> Label:
        if isinstance(cell, dict):
            return self._parse_indicators(cell, where)
        if not self.multi_label:
            return self.one(cell[0] if isinstance(cell, list) and len(cell) == 1 else cell, where)
        if cell is None:
            return None
        whole = [cell] if self.find(cell) and names.as_number(cell) is None else None
        items = cell if isinstance(cell, list) else whole or _split(str(cell))
        marks = [names.as_number(item) for item in items]
        if len(items) == len(self.names) and set(marks) <= {0, 1}:  # multi-hot
            return tuple(index for index, mark in enumerate(marks) if mark)
        return tuple(sorted({index for item in items if (index := self.one(item, where)) is not None}))

    def _parse_indicators(self, cells: dict[str, object], where: str) -> Label:
        """Parse a one-hot or multi-hot label, given as a cell for each class's name."""
        marks = {name: names.as_indicator(cell) for name, cell in cells.items()}
        for name in (name for name, mark in marks.items() if mark is None):
            raise InputError(
                f"{where}: {brief(name)} must be 0 or 1, not {brief(cells[name])}. "
                "To use no labels, give --label-column none."
            )
        if -1 in marks.values() or all(map(names.is_empty, cells.values())):
            return None
        found = sorted({index for name in marks if marks[name] and (index := self.one(name, where)) is not None})
        if self.multi_label:
            return tuple(found)
        if len(found) > 1:
            raise InputError(f"{where}: {len(found)} classes are marked, and the model picks only one.")
        return found[0] if found else None


def parse_score(cell: object, where: str) -> Label:
    number = float(cell) if isinstance(cell, bool) else names.as_number(cell)
    if number is None and not names.is_missing(cell):
        raise InputError(
            f"{where}: the score {brief(cell)} is not a number. Name another column, or none, with --label-column."
        )
    return number


def parse_transcript(cell: object, where: str) -> Label:
    return None if names.is_empty(cell) else " ".join(str(cell).split())


def label_parser(traits: Traits, options: DataOptions) -> tuple[Parser, Sequence[str]]:
    """The parser for this model's labels, and the usual names of their column."""
    if traits.is_speech_recognizer:
        return parse_transcript, names.TRANSCRIPT
    if traits.is_embedder or len(traits.labels) == 1:
        return parse_score, names.SCORE
    return Classes(traits, options).parse, names.CLASS


def count_unlabelled(label: Label, cell: object, log: ReadLog) -> Label:
    """Log a missing label in labelled data. Such a row is still compared, but does not count toward accuracy."""
    if label is None:
        log.count("unlabelled")
        if names.as_number(cell) == -1:
            log.warn(_MINUS_ONE)
    return label


def _split(text: str) -> list[str]:
    items = re.split(r"[,;|]" if re.search(r"[,;|]", text) else r"\s", text.strip(" []()"))
    return [item.strip(" '\"") for item in items if item.strip()]


def _exact(name: str) -> list[str]:
    return [name.strip()]


def _folded(name: str) -> list[str]:
    """A name without its case, accents, full-width forms or final full stop."""
    letters = "".join(mark for mark in unicodedata.normalize("NFKD", name[:1000]) if not "\u0300" <= mark <= "\u036f")
    return [" ".join(re.sub(r"[_-]", " ", letters.casefold()).split()).removesuffix(".")]


def _key(cell: object) -> str:
    number = names.as_number(cell)
    return _folded(str(cell))[0] if number is None else f"{number:.15g}"


def _synonyms(name: str) -> list[str]:
    """Split an ImageNet class such as "tench, Tinca tinca", which may start with its synset id, into names."""
    parts = re.sub(r"^(n\d{8}) ", r"\1,", name).split(",")
    return [spelling for part in parts for spelling in _folded(part)]


def given_names(labels: str | Path) -> list[str] | dict[str, object]:
    """Parse --labels: a name for each class in the model's order, or a mapping from labels to classes."""
    if isinstance(labels, str) and re.search("[,=]", labels) and not os.path.isfile(labels):  # noqa: PTH113 (too long)
        items = [name.strip() for name in argument_text("--labels", labels).split(",")]
    elif Path(labels).suffix.lower() == ".json":
        return _json_names(read_json(Path(labels)), labels)
    else:
        items = [line.strip() for line in read_text(Path(labels), limits.JSON_BYTES).split("\n") if line.strip()]
    if items and all("=" in item for item in items):
        return {name: target for name, _, target in (item.partition("=") for item in items)}
    return items


def _json_names(value: object, where: str | Path) -> list[str] | dict[str, object]:
    if isinstance(value, dict) and "0" not in value:
        return value
    if isinstance(value, dict):  # as id2label
        value = [value.get(str(index)) for index in range(len(value))]
    if not isinstance(value, list) or not value or None in value:
        raise InputError(f"{where}: must hold a list of class names, or an object that gives each label its class.")
    return [", ".join(map(str, name)) if isinstance(name, list) else str(name) for name in value]
