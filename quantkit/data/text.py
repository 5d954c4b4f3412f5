"""Text files as people save them, read a piece at a time: any usual encoding, and any line ending."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from quantkit.base import limits
from quantkit.base.documents import LFS_POINTER, marked_encoding
from quantkit.base.errors import InputError

_CHUNK_BYTES = 1 << 16
_NOT_TEXT = {
    LFS_POINTER: "a Git LFS pointer, not the file itself. Run `git lfs pull`.",
    b"\x1f\x8b": "compressed with gzip. Unpack it first.",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it first.",
    b"PK\x03\x04": "a workbook or a zip archive, not text. Save the sheet as CSV, or unpack the archive.",
    b"\xd0\xcf\x11\xe0": "an Office document, not text. Save it as CSV or plain text.",
    b"PAR1\x15": "a Parquet file. Save the table as JSON Lines or CSV.",
    b"%PDF-": "a PDF file. Save its text as plain text.",
}
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_FOREIGN_WORD = re.compile(rb"[\x80-\xff]{4,}")


def open_binary(path: Path) -> BinaryIO:
    try:
        # Data is read more than once, which a pipe does not allow, and opening one may wait for ever.
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: not a regular file. Save the data to a file first.")
        return path.open("rb")
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({getattr(error, 'strerror', error)}).") from error


def _unmarked_encoding(chunk: bytes, path: Path) -> str:
    """Judged on the first chunk that is not ASCII."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(chunk, final=len(chunk) < _CHUNK_BYTES)
    except UnicodeDecodeError:
        high = len(chunk) - len(chunk.decode("ascii", "ignore"))
        if sum(map(len, _UTF8_CHARACTER.findall(chunk))) * 4 > high:
            return "utf-8"  # Damaged UTF-8: the decoder will name the line.
        # Western text has accents here and there; Cyrillic, Greek or East Asian code pages have whole words of them.
        if sum(map(len, _FOREIGN_WORD.findall(chunk))) * 3 > high:
            raise InputError(
                f"{path}: not text in UTF-8, UTF-16 or Windows-1252. Name its encoding with --encoding."
            ) from None
        return "cp1252"
    return "utf-8"


def _decoded(file: BinaryIO, path: Path, encoding: str | None) -> Iterator[str]:
    chunk, line = file.read(_CHUNK_BYTES), 1
    for start, problem in _NOT_TEXT.items():
        if chunk.startswith(start):
            raise InputError(f"{path}: {problem}")
    encoding = encoding or marked_encoding(chunk)
    while encoding is None and chunk and chunk.isascii():
        yield chunk.decode("ascii")
        line += chunk.count(b"\n")
        chunk = file.read(_CHUNK_BYTES)
    if encoding is None:
        chunk += file.read(_CHUNK_BYTES)  # A character may straddle the end of the chunk that is judged.
        encoding = _unmarked_encoding(chunk, path)
    decoder = codecs.getincrementaldecoder(encoding)()
    while True:
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            line += chunk[: getattr(error, "start", 0)].count(b"\n")
            raise InputError(
                f"{path}, line {line}: not valid {encoding}. Save it as UTF-8, or name its encoding with --encoding."
            ) from error
        yield text
        if not chunk:
            return
        line += text.count("\n")
        chunk = file.read(_CHUNK_BYTES)


def read_chunks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file's text in pieces of bounded size, with no byte-order mark and with every line ending as a line feed."""
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    with open_binary(path) as file:
        for index, text in enumerate(_decoded(file, path, encoding)):
            piece = newlines.decode(text if index else text.lstrip("\ufeff"))
            before, nul, _ = piece.partition("\0")
            line += before.count("\n")
            if nul:
                raise InputError(
                    f"{path}, line {line}: holds NUL bytes, so it is not text. Remove them, or give its --encoding."
                )
            yield piece
    yield newlines.decode("", final=True)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Every line, empty ones too, without its ending."""
    pending: list[str] = []
    size, number = 0, 1
    for chunk in read_chunks(path, encoding):
        first, *others = chunk.split("\n")
        pending.append(first)
        size += len(first)
        if size > limits.LINE_BYTES:
            raise InputError(f"{path}, line {number}: longer than the limit of {limits.LINE_BYTES:,} characters.")
        if others:
            yield "".join(pending)
            yield from others[:-1]
            pending, size, number = [others[-1]], len(others[-1]), number + len(others)
    if size:
        yield "".join(pending)


def read_whole(path: Path, encoding: str | None = None) -> str:
    text = ""
    for chunk in read_chunks(path, encoding):
        text += chunk
        if len(text) > limits.LINE_BYTES:
            raise InputError(
                f"{path}: over the limit of {limits.LINE_BYTES:,} characters for one text or document. Save one a line."
            )
    return text


def estimate_lines(path: Path) -> int:
    with open_binary(path) as file:
        head = file.read(16 * _CHUNK_BYTES)
    return max(1, round(head.count(b"\n") * path.stat().st_size / max(len(head), 1)))
