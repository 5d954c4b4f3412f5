"""Reads a retrieval collection: queries, documents and relevance judgements, from BEIR's layout or from one table."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import xxhash

from quantkit.base.errors import InputError, brief
from quantkit.data.options import DataOptions
from quantkit.data.readers import names
from quantkit.data.readers.columns import Columns
from quantkit.data.readers.records import ColumnLayout
from quantkit.data.readers.tables import TABLE_SUFFIXES, Table, open_table
from quantkit.data.stream import ReadLog
from quantkit.data.tasks.rows import cell_text, data_path, structured, table_at

_TEXT_ROLES = {"id": ("id", "docid", "corpusid", "queryid", "qid"), "body": ("text", "query"), "title": ("title",)}
_JUDGEMENT_ROLES = {
    "query": ("queryid", "qid"),
    "document": ("corpusid", "docid", "documentid", "pid"),
    "gain": ("score", "relevance", "rel", "label"),
}
_TABLE_ROLES = {
    "text": ("query", "question", "anchor"),
    "pair": ("positive", "positives", "pos", "positivepassages", "passage", "document", "context", "text", "answer"),
    "label": names.SCORE,
    "negative": ("negative", "negatives", "neg", "negativepassages", "hardnegatives"),
}


@dataclass
class Query:
    text: str
    gains: dict[str, float] = field(default_factory=dict)  # by document; 0 for one that was judged irrelevant


@dataclass(frozen=True)
class Collection:
    queries: dict[str, Query]  # those that have judgements, by id
    documents: Callable[[], Iterator[tuple[str, str]]]  # each one's id and text, read anew on each call
    lists_candidates: bool  # whether a query's judged documents are all that a reranker should get


def read_collection(options: DataOptions, log: ReadLog) -> Collection:
    path = data_path(options, "retrieval", "a folder in BEIR's layout, or a table of queries and passages")
    if (whole := Path(os.path.normpath(path.absolute()))).parent.name.lower() == "qrels":
        return _beir(whole.parent.parent, whole, options, log)
    if path.is_dir() and any(_parts(path, name) for name in ("corpus", "queries", "qrels")):
        return _beir(path, _part(path, "qrels"), options, log)
    return _pairs(table_at(path, options), options, log)


def _parts(folder: Path, name: str) -> list[Path]:
    found = (each for each in sorted(folder.iterdir()) if each.name.lower().partition(".")[0] == name)
    return [each for each in found if each.is_dir() or each.suffix.lower() in TABLE_SUFFIXES]


def _part(folder: Path, name: str) -> Path:
    if len(found := _parts(folder, name)) != 1:
        raise InputError(f"{folder}: BEIR's layout has one file or folder named {name}, and this has {len(found)}.")
    return found[0]


def _beir(folder: Path, qrels: Path, options: DataOptions, log: ReadLog) -> Collection:
    plain = DataOptions(encoding=options.encoding)
    if qrels.is_dir() and (tests := _parts(qrels, "test")):  # BEIR's own figures are on this split
        qrels = tests[0]
    log.details["judgements"] = qrels.relative_to(folder).as_posix()
    texts, queries = dict(_texts(table_at(_part(folder, "queries"), plain), ReadLog())), dict[str, Query]()
    corpus = table_at(_part(folder, "corpus"), plain)
    known = {name for name, _ in _texts(corpus, log)}
    table = (
        table_at(qrels, plain)
        if qrels.is_dir()
        else open_table(qrels, replace(plain, header=_has_header(qrels, plain)))
    )
    positions = dict(zip(_JUDGEMENT_ROLES, (0, -2, -1), strict=True))  # TREC's files have an unused second column
    roles = _columns(table, _JUDGEMENT_ROLES, ("query", "document")) if table.named else positions
    for where, cells in ColumnLayout(table, roles).rows(ReadLog()):
        query, document = (cell_text(cells[role], f"the {role}'s id", where).strip() for role in ("query", "document"))
        if query not in texts:
            raise InputError(f"{where}: query {brief(query)} is not among the queries.")
        gain = _gain(cells.get("gain", 1), where)
        if document not in known and gain:
            log.count("missing_documents")
            log.warn("some relevant documents are not in the corpus, so they count as not found.")
        queries.setdefault(query, Query(texts[query])).gains[document] = gain
    log.details["unjudged_queries"] = len(texts) - len(queries)
    return Collection(queries, partial(_texts, corpus, ReadLog()), lists_candidates=False)


def _has_header(qrels: Path, options: DataOptions) -> bool:
    """A header's last cell is no number."""
    table = open_table(qrels, replace(options, header=False))
    if len(table.columns) < 3 and not table.named:
        raise InputError(f"{qrels}: needs a query's id, a document's id and a score on each line, between tabs.")
    return table.named or names.as_number(table.head()[0].cells[-1]) is None


