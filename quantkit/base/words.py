"""Text helpers for messages, the terminal and reports."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import takewhile

# Control characters and those that reorder text, which could redraw a screen; and those that XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(text: object) -> str:
    """A user's text, with control characters escaped."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def visible_line(text: object) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else plural(noun)}"


def common_prefix_length(*sequences: Iterable[object]) -> int:
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False)))


def plural(noun: str) -> str:
    return f"{noun[:-1]}ies" if noun.endswith("ry") else f"{noun}s"


def format_below_one(value: float, digits: int, style: str = "f") -> str:
    """Format a number, adding digits if a value just below 1 would otherwise print as 1."""
    texts = (f"{value:.{count}{style}}" for count in range(digits, 18))
    return next(text for text in texts if not (0.5 < value < 1 and text.startswith("1")))


def percent(fraction: float, digits: int = 1) -> str:
    return format_below_one(fraction, digits, "%")
