"""The flag groups of the commands that read data: one flag for each field of `DataOptions` and `TaskOptions`."""

from __future__ import annotations

from typing import Annotated

from typer import Option


def data(
    data: Annotated[
        str | None,
        Option(metavar="PATH", help="Text, CSV, JSON, Parquet, .npz or a folder. By default, a small built-in sample."),
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Use only the first N windows, rows or files.")] = None,
    window: Annotated[
        int | None, Option(metavar="N", help="Sequence length in tokens. By default 512, or the model's limit.")
    ] = None,
    min_context: Annotated[int, Option(metavar="N", help="Do not score the first N predictions of a window.")] = 0,
) -> None:
    """Data"""


def data_format(
    text_column: Annotated[str | None, Option(metavar="NAME|N", help="The column of texts or conversations.")] = None,
    pair_column: Annotated[str | None, Option(metavar="NAME|N|none", help="The second text of each pair.")] = None,
    label_column: Annotated[str | None, Option(metavar="NAME|N|none", help="Classes, scores or transcripts.")] = None,
    file_column: Annotated[str | None, Option(metavar="NAME|N", help="The names of image or audio files.")] = None,
    labels: Annotated[
        str | None,
        Option(
            metavar="LABEL=CLASS,...",
            help="Map your labels to the model's classes; or list names in its order, or give a file.",
        ),
    ] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="If not UTF-8 or UTF-16, such as cp1252.")] = None,
    delimiter: Annotated[str | None, Option(metavar="CHAR|tab", help="The separator of a CSV file.")] = None,
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether the first row names the columns.", show_default=False)
    ] = None,
) -> None:
    """Data format, if it is not detected"""


def task(
    template: Annotated[
        str | None, Option(metavar="TEXT", help='The prompt, with columns in braces: "Q: {question}\\nA:".')
    ] = None,
    shots: Annotated[int | None, Option(metavar="N", help="Put N answered examples before each prompt.")] = None,
    shots_data: Annotated[
        str | None, Option(metavar="PATH", help="Take the shots from here, and not from the start of --data.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Send the prompts through the chat template.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")] = None,
    max_new_tokens: Annotated[int | None, Option(metavar="N", help="The longest answer. By default 256.")] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End an answer here. May be repeated.")] = None,
    answer_pattern: Annotated[
        str | None, Option(metavar="REGEX", help="Compare only its last match, in the answer and the reference.")
    ] = None,
    query_prefix: Annotated[str | None, Option(metavar="TEXT", help='For retrieval, such as "query: ".')] = None,
    document_prefix: Annotated[str | None, Option(metavar="TEXT", help='Such as "passage: ".')] = None,
    candidates: Annotated[
        int | None, Option(metavar="N", help="A reranker orders BM25's best N documents. By default 20.")
    ] = None,
    metric: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="Your own score: a function of outputs and labels.")
    ] = None,
) -> None:
    """Task"""
