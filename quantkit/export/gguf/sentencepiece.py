"""The pieces of a SentencePiece `tokenizer.model`: the few fields of its protocol buffer that GGUF needs."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.base import limits
from quantkit.base.errors import InputError

_BPE = 2


class Kind(IntEnum):
    """SentencePiece and GGUF number these alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Token(NamedTuple):
    text: str
    score: float = 0.0
    kind: Kind = Kind.NORMAL


def read_sentencepiece(file: Path) -> tuple[list[Token], bool]:
    """The tokens by id, and whether a space is put before a text."""
    tokens: list[Token] = []
    sections: dict[int, dict[int, Any]] = {2: {}, 3: {}}  # how it was trained, and how it normalizes
    try:
        with file.open("rb") as opened:
            data = opened.read(limits.JSON_BYTES)
        for number, value in _fields(data):
            if number == 1:
                piece = dict(_fields(value))
                (score,) = struct.unpack("<f", piece.get(2, bytes(4)))
                tokens.append(Token(piece[1].decode(), score, Kind(piece.get(3, 1))))
            elif number in sections:
                sections[number] = dict(_fields(value))
    except (OSError, LookupError, TypeError, ValueError, AttributeError, struct.error):
        tokens = []
    if not tokens:
        raise InputError(f"{file}: not a whole SentencePiece model. Download or copy it again.")
    if sections[2].get(3) != _BPE or sections[3].get(2) or sum(token.kind == Kind.BYTE for token in tokens) != 256:
        raise InputError(
            f"{file}: llama.cpp would tokenize differently: it runs BPE with byte pieces and no normalizer."
        )
    return tokens, bool(sections[3].get(3, 1))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (data[at + count] & 127) << 7 * count
        if data[at + count] < 128:
            return value, at + count + 1
    raise ValueError


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its integer or its bytes."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        size, at = _varint(data, at) if key & 7 in (0, 2) else ({1: 8, 5: 4}[key & 7], at)
        if key & 7 == 0:
            yield key >> 3, size
            continue
        if at + size > len(data):
            raise ValueError
        yield key >> 3, data[at : at + size]
        at += size
