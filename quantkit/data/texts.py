"""Reads text from a file, a table, a folder or the built-in sample, as windows, conversations or rows."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.architectures.traits import Traits
from quantkit.base import progress
from quantkit.base.errors import InputError, brief
from quantkit.data.options import DataOptions
from quantkit.data.preprocess.chat import ChatTemplate, encode_segments
from quantkit.data.preprocess.chat_templates import chat_templates
from quantkit.data.preprocess.sentences import SentenceEncoder
from quantkit.data.preprocess.tokenizer import Tokenizer, load_tokenizer
from quantkit.data.preprocess.windows import choose_window, read_windows, token_array
from quantkit.data.readers import names
from quantkit.data.readers.columns import Columns, declined
from quantkit.data.readers.conversations import KNOWN_ROLES, read_messages, read_segments, read_tools
from quantkit.data.readers.dataset_folders import open_dataset
from quantkit.data.readers.folders import list_folder
from quantkit.data.readers.labels import Classes, count_unlabelled, label_parser
from quantkit.data.readers.records import ColumnLayout, Record, as_text
from quantkit.data.readers.tables import Table, is_table, open_table
from quantkit.data.readers.text import read_chunks, read_lines, read_whole
from quantkit.data.samples import DECODER_IDS, Sample
from quantkit.data.stream import ReadLog, SampleStream

_BUILTIN = Path(__file__).with_name("builtin")
_SUFFIXES = (".txt", ".md")
_CONVERSATION_WINDOW = 2048  # A conversation is not continued in a second window, so it gets a longer one.
_BYTES_PER_TOKEN = 4.2  # of English, for a progress bar
_BETWEEN_TEXTS = "\n\n"


def open_causal_text(folder: Path, traits: Traits, options: DataOptions, split: str) -> SampleStream:
    """A causal model's samples: conversations, or windows of one text that joins all rows or files with blank lines."""
    tokenizer, path = load_tokenizer(folder), Path(options.data or _BUILTIN / f"{split}.txt")
    chunks: Callable[[ReadLog], Iterator[str]]
    files = [path]
    is_text = options.data is None or not (path.is_dir() or is_table(path, options))
    if table := None if is_text else _find_table(path, options, split):
        columns = Columns(table, options, split != "calibration")
        if (layout := columns.conversations()) is None:
            chunks = partial(_table_text, columns.texts())
        elif "prompt" in layout.columns and not chat_templates(folder):
            chunks = partial(_untemplated_text, layout)
        else:
            return _open_conversations(layout, tokenizer, traits, options)
    elif path.is_dir():
        listing = list_folder(path, _SUFFIXES, None, None)
        files = listing.files
        chunks = lambda log: _joined(read_chunks(r.main, options.encoding) for r in listing.records(log))  # noqa: E731
    else:
        chunks = lambda log: read_chunks(path, options.encoding if options.data else None)  # noqa: E731
    window = choose_window(traits, options)
    return SampleStream(
        lambda log: read_windows(chunks(log), tokenizer, traits, options, log),
        options,
        "window",
        1 + int(sum(file.stat().st_size for file in files if file.is_file()) / _BYTES_PER_TOKEN / window),
        {"window": window, "min_context": options.min_context},
    )


def _find_table(path: Path, options: DataOptions, split: str) -> Table | None:
    return open_dataset(path, _SUFFIXES, options, split) if path.is_dir() else open_table(path, options)


def _joined(texts: Iterator[Iterator[str]]) -> Iterator[str]:
    for index, chunks in enumerate(texts):
        if index:
            yield _BETWEEN_TEXTS
        yield from chunks


def _table_text(layout: ColumnLayout, log: ReadLog) -> Iterator[str]:
    rows = layout.records(log)
    return _joined(iter(["\n".join(as_text(c, r.where) for c in (r.main, r.pair) if c is not None)]) for r in rows)


