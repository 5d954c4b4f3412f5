"""Common column names, and tests for what a cell contains."""

from __future__ import annotations

import math
import re
import unicodedata

TEXT = (
    *("text", "sentence", "content", "review", "comment", "commenttext", "body", "document", "tweet", "message"),
    *("sentence1", "text1", "question", "query", "passage", "prompt", "input", "utterance", "tokens", "words"),
    *("texts", "sentences", "reviewtext", "chosen"),
)
PAIRS = (
    *((f"{stem}{a}", f"{stem}{b}") for stem in ("sentence", "text", "question", "sent", "s") for a, b in ("12", "ab")),
    *(("text", "textpair"), ("text", "pair"), ("premise", "hypothesis"), ("anchor", "positive")),
    *((a, b) for a in ("query", "question") for b in ("passage", "document", "sentence", "text", "context", "answer")),
    *(("prompt", "completion"), ("prompt", "response"), ("instruction", "output"), ("instruction", "response")),
)
CLASS = ("label", "labels", "class", "target", "goldlabel", "category", "sentiment", "labeltext", "labelname", "y")
SCORE = ("score", "similarity", "similarityscore", "relatednessscore", "relevance", "label", "labels", "target")
TRANSCRIPT = ("text", "transcript", "transcription", "sentence", "normalizedtext", "label", "target")
FILE = (
    *("image", "audio", "file", "filename", "path", "filepath", "imagepath", "imagefile", "img"),
    *("audiopath", "audiofile", "audiofilepath", "wav", "wavfilename"),
)
MESSAGES = ("messages", "conversation", "conversations")
PROMPT = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "article")
CONTEXT = ("input", "context", "passage")
RESPONSE = ("output", "response", "completion", "chosen", "answer", "solution", "outputs", "targets", "summary")
SOURCE = ("source", "src", "sourcetext", "inputtext", *PROMPT, "document", "dialogue")
TARGET = ("target", "tgt", "targettext", "outputtext", *RESPONSE, "highlights", "translation", "reference")
SYSTEM = ("system", "systemprompt", "systemmessage")
TAGS = ("tags", "nertags", "postags", "chunktags", "ner", "upos")
INDEX = ("", "id", "idx", "index", "unnamed0")
KNOWN = frozenset(TEXT + CLASS + SCORE + TRANSCRIPT + FILE + MESSAGES + PROMPT + RESPONSE + sum(PAIRS, ()))

_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_WORDS = re.compile(r"[^\W\d_]\W{0,3}\s\W{0,3}[^\W\d_]|[^\W\x00-\u0dff]{4}")  # or a script with no spaces
_FILE_NAME = re.compile(r"\.(?:jpe?g|png|bmp|gif|webp|tiff?|ppm|pgm|wav|flac|ogg|opus|mp3|aiff?)$", re.IGNORECASE)


def normalize(name: object) -> str:
    """A name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name)[:1000]).casefold())


def as_number(cell: object) -> float | None:
    """A finite number, written with a decimal point or a decimal comma."""
    text = str(cell).strip().replace("\N{MINUS SIGN}", "-") if isinstance(cell, str | int | float) else ""
    if len(text) > 64 or not _NUMBER.fullmatch(text := unicodedata.normalize("NFKC", text)):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


def is_file_name(cell: object) -> bool:
    return isinstance(cell, str) and _FILE_NAME.search(cell.strip()[-8:]) is not None


def holds_words(cell: object) -> bool:
    """Whether a cell, or anything in it, is text of more than one word."""
    if isinstance(cell, list | dict):
        return any(map(holds_words, cell.values() if isinstance(cell, dict) else cell))
    return isinstance(cell, str) and _WORDS.search(cell) is not None


def as_indicator(cell: object) -> int | None:
    """Parse a cell of a one-hot class column: 1 for yes, 0 for no, -1 for unlabelled, and None for anything else."""
    if (number := as_number(cell)) is not None:
        return int(number) if number in (-1, 0, 1) else None
    text = "" if cell is None else str(cell).strip().lower()
    if text in ("true", "yes", "y", "x", "false", "no", "n", ""):
        return int(text in ("true", "yes", "y", "x"))
    return -1 if is_missing(cell) else None


def is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_missing(cell: object) -> bool:
    return is_empty(cell) or str(cell).strip().lower() in ("na", "n/a", "#n/a", "nan", "null", "none", "-", "?")
