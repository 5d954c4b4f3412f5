"""The float model's own output as the target of an encoder-decoder's samples that have none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from quantkit.architectures import Architecture
from quantkit.architectures.generation import greedy_outputs
from quantkit.backends import Backend
from quantkit.base.errors import InputError
from quantkit.base.units import format_size
from quantkit.data import Sample, Samples, collate
from quantkit.data.samples import DECODER_IDS
from quantkit.evaluation.memory import packed_bytes
from quantkit.execution.machine import resident_memory, return_free_memory

_TOGETHER = {"input_ids": 8}  # samples that are generated at once, by the model's first input; otherwise one


@dataclass(frozen=True, eq=False)
class _WithOwnOutputs:
    samples: Samples
    network: Architecture
    ops: Backend
    max_memory: int | None

    def __iter__(self) -> Iterator[Sample]:
        samples, count = iter(self.samples), _TOGETHER.get(self.network.traits.inputs[0], 1)
        while some := list(islice(samples, count)):
            missing = [sample for sample in some if DECODER_IDS not in sample.inputs]
            outputs = dict(zip(missing, self._generate(missing) if missing else [], strict=True))
            yield from (self._completed(sample, outputs[sample]) if sample in outputs else sample for sample in some)

    def _generate(self, samples: list[Sample]) -> list[np.ndarray]:
        if self.max_memory is None:
            return greedy_outputs(self.network, self.ops, collate([sample.inputs for sample in samples]))
        self._release()
        if (needed := resident_memory() + packed_bytes(self.network)) > self.max_memory:
            raise InputError(
                f"Generating the float model's output needs all of it in memory, about {format_size(needed)}, "
                f"and there is {format_size(self.max_memory)}. Raise --max-memory."
            )
        outputs = greedy_outputs(self.network, self.ops, collate([sample.inputs for sample in samples]))
        self._release()
        return outputs

    def _release(self) -> None:
        self.network.release()
        return_free_memory()

    def _completed(self, sample: Sample, ids: np.ndarray) -> Sample:
        """Tokens that the model is made to write are not scored."""
        assert self.network.traits.decoding is not None
        scored = np.arange(len(ids)) > min(len(self.network.traits.decoding.forced), len(ids) - 2)
        return replace(sample, inputs=sample.inputs | {DECODER_IDS: ids}, scored=scored)

    def estimated_count(self) -> int | None:
        return self.samples.estimated_count()

    def describe(self) -> dict[str, Any]:
        return self.samples.describe()


def with_own_outputs(samples: Samples, network: Architecture, ops: Backend, max_memory: int | None) -> Samples:
    """The samples, each with `decoder_input_ids` if `network` is an encoder-decoder that generates."""
    return _WithOwnOutputs(samples, network, ops, max_memory) if network.traits.decoding else samples