def _untemplated_text(layout: ColumnLayout, log: ReadLog) -> Iterator[str]:
    """Conversations as plain text with one turn per line, for a model that has no chat template."""

    def texts() -> Iterator[Iterator[str]]:
        for where, cells in layout.rows(log):
            messages = read_messages(cells, where)
            if not names.is_empty(cells.get("tools")) or any(message.get("tool_calls") for message in messages):
                log.warn("tools and tool calls are left out, since the model has no chat template.")
            if names.is_empty(cells["response"]) or not all(message["content"].strip() for message in messages):
                log.skipped["rows with no text"] += 1
            else:
                yield iter(["\n".join(message["content"] for message in messages)])

    return _joined(texts())


def _is_formatted(cells: dict[str, Any], tokenizer: Tokenizer) -> bool:
    """Whether a prompt has been through a chat template already, and so starts with a special token."""
    if not all(isinstance(cells.get(role), str) for role in ("prompt", "response")):
        return False
    if not all(names.is_empty(cell) for role, cell in cells.items() if role not in ("prompt", "response")):
        return False
    first = tokenizer.encode(cells["prompt"][:100], False)[:1]
    return first != [tokenizer.special_id("unk")] and tokenizer.decode(first) != tokenizer.decode(first, True)


def _encode_conversation(
    cells: dict[str, Any], where: str, template: ChatTemplate, window: int, log: ReadLog
) -> tuple[list[int], np.ndarray] | None:
    """A conversation's token ids and assistant mask. Returns None, and logs a skip, if it has nothing to score."""
    if all(names.is_empty(cells.get(role)) for role in ("messages", "prompt", "context")):
        log.skipped["rows with no messages"] += 1
        return None
    messages = read_messages(cells, where)
    unknown_roles = [message["role"] for message in messages if message["role"] not in KNOWN_ROLES]
    if unknown_roles and not any("no usual role" in warning for warning in log.warnings):
        log.warn(f"{brief(unknown_roles[0])} is no usual role, so it is not scored ({where}).")
    if not any(message["role"] == "assistant" for message in messages[1:]):
        log.skipped["conversations with no reply by the assistant"] += 1
        return None
    tools = read_tools(cells.get("tools"), messages, where)
    messages = template.adapt(messages, where, tools)
    for kind, count in template.ignored(messages, where, tools).items():
        if kind not in log.ignored:
            log.warn(f"the model's chat template ignores {kind}, so the model does not see them ({where}).")
        log.ignored[kind] += count
    return template.encode(messages, where, tools, window)


def _open_conversations(
    layout: ColumnLayout, tokenizer: Tokenizer, traits: Traits, options: DataOptions
) -> SampleStream:
    template = None if "segments" in layout.columns else ChatTemplate(tokenizer)
    window = choose_window(traits, options, _CONVERSATION_WINDOW)
    if "prompt" in layout.columns:
        roles = ", ".join(f"{brief(layout.table.columns[i])} as the {role}" for role, i in layout.columns.items())
        progress.note(f"Each row is read as a conversation, with {roles}. Responses alone are scored.")

    def encode(cells: dict[str, Any], where: str, log: ReadLog) -> tuple[list[int], np.ndarray] | None:
        if template is None:
            return encode_segments(tokenizer, read_segments(cells["segments"] or [], where), window)
        if _is_formatted(cells, tokenizer):
            return encode_segments(tokenizer, [(cells["prompt"], False), (cells["response"], True)], window)
        return _encode_conversation(cells, where, template, window, log)

    def read(log: ReadLog) -> Generator[Sample, None, None]:
        for where, cells in layout.rows(log):
            if (encoded := encode(cells, where, log)) is None:
                continue
            ids, by_assistant = encoded
            scored = (by_assistant & (np.arange(len(ids)) > options.min_context))[:window]
            if not scored.any():
                log.skipped["conversations with no reply between --min-context and --window"] += 1
                continue
            log.truncated += len(ids) > window
            tokens = token_array(ids[:window], traits, tokenizer)
            log.update_hash(tokens, scored)
            yield Sample({"input_ids": tokens}, scored=scored, display=tokenizer.decode(tokens, special_tokens=True))

    scoring = {"window": window, "min_context": options.min_context}
    return SampleStream(read, options, "conversation", layout.table.estimate, scoring)


