"""A retrieval collection as samples: queries and documents for an embedder, and their pairs for a reranker."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from quantkit.architectures.traits import Traits
from quantkit.base.errors import InputError
from quantkit.data.options import DataOptions
from quantkit.data.preprocess.sentences import SentenceEncoder
from quantkit.data.preprocess.vocabularies import optional_json
from quantkit.data.samples import Sample
from quantkit.data.stream import ReadLog, SampleStream
from quantkit.data.tasks.bm25 import Bm25
from quantkit.data.tasks.collections import Collection, Query, read_collection
from quantkit.data.tasks.options import TaskOptions

_CANDIDATES = 20
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}  # sentence-transformers'
_DISPLAY_CHARACTERS = 120


@dataclass(frozen=True, eq=False)
class QuerySample(Sample):
    """For a reranker, it has one input for each of its candidates."""

    gains: Mapping[str, float] = field(default_factory=dict)  # of its relevant documents, by id
    candidates: tuple[tuple[str, str], ...] = ()  # each one's id and the start of its text
    itself: str | None = None  # the id of a document that is this very query, and is not to be found


@dataclass(frozen=True, eq=False)
class DocumentSample(Sample):
    name: str = ""


def open_queries(folder: Path, traits: Traits, options: DataOptions, task: TaskOptions) -> SampleStream:
    encoder = _encoder(folder, traits, options, task, "query")

    def read(log: ReadLog) -> Generator[Sample, None, None]:
        collection = read_collection(options, log)
        copies = _hash_corpus(collection, log)
        for name, query, gains in _answerable(collection, log):
            inputs, _, is_cut = encoder.encode(query.text)
            log.truncated += is_cut
            log.update_hash(inputs["input_ids"], gains)
            yield QuerySample(inputs, display=query.text, gains=gains, itself=name if name in copies else None)

    prefixes = {
        "query_prefix": encoder.prompt,
        "document_prefix": _encoder(folder, traits, options, task, "document").prompt,
    }
    return SampleStream(read, options, "query", None, {"window": encoder.window, **prefixes})


def read_documents(
    folder: Path, traits: Traits, options: DataOptions, task: TaskOptions, log: ReadLog
) -> Iterator[Sample]:
    encoder = _encoder(folder, traits, options, task, "document")
    for name, text in read_collection(options, ReadLog()).documents():
        inputs, _, is_cut = encoder.encode(text)
        log.truncated += is_cut
        yield DocumentSample(inputs, display=text[:_DISPLAY_CHARACTERS], name=name)


def open_candidates(folder: Path, traits: Traits, options: DataOptions, task: TaskOptions) -> SampleStream:
    """Each query with the passages that the table lists for it, or else with BM25's best of the corpus."""
    encoder = SentenceEncoder(folder, traits, options)

    def read(log: ReadLog) -> Generator[Sample, None, None]:
        collection = read_collection(options, log)
        copies, texts = _hash_corpus(collection, log), dict(collection.documents())
        index = None if collection.lists_candidates and not task.candidates else Bm25(texts.values())
        count, ids = task.candidates or _CANDIDATES, list(texts)
        log.details["candidates"] = f"BM25's best {count}" if index else "as listed"
        for name, query, gains in _answerable(collection, log):
            # Sorted by id, which is a hash, so that a tie does not favour the relevant passage.
            chosen = [ids[at] for at in index.best(query.text, count + 1)] if index else sorted(query.gains)
            chosen = [each for each in chosen if each != name or name not in copies][: count if index else None]
            first = (task.query_prefix or "") + query.text
            pairs = [encoder.encode(first, (task.document_prefix or "") + texts[each]) for each in chosen]
            log.truncated += any(is_cut for *_, is_cut in pairs)
            inputs = [each for each, *_ in pairs]
            log.update_hash(*(each["input_ids"] for each in inputs), gains)
            candidates = tuple((each, texts[each][:_DISPLAY_CHARACTERS]) for each in chosen)
            yield QuerySample(inputs[0], more=tuple(inputs[1:]), display=query.text, gains=gains, candidates=candidates)

    return SampleStream(read, options, "query", None, {"window": encoder.window})


def _answerable(collection: Collection, log: ReadLog) -> Iterator[tuple[str, Query, dict[str, float]]]:
    for name, query in collection.queries.items():
        if gains := {document: gain for document, gain in query.gains.items() if gain}:
            yield name, query, gains
        else:
            log.skipped["queries with no relevant document"] += 1


def _hash_corpus(collection: Collection, log: ReadLog) -> set[str]:
    """Returns the ids of the queries that are in the corpus themselves, as ArguAna's are."""
    copies = set()
    for name, text in collection.documents():
        log.update_hash(name, text)
        log.count("documents")
        if (query := collection.queries.get(name)) and text.endswith(query.text) and not query.gains.get(name):
            copies.add(name)
    if log.details.get("documents", 0) < 2:
        raise InputError("--data holds fewer than two passages with a query, so there is nothing to rank.")
    return copies


def _encoder(folder: Path, traits: Traits, options: DataOptions, task: TaskOptions, kind: str) -> SentenceEncoder:
    prompts, prefix = (
        optional_json(folder / "config_sentence_transformers.json").get("prompts"),
        getattr(task, f"{kind}_prefix"),
    )
    if prefix is None and isinstance(prompts, dict):
        prefix = next((str(prompts[name]) for name in _PROMPT_NAMES[kind] if prompts.get(name)), None)
    if prefix and any(
        optional_json(file).get("include_prompt") is False for file in folder.glob("*Pooling/config.json")
    ):
        raise InputError(f"{folder}: quantkit cannot leave a prefix out of pooling, as its 'include_prompt' asks.")
    return SentenceEncoder(folder, traits, options, prefix)
