"""What every reader of users' data gives: unpadded model inputs, one sample at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash

Inputs = dict[str, np.ndarray]
Label = int | tuple[int, ...] | float | str | None  # a class, several classes, a score or a transcript


@dataclass(frozen=True, eq=False)
class Sample:
    """One unit of an interval: a window of text, a row, an image or a clip."""

    inputs: Inputs  # with no batch axis and no padding
    second: Inputs | None = None  # the other text of a pair that is embedded apart
    scored: np.ndarray | None = None  # for each token, whether it is a target; a causal model's first never is
    label: Label = None
    shown: str = ""  # the text, or the file's path, for reports


class Samples(Protocol):
    """Lazy, so that memory is flat in the data's size. Each iteration starts again and gives the same samples."""

    def __iter__(self) -> Iterator[Sample]: ...

    def estimated_count(self) -> int | None:
        """For a progress bar: cheap, and not always exact."""

    def describe(self) -> dict[str, Any]:
        """The report's "data" after a whole iteration: what was read, how, and what was skipped or cut short."""


def collate(samples: Sequence[Inputs]) -> Inputs:
    """One batch. Token sequences are padded on the right and get a mask; other inputs must agree in shape."""
    if "input_ids" not in samples[0]:
        return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    lengths = np.array([len(sample["input_ids"]) for sample in samples])
    mask = np.arange(lengths.max()) < lengths[:, None]
    batch = {"attention_mask": mask.astype(np.int64)}
    for name in samples[0]:
        batch[name] = np.zeros(mask.shape, np.int64)
        batch[name][mask] = np.concatenate([sample[name] for sample in samples])
    return batch


def fingerprint(*inputs: Inputs | None) -> int:
    """A hash of the content, so that a seeded choice of samples does not depend on their order or batches."""
    return xxhash.xxh3_64_intdigest(b"".join(array.tobytes() for each in inputs if each for array in each.values()))
