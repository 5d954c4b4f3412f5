"""Pieces of text that messages, the terminal and reports share."""

from __future__ import annotations

import re

# Control characters and those that reorder text, which could redraw a screen; and those that XML forbids.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(text: object) -> str:
    """A user's text, with what cannot be shown spelled out."""
    return _UNSHOWABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def visible_line(text: object) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