def _columns(table: Table, roles: Mapping[str, Sequence[str]], needed: Sequence[str]) -> dict[str, int]:
    found = Columns(table, DataOptions()).by_name(roles)
    if missing := next((role for role in needed if role not in found), None):
        raise InputError(f"{table.path}: needs a column {roles[missing][0]!r}, and has {brief(table.columns, 160)}.")
    return found


def _texts(table: Table, log: ReadLog) -> Iterator[tuple[str, str]]:
    """BEIR puts a document's title before its text."""
    seen: set[str] = set()
    for where, cells in ColumnLayout(table, _columns(table, _TEXT_ROLES, ("id", "body"))).rows(ReadLog()):
        if (name := cell_text(cells["id"], "the id", where).strip()) in seen:
            raise InputError(f"{where}: the id {brief(name)} is that of an earlier row too.")
        seen.add(name)
        parts = [
            cell_text(cells[role], "its text", where)
            for role in ("title", "body")
            if not names.is_empty(cells.get(role))
        ]
        if parts:
            yield name, " ".join(parts).strip()
        else:
            log.skipped["documents with no text"] += 1


def _pairs(table: Table, options: DataOptions, log: ReadLog) -> Collection:
    """The corpus is all of the table's distinct passages."""
    columns = Columns(table, options)
    found = columns.by_name(_TABLE_ROLES)
    if not table.named and len(table.columns) > 1:
        found = dict(zip(("text", "pair", "label"), range(len(table.columns)), strict=False)) | found
    for role, what in (("text", "queries"), ("pair", "passages")):
        if role not in found:
            raise columns.unclear(what, f"--{role}-column")
    found |= {
        name: i for i, name in enumerate(table.columns) if names.normalize(name).rstrip("0123456789") == "negative"
    }
    layout, queries = columns.task_layout(found, "Choose with --text-column and --pair-column."), dict[str, Query]()

    def passages(log: ReadLog) -> Iterator[tuple[str, str, float]]:
        for where, cells in layout.rows(log):
            if names.is_empty(cells["text"]) or names.is_empty(cells["pair"]):
                log.skipped["rows with no query or no passage"] += 1
                continue
            query, gain = cell_text(cells["text"], "the query", where).strip(), _gain(cells.get("label", 1), where)
            for role in (role for role in cells if role not in ("text", "label") and not names.is_empty(cells[role])):
                for item in value if isinstance(value := structured(cells[role]), list) else [cells[role]]:
                    text = cell_text(item.get("text") if isinstance(item, dict) else item, "a passage", where)
                    yield query, text.strip(), gain if role == "pair" else 0

    def documents() -> Iterator[tuple[str, str]]:
        seen: set[str] = set()
        for _, text, _ in passages(ReadLog()):
            if (name := _id_of(text)) not in seen:
                seen.add(name)
                yield name, text

    for query, text, gain in passages(log):
        gains = queries.setdefault(query, Query(query)).gains
        gains[_id_of(text)] = max(gain, gains.get(_id_of(text), 0))
    return Collection(queries, documents, any(0 in query.gains.values() for query in queries.values()))


def _id_of(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="replace"))


def _gain(cell: object, where: str) -> float:
    gain = names.as_indicator(cell) if names.as_number(cell) is None else names.as_number(cell)
    if gain is None or names.is_missing(cell):
        raise InputError(f"{where}: the relevance must be a number, not {brief(cell)}.")
    return max(gain, 0)
