"""Wraps a reader: applies --limit, shows its warnings, counts what it skipped, and hashes what it read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from quantkit.base.errors import InputError, warn
from quantkit.base.words import plural
from quantkit.data.options import DataOptions
from quantkit.data.samples import Sample

TABLE_FLAGS = ("text_column", "pair_column", "file_column", "label_column", "labels")


class ReadLog:
    """A reader's record of one pass over the data: counts, warnings, and a hash of the samples."""

    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()  # by reason, as a plural: "rows with no text"
        self.truncated = 0
        self.details: dict[str, Any] = {}  # choices that the reader made, such as the columns
        self.warnings: list[str] = []
        self.flags_used: set[str] = set()  # those of `TABLE_FLAGS` that the reader has taken into account
        self.ignored: Counter[str] = Counter()  # what the chat template leaves out, as a plural: "tool calls"
        self.digest = xxhash.xxh3_128()

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def count(self, detail: str, amount: int = 1) -> None:
        self.details[detail] = self.details.get(detail, 0) + amount

    def update_hash(self, *parts: object) -> None:
        """Hash tokens, labels or file contents. Computed floats must not be hashed, as they vary between CPUs."""
        for part in parts:
            raw = part.tobytes() if isinstance(part, np.ndarray) else ascii(part).encode()
            self.digest.update(len(raw).to_bytes(8, "little"))
            self.digest.update(raw)


Reader = Callable[[ReadLog], Generator[Sample, None, None]]


@dataclass
class SampleStream:
    """Implements `Samples` on top of a reader function."""

    read: Reader
    options: DataOptions
    unit: str  # the noun for one sample, such as "window"
    estimate: int | None = None  # the number of samples, roughly
    scoring: dict[str, Any] = field(default_factory=dict)  # options that affect the scores, such as the window
    synthetic: bool = False
    _description: dict[str, Any] | None = None
    _warned: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return "built-in sample" if self.options.data is None else Path(self.options.data).absolute().name

    def __iter__(self) -> Iterator[Sample]:
        log, units = ReadLog(), 0
        log.update_hash(self.unit, sorted(self.scoring.items()))
        with closing(self.read(log)) as samples:
            for sample in islice(samples, self.options.limit):
                units += 1
                log.update_hash(sample.label)
                self._warn([*log.warnings, *self._unused_flags(log)])  # now, since calibration may stop early
                yield sample
        if not units:
            reasons = f" Skipped: {_format_counts(log.skipped)}." if log.skipped else ""
            raise InputError(f"{self.options.data or self.name}: holds no {self.unit} to score.{reasons}")
        self._warn([*log.warnings, *self._totals(log, units)])
        self._description = {
            "name": self.name,
            "builtin": self.options.data is None,
            "smoke_test": self.synthetic,
            "units": units,
            "unit": self.unit,
            "skipped": sum(log.skipped.values()),
            "skipped_reasons": dict(sorted(log.skipped.items())),
            "truncated": log.truncated,
            "limit": self.options.limit,
            **self.scoring,
            **log.details,
            **({"ignored_by_template": dict(sorted(log.ignored.items()))} if log.ignored else {}),
            "hash": log.digest.hexdigest(),
        }

    def estimated_count(self) -> int | None:
        if self._description is not None:
            return int(self._description["units"])
        return min((count for count in (self.estimate, self.options.limit) if count is not None), default=None)

    def describe(self) -> dict[str, Any]:
        if self._description is None:
            for _ in self:
                pass
        return dict(self._description or {})

    def _warn(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warn(f"{self.name}: {message}")

    def _unused_flags(self, log: ReadLog) -> list[str]:
        given = (name for name in TABLE_FLAGS if str(getattr(self.options, name)).lower() != "none")
        return [
            f"--{name.replace('_', '-')} is not used, since it does not apply to this data with this model."
            for name in given
            if name not in log.flags_used and not (name == "labels" and self.options.label_column == "none")
        ]

    def _totals(self, log: ReadLog, units: int) -> list[str]:
        messages = [f"in all, the chat template left out {_format_counts(log.ignored)}."] if log.ignored else []
        if self.options.limit is not None and units < self.options.limit:
            messages.append(
                f"--limit asks for {self.options.limit:,} {plural(self.unit)}, and there are only {units:,}."
            )
        if log.skipped:
            messages.append(f"skipped {_format_counts(log.skipped)}.")
        if unlabelled := log.details.get("unlabelled"):
            messages.append(
                f"{unlabelled:,} of {units:,} {plural(self.unit)} have no label, so they are only compared."
            )
        if log.truncated:
            messages.append(
                f"cut {log.truncated:,} of {units:,} {plural(self.unit)} to {self.scoring['window']:,} tokens."
            )
        return messages


def _format_counts(skipped: Counter[str]) -> str:
    return ", ".join(f"{reason} ({count:,})" for reason, count in sorted(skipped.items()))
