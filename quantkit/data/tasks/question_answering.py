"""Reads questions about a context, with their answers, flat or as SQuAD nests them."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantkit.architectures.traits import Traits
from quantkit.base.errors import InputError
from quantkit.data.options import DataOptions
from quantkit.data.preprocess.sentences import SentenceEncoder, context_mask
from quantkit.data.readers import names
from quantkit.data.readers.columns import Columns
from quantkit.data.readers.tables import Row, Table
from quantkit.data.samples import Sample
from quantkit.data.stream import ReadLog, SampleStream
from quantkit.data.tasks.rows import cell_text, data_path, reference_texts, table_at

_ROLES = {
    "text": ("question", "query"),
    "pair": ("context", "passage", "paragraph", "document", "text"),
    "label": ("answers", "answer", "answertext", "label"),
}
_OVERLAP, _QUESTION_TOKENS = 128, 64  # as in BERT's own SQuAD code
_HEAD_ROWS = 200


class Window(NamedTuple):
    """The part of the context that one input holds."""

    rows: slice  # among the input's tokens
    first: int  # the index of its first token among the context's


@dataclass(frozen=True, eq=False)
class ContextSample(Sample):
    """Has one input for each of the overlapping windows of its context."""

    context: str = ""
    windows: tuple[Window, ...] = ()
    answers: tuple[str, ...] | None = None  # "" where the question has none
    may_abstain: bool = False  # whether the data has such questions, as SQuAD 2.0 does


def open_questions(folder: Path, traits: Traits, options: DataOptions) -> SampleStream:
    path = data_path(options, "question-answering", "a table of questions and contexts")
    table, encoder = _flattened(table_at(path, options)), SentenceEncoder(folder, traits, options)
    columns = Columns(table, options)
    found = columns.by_name(_ROLES)
    if len(table.columns) > 1 and not (table.named and {"text", "pair"} <= found.keys()):  # any pair of texts
        pairs = Columns(table, options).texts(_ROLES["label"]).columns
        found = pairs if "pair" in pairs else found
    if "pair" not in found or len(table.columns) == 1:
        raise InputError(f"{table.path}: a question needs its context. Name that column with --pair-column.")
    if "text" not in found:
        raise columns.unclear("questions", "--text-column")
    layout = columns.task_layout(found, "If it holds the answers, give --label-column.")

    def answers_of(cell: object, where: str) -> tuple[str, ...] | None:
        return None if names.is_empty(cell) else reference_texts(cell, where) or ("",)

    def read(log: ReadLog) -> Generator[Sample, None, None]:
        head = islice(layout.records(ReadLog()), _HEAD_ROWS)
        may_abstain = log.details["unanswerable"] = any(answers_of(each.label, each.where) == ("",) for each in head)
        for record in layout.records(log):
            question = cell_text(record.main, "the question", record.where).strip()
            sample = _windows(encoder, question, cell_text(record.pair, "the context", record.where).strip(), log)
            if sample is None:
                log.skipped["rows with no tokens"] += 1
                continue
            if (answers := answers_of(record.label, record.where)) is None and layout.labelled:
                log.count("unlabelled")
            log.update_hash(*(each["input_ids"] for each in sample.all_inputs), answers)
            yield replace(sample, answers=answers, may_abstain=may_abstain)

    return SampleStream(read, options, "row", table.estimate, {"window": encoder.window})


def _windows(encoder: SentenceEncoder, question: str, context: str, log: ReadLog) -> ContextSample | None:
    tokenizer = encoder.tokenizer
    if (room := tokenizer.max_text_tokens(encoder.window, pair=True)) < 2:
        raise InputError(f"--window {encoder.window} leaves no room for a question and its context.")
    asked, ids = tokenizer.encode(question, False), tokenizer.encode(context, False)
    if not (asked and ids):
        return None
    if len(asked) + len(ids) > room:
        log.truncated += len(asked) > (kept := min(_QUESTION_TOKENS, room // 2))
        asked = asked[:kept]
    size = room - len(asked)
    overlap, inputs, windows = min(_OVERLAP, size // 2), [], []
    for first in range(0, max(len(ids) - overlap, 1), size - overlap):
        joined, is_text = encoder.joined(asked, ids[first : first + size])
        rows = np.flatnonzero(context_mask(is_text))
        inputs.append(joined)
        windows.append(Window(slice(rows[0], rows[-1] + 1), first))
    display = f"{question}\n{context}"[:2000]
    return ContextSample(inputs[0], more=tuple(inputs[1:]), display=display, context=context, windows=tuple(windows))


def _flattened(table: Table) -> Table:
    """SQuAD's own file has articles, which have paragraphs, which have questions."""
    if not {"data", "paragraphs", "qas"} & set(table.columns) or "question" in table.columns:
        return table

    def questions(item: Any, context: object, where: str) -> Iterator[Row]:
        if not isinstance(item, dict):
            raise InputError(f"{where}: not in SQuAD's layout, where articles, paragraphs and questions are objects.")
        if (key := next((key for key in ("data", "paragraphs", "qas") if key in item), None)) is None:
            yield Row(where, [item.get("question"), context, item.get("answers")])
            return
        for number, part in enumerate(item[key] if isinstance(item[key], list) else [item[key]], 1):
            yield from questions(part, item.get("context", context), f"{where}, {key} {number}")

    def rows(log: ReadLog) -> Iterator[Row]:
        for where, cells in table.rows(log):
            yield from questions(dict(zip(table.columns, cells, strict=True)), None, where)

    return Table(table.path, ["question", "context", "answers"], True, rows)
