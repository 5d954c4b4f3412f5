"""Figures in sentences."""

from __future__ import annotations


def short_of_one(value: float, digits: int, style: str = "f") -> str:
    """With as many more digits as it takes for a value below one not to read as one."""
    texts = (f"{value:.{count}{style}}" for count in range(digits, 18))
    return next(text for text in texts if not (0.5 < value < 1 and text.startswith("1")))


def percent(share: float, digits: int = 1) -> str:
    return short_of_one(share, digits, "%")
