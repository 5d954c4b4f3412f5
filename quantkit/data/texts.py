"""Text, from a file, a table, a folder or the built-in sample: as windows, conversations or rows."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from quantkit.architectures.traits import Traits
from quantkit.base.documents import parse_json
from quantkit.base.errors import brief
from quantkit.data import names
from quantkit.data.chat import USUAL_ROLES, ChatTemplate, parse_messages
from quantkit.data.columns import Columns, Layout, Record, as_text, declined
from quantkit.data.folders import list_folder
from quantkit.data.labels import Classes, counted, label_parser
from quantkit.data.options import DataOptions
from quantkit.data.samples import Sample
from quantkit.data.sentences import SentenceEncoder
from quantkit.data.stream import SampleStream, Tally
from quantkit.data.tables import is_table, open_table
from quantkit.data.text import estimate_lines, read_chunks, read_lines, read_whole
from quantkit.data.tokenizer import Tokenizer, load_tokenizer
from quantkit.data.windows import choose_window, read_windows, token_array

_BUILTIN = Path(__file__).with_name("builtin")
_SUFFIXES = (".txt", ".md")
_CONVERSATION_WINDOW = 2048  # A conversation is not continued in a second window, so it gets a longer one.
_BYTES_PER_TOKEN = 4.2  # of English, for a progress bar
_BETWEEN_TEXTS = "\n\n"


def open_running_text(folder: Path, traits: Traits, options: DataOptions, split: str) -> SampleStream:
    """For causal models. A table's rows, or a folder's files, are joined into one text with blank lines."""
    tokenizer, path = load_tokenizer(folder), Path(options.data or _BUILTIN / f"{split}.txt")
    chunks: Callable[[Tally], Iterator[str]]
    files = [path]
    if path.is_dir():
        listing = list_folder(path, _SUFFIXES, None, None)
        files = listing.files
        chunks = lambda tally: _joined(read_chunks(r.main, options.encoding) for r in listing.records(tally))  # noqa: E731
    elif options.data is not None and is_table(path, options):
        columns = Columns(open_table(path, options), options)
        if conversations := columns.conversations():
            return _open_conversations(conversations, tokenizer, traits, options)
        chunks = partial(_table_text, columns.texts())
    else:
        chunks = lambda tally: read_chunks(path, options.encoding if options.data else None)  # noqa: E731
    window = choose_window(traits, options)
    return SampleStream(
        lambda tally: read_windows(chunks(tally), tokenizer, traits, options, tally),
        options,
        "window",
        1 + int(sum(file.stat().st_size for file in files if file.is_file()) / _BYTES_PER_TOKEN / window),
        {"window": window, "min_context": options.min_context},
    )


def _joined(texts: Iterator[Iterator[str]]) -> Iterator[str]:
    for index, chunks in enumerate(texts):
        if index:
            yield _BETWEEN_TEXTS
        yield from chunks


def _table_text(layout: Layout, tally: Tally) -> Iterator[str]:
    rows = layout.records(tally)
    return _joined(iter(["\n".join(as_text(c, r.where) for c in (r.main, r.pair) if c is not None)]) for r in rows)


def _open_conversations(layout: Layout, tokenizer: Tokenizer, traits: Traits, options: DataOptions) -> SampleStream:
    template, window = ChatTemplate(tokenizer), choose_window(traits, options, _CONVERSATION_WINDOW)

    def read(tally: Tally) -> Generator[Sample, None, None]:
        odd_role = None
        for record in layout.records(tally):
            value = parse_json(record.main, record.where) if isinstance(record.main, str) else record.main
            messages = parse_messages(value, record.where)
            if odd_role is None and (roles := [m["role"] for m in messages if m["role"] not in USUAL_ROLES]):
                odd_role = roles[0]
                tally.warnings.append(f"{brief(odd_role)} is no usual role, so it is not scored ({record.where}).")
            if not any(message["role"] == "assistant" for message in messages[1:]):
                tally.skipped["conversations with no reply by the assistant"] += 1
                continue
            ids, by_assistant = template.encode(messages, record.where, record.tools, window)
            scored = (by_assistant & (np.arange(len(ids)) > options.min_context))[:window]
            if not scored.any():
                tally.skipped["conversations with no reply between --min-context and --window"] += 1
                continue
            tally.truncated += len(ids) > window
            tokens = token_array(ids[:window], traits, tokenizer)
            tally.use(tokens, scored)
            yield Sample({"input_ids": tokens}, scored=scored, shown=tokenizer.decode(tokens, special_tokens=True))

    scoring = {"window": window, "min_context": options.min_context}
    return SampleStream(read, options, "conversation", estimate_lines(layout.table.path), scoring)


def open_rows(folder: Path, traits: Traits, options: DataOptions, split: str) -> SampleStream:
    """For encoders. Each row of a table, line of a text or file of a folder is one sample."""
    encoder = SentenceEncoder(folder, traits, options)
    parse_label, label_names = label_parser(traits, options)
    classifies = traits.task == "text-classification"
    records: Callable[[Tally], Iterator[Record]]
    if options.data is None:
        builtin = _builtin_rows(split, traits)
        records, labelled, count = lambda tally: iter(builtin), False, len(builtin)
    elif (path := Path(options.data)).is_dir():
        classes = Classes(traits, options) if classifies and not declined(options.label_column) else None
        listing = list_folder(path, _SUFFIXES, classes, options.limit)
        records, labelled, count = listing.records, listing.labels is not None, len(listing.files)
    else:
        pair_label_names = label_names if classifies or traits.task == "embeddings" else ()
        layout = Columns(open_table(path, options), options).texts(label_names if classifies else (), pair_label_names)
        records, labelled, count = layout.records, "label" in layout.columns, estimate_lines(path) - layout.table.named

    def read(tally: Tally) -> Generator[Sample, None, None]:
        for record in records(tally):
            is_file = isinstance(record.main, Path)
            text = read_whole(record.main, options.encoding) if is_file else as_text(record.main, record.where)
            pair = None if record.pair is None else as_text(record.pair, record.where)
            label = parse_label(record.label, record.where) if labelled else None
            if sample := encoder.sample(text, pair, label, tally):
                if labelled:
                    counted(label, record.label, tally)
                yield sample

    return SampleStream(read, options, "row", count, {"window": encoder.window})


def _builtin_rows(split: str, traits: Traits) -> list[Record]:
    """Pairs for rerankers and for entailment; for other models, their sentences and then paragraphs of prose."""
    pairs = [line.split("\t") for line in read_lines(_BUILTIN / f"{split}.tsv")][1:]
    entailment = any("entail" in names.plain(label) for label in traits.labels)
    if traits.task == "text-classification" and (len(traits.labels) == 1 or entailment):
        return [Record(split, text, pair) for text, pair in pairs]
    paragraphs = [line for line in read_lines(_BUILTIN / f"{split}.txt") if len(line) > 200]
    return [Record(split, text) for text in [*(text for pair in pairs for text in pair), *paragraphs]]
