"""The evaluation loop: batch the samples, run both models, and merge the task's accumulators.

Batches depend only on the data and the settings, and merge in order, so threads and workers do not change the result.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice

from quantkit import nn
from quantkit.backends import Backend, Tensor, get_backend
from quantkit.base import progress
from quantkit.base.errors import InputError, check_count
from quantkit.data import Sample
from quantkit.data.samples import DECODER_IDS, is_text
from quantkit.evaluation.accumulators import Accumulators, Count
from quantkit.evaluation.routing import routing_change
from quantkit.evaluation.runners import Runner
from quantkit.evaluation.tasks.base import Outputs, Task
from quantkit.execution import Executor, Inline, merge_into
from quantkit.quant.arrays import namespace

# Default batch sizes: large enough for full speed, and small enough to stay in the caches.
BATCH_TOKENS = {"cpu": 512, "cuda": 8192}
BATCH_VALUES = {"cpu": 600_000, "cuda": 10_000_000}  # for images and audio

BatchGroup = list[list[Sample]]  # batches that run together, so that streamed weights are read once for all


def sample_size(sample: Sample) -> int:
    """The number of tokens in a sample, or of values in its first input."""
    firsts = sum(next(iter(inputs.values())).size for inputs in sample.all_inputs) - sample.shared * len(sample.more)
    return firsts + (sample.inputs[DECODER_IDS].size if DECODER_IDS in sample.inputs and is_text(sample.inputs) else 0)


def batched(
    samples: Iterable[Sample], batch_size: int | None, device: str, max_batch: int | None = None
) -> Iterator[list[Sample]]:
    """Batches of `batch_size` samples, or by default of a fixed amount of work. `max_batch` is the model's limit."""
    if batch_size is not None:
        check_count("--batch-size", batch_size)
    batch: list[Sample] = []
    filled = 0
    for sample in samples:
        capacity = (BATCH_TOKENS if "input_ids" in sample.inputs else BATCH_VALUES)[device]
        # Rows are capped too, since a row of few features has activations as wide as a token's.
        full = filled + sample_size(sample) > capacity or len(batch) == BATCH_TOKENS[device]
        if batch and (len(batch) == max_batch or (len(batch) == batch_size if batch_size else full)):
            yield batch
            batch, filled = [], 0
        batch.append(sample)
        filled += sample_size(sample)
    if batch:
        yield batch


@dataclass
class Clipping:
    """An observer that counts the activations that static scales clip."""

    clipped: Count = field(default_factory=Count)
    seen: Count = field(default_factory=Count)

    def __call__(self, layers: tuple[nn.Weighted, ...], x: Tensor) -> None:
        for plan in {layer.plan for layer in layers if layer.plan.activations == "static"}:
            values, scale = plan.on_inputs(x), plan.scale or 0.0
            low, high = (-128 - plan.zero_point, 127 - plan.zero_point) if plan.affine else (-127, 127)
            outside = (values < (low - 0.5) * scale) | (values > (high + 0.5) * scale)
            self.clipped.value += int(namespace(x).count_nonzero(outside))
            self.seen.value += values.size


@dataclass(frozen=True, eq=False)
class Scorer:
    """Runs both models on one group of batches and scores their outputs. It is pickled for cluster workers."""

    task: Task
    float_runner: Runner
    quantized_runner: Runner
    backend: str | Backend  # a name, if it is sent to a worker
    threads: int | None = None
    counts_clipping: bool = False  # an observer keeps the graph from reusing buffers, so only static scales get one
    counts_routing: bool = False  # both runners then give what a `RoutingRunner` does

    def __call__(
        self, group: BatchGroup, advance: Callable[[float], None] = lambda fraction: None
    ) -> list[Accumulators]:
        ops = get_backend(self.backend, self.threads)
        inputs = [self.task.requests(samples) for samples in group]
        flat = [batch for batches in inputs for batch in batches]
        clipping = Clipping()
        with nn.observe(clipping) if self.counts_clipping else nullcontext():
            runners, routing = (self.float_runner, self.quantized_runner), {}
            outputs = [runner.outputs(ops, flat, lambda fraction: advance(fraction / 2)) for runner in runners]
            if self.counts_routing:
                routing["routing_change"] = routing_change(flat, *([pair[1] for pair in side] for side in outputs))
                outputs = [[pair[0] for pair in side] for side in outputs]
            expected, actual = map(iter, outputs)
            results = [
                self.task.score(
                    ops,
                    samples,
                    Outputs(list(islice(expected, len(batches))), self.float_runner),
                    Outputs(list(islice(actual, len(batches))), self.quantized_runner),
                )
                for samples, batches in zip(group, inputs, strict=True)
            ]
        self.float_runner.release()
        self.quantized_runner.release()
        return [*results, {"clipped": clipping.clipped, "static_inputs": clipping.seen} | routing]


def compare(
    scorer: Scorer, groups: Iterable[BatchGroup], count: int | None = None, executor: Executor | None = None
) -> Accumulators:
    """Score every group and merge the accumulators. `count` estimates the number of samples, for the progress bar."""
    total: Accumulators = {}
    sizes: deque[int] = deque()
    reported = 0.0

    def counted() -> Iterator[BatchGroup]:
        for group in groups:
            sizes.append(sum(map(len, group)))
            yield group

    with progress.track("Evaluating", count) as advance:

        def advance_within_group(fraction: float) -> None:
            nonlocal reported
            reported += fraction * sizes[0]
            advance(fraction * sizes[0])

        local = executor is None or isinstance(executor, Inline)
        for results in (executor or Inline()).map(
            (lambda group: scorer(group, advance_within_group)) if local else scorer, counted()
        ):
            for accumulated in results:
                merge_into(total, accumulated)
            advance(sizes.popleft() - reported)
            reported = 0.0
    if total.keys() <= {"clipped", "static_inputs", "routing_change"}:
        raise InputError("The data leaves nothing to score. Give more of it, or lower --min-context.")
    return total
