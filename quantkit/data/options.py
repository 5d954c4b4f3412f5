"""How a user's data is to be read and cut."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from quantkit.base.errors import check_count


@dataclass(frozen=True)
class DataOptions:
    """Each field is a flag of the commands that read data, a keyword of their functions, and a key of a job file."""

    data: str | Path | None = None  # None is the built-in sample
    limit: int | None = None
    window: int | None = None  # None is 512 tokens, or the model's limit where that is less
    min_context: int = 0

    def __post_init__(self) -> None:
        check_count("--min-context", self.min_context, low=0)
        if self.limit is not None:
            check_count("--limit", self.limit)
        if self.window is not None:
            check_count("--window", self.window, low=2)