def open_rows(folder: Path, traits: Traits, options: DataOptions, split: str) -> SampleStream:
    """An encoder's samples: one for each row of a table, line of a text or file of a folder."""
    encoder = SentenceEncoder(folder, traits, options)
    parse_label, label_names = label_parser(traits, options)
    classifies = traits.is_classifier
    classes = Classes(traits, options) if classifies and not declined(options.label_column) else None
    records: Callable[[ReadLog], Iterator[Record]]
    count: int | None
    if options.data is None:
        builtin = _builtin_rows(split, traits)
        records, labelled, count = lambda log: iter(builtin), False, len(builtin)
    elif table := _find_table(path := Path(options.data), options, split):
        pair_label_names = label_names if classifies or traits.is_embedder else ()
        columns = Columns(table, options, split != "calibration")
        layout = columns.texts(label_names if classifies else (), pair_label_names, classes)
        records, labelled, count = layout.records, layout.labelled, table.estimate
    else:
        listing = list_folder(path, _SUFFIXES, classes, options.limit)
        records, labelled, count = listing.records, listing.labels is not None, len(listing.files)

    def read(log: ReadLog) -> Generator[Sample, None, None]:
        for record in records(log):
            text = _text_of(record, options)
            if record.pair is None and traits.task == "question-answering":
                raise InputError(f"{record.where}: a question needs its context. Name that column with --pair-column.")
            pair = None if record.pair is None else as_text(record.pair, record.where)
            label = parse_label(record.label, record.where) if labelled else None
            if sample := encoder.sample(text, pair, label, log):
                if labelled:
                    count_unlabelled(label, record.label, log)
                yield sample

    return SampleStream(read, options, "row", count, {"window": encoder.window})


def open_sources_and_targets(folder: Path, traits: Traits, options: DataOptions, split: str) -> SampleStream:
    """An encoder-decoder's samples, one for each row. Data with no targets has no `decoder_input_ids` yet."""
    encoder, decoding = SentenceEncoder(folder, traits, options), traits.decoding
    assert decoding is not None
    records: Callable[[ReadLog], Iterator[Record]]
    count: int | None
    if options.data is None:
        paragraphs = [Record(split, line) for line in read_lines(_BUILTIN / f"{split}.txt") if len(line) > 200]
        records, count = lambda log: iter(paragraphs), len(paragraphs)
    elif table := _find_table(path := Path(options.data), options, split):
        records, count = Columns(table, options, split != "calibration").sources_and_targets().records, table.estimate
    else:
        listing = list_folder(path, _SUFFIXES, None, options.limit)
        records, count = listing.records, len(listing.files)

    def read(log: ReadLog) -> Generator[Sample, None, None]:
        for record in records(log):
            if (sample := encoder.sample(_text_of(record, options), None, None, log)) is None:
                continue
            if record.pair is None:
                log.count("rows_without_target")
                yield sample
                continue
            target, _, is_cut = encoder.encode(as_text(record.pair, record.where).strip())
            ids = np.append(decoding.start_token, target["input_ids"])[: decoding.max_tokens]
            log.truncated += is_cut and len(sample.inputs["input_ids"]) < encoder.window
            log.update_hash(ids)
            yield replace(sample, inputs=sample.inputs | {DECODER_IDS: ids})

    return SampleStream(read, options, "row", count, {"window": encoder.window})


def _text_of(record: Record, options: DataOptions) -> str:
    is_file = isinstance(record.main, Path)
    return read_whole(record.main, options.encoding) if is_file else as_text(record.main, record.where)


def _builtin_rows(split: str, traits: Traits) -> list[Record]:
    """The built-in rows: sentence pairs for models that take them, and sentences and paragraphs for the rest."""
    pairs = [line.split("\t") for line in read_lines(_BUILTIN / f"{split}.tsv")][1:]
    entailment = any("entail" in names.normalize(label) for label in traits.labels)
    if traits.task == "question-answering" or (traits.is_classifier and (len(traits.labels) == 1 or entailment)):
        return [Record(split, text, pair) for text, pair in pairs]
    paragraphs = [line for line in read_lines(_BUILTIN / f"{split}.txt") if len(line) > 200]
    return [Record(split, text) for text in [*(text for pair in pairs for text in pair), *paragraphs]]
