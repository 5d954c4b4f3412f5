"""Reads words with their tags, from CoNLL or from lists, and finds the token that carries each word's tag."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from quantkit.architectures.traits import Traits
from quantkit.base.errors import InputError
from quantkit.data.options import DataOptions
from quantkit.data.preprocess.sentences import SentenceEncoder
from quantkit.data.readers import names
from quantkit.data.readers.columns import Columns
from quantkit.data.readers.labels import Classes
from quantkit.data.readers.records import as_text
from quantkit.data.readers.tables import Table
from quantkit.data.samples import Sample
from quantkit.data.stream import ReadLog, SampleStream
from quantkit.data.tasks.rows import structured

_TAG_COLUMNS = ("nertags", "ner", "tags", "labels", "label", "postags", "upos", "chunktags")


@dataclass(frozen=True, eq=False)
class TaggedSample(Sample):
    """A word's tag is that of its first token. Words past the window, or with no token or no tag, are left out."""

    tags: tuple[str, ...] = ()
    first_tokens: tuple[int, ...] = ()
    tag_names: tuple[str, ...] = ()  # of the model's classes, as --labels may rename them


def open_tagged(folder: Path, traits: Traits, options: DataOptions, table: Table) -> SampleStream | None:
    """None if the table has no tags that the model knows. The samples are then read as plain rows."""
    columns = Columns(table, options)
    if (column := columns.by_name({"label": _TAG_COLUMNS}).get("label")) is None:
        return None
    classes, encoder = Classes(traits, options), SentenceEncoder(folder, traits, options)
    head = [_items(row.cells[column]) for row in table.head()]
    seen = [tag for tags in head for tag in tags]

    def known(field: int) -> int:
        return sum(bool(classes.find(part)) for tag in seen if (part := _field(tag, field)) != "O")

    field = max(range(max((str(tag).count("|") for tag in seen), default=0) + 1), key=known)
    if not known(field) or max(map(len, head)) < 2:
        return None
    layout = columns.texts(_TAG_COLUMNS)

    def name_of(tag: object, where: str, log: ReadLog) -> str | None:
        if isinstance(tag, str) and names.as_number(tag) is None and not classes.find(tag):
            if tag.replace("I-", "B-", 1) not in classes.names and tag.replace("B-", "I-", 1) not in classes.names:
                log.warn("some tags are not among the model's, and count as its mistakes. Map them with --labels.")
            return tag
        return None if (index := classes.one(tag, where)) is None else classes.names[index]

    def read(log: ReadLog) -> Generator[Sample, None, None]:
        digest = xxhash.xxh3_128()
        log.flags_used.add("labels")
        for record in layout.records(log):
            given, tags = structured(record.main), _items(record.label)
            words = [as_text(word, record.where) for word in _items(given)]
            if tags and len(tags) != len(words):
                raise InputError(f"{record.where}: has {len(words):,} words and {len(tags):,} tags.")
            text = " ".join(words) if isinstance(given, list) else str(given)
            if (sample := encoder.sample(text, None, None, log)) is None:
                continue
            if not tags:
                log.count("unlabelled")
            assert sample.scored is not None
            rows, counts = np.flatnonzero(sample.scored), encoder.tokenizer.word_lengths(words)
            named = (name_of(_field(tag, field), record.where, log) for tag in tags)
            kept = [
                (name, int(rows[start]))
                for name, start, count in zip(named, np.cumsum([0, *counts]), counts, strict=False)
                if name is not None and count and start < len(rows)
            ]
            # The tags have a hash of their own, so that a baseline that never read them still fits.
            digest.update(ascii(kept).encode())
            log.details["tags_hash"] = digest.hexdigest()
            yield TaggedSample(
                sample.inputs,
                scored=sample.scored,
                display=sample.display,
                tags=tuple(name for name, _ in kept),
                first_tokens=tuple(row for _, row in kept),
                tag_names=tuple(classes.names),
            )

    return SampleStream(read, options, "row", table.estimate, {"window": encoder.window})


def _items(cell: object) -> list[Any]:
    value = structured(cell)
    return value if isinstance(value, list) else [] if value is None else str(value).split()


def _field(tag: object, index: int) -> object:
    """A CoNLL file's reader joins each word's several tags with bars."""
    fields = tag.split("|") if isinstance(tag, str) else [tag]
    return fields[min(index, len(fields) - 1)]
