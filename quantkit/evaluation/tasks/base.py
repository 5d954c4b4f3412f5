"""The base class of evaluation tasks, and the records that a task receives and returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from quantkit.architectures import Architecture, Traits
from quantkit.backends import Backend, Tensor
from quantkit.base.errors import InputError
from quantkit.data import DataOptions, Inputs, Sample, Samples, collate, open_samples
from quantkit.data.samples import DECODER_IDS, is_text
from quantkit.data.tasks.options import DEFAULT_TASK, TaskOptions
from quantkit.evaluation.accumulators import Accumulators, Count, Reservoir
from quantkit.evaluation.float_cache import CachedRunner, FloatCache, code_digest
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.metrics import Metric
from quantkit.evaluation.runners import Runner

METRIC_ROWS = 20_000  # the most that `--metric` is measured on


@dataclass(frozen=True)
class Outputs:
    """One model's output for each batch of `Task.inputs`, before its head."""

    tensors: list[Tensor]
    runner: Runner

    def rows(self, ops: Backend, *counts: int) -> np.ndarray:
        """Apply the head and download the result as [rows, values]. The number of rows must be one of `counts`."""
        arrays = [ops.download(self.runner.logits(ops, tensor)) for tensor in self.tensors]
        if (found := sum(map(len, arrays))) not in counts:
            raise InputError(
                f"The model gives {found:,} rows for {counts[0]:,} inputs. Its `finish` must give one for each."
            )
        return np.concatenate([array.reshape(len(array), -1) for array in arrays]).astype(np.float64)


@dataclass(frozen=True)
class Scores:
    """A task's results, as they appear in the report."""

    samples: int  # the number of tokens or rows that were scored
    original: dict[str, float]  # the float model's own figures, such as its perplexity
    quantized: dict[str, float]
    metrics: dict[str, Estimate]  # the first is the main error, which reports lead with and plot
    sentence: str  # the summary, which follows the words "the quantized model"
    spread: dict[str, Any] = field(default_factory=dict)  # "metric", a positive error, and its histogram
    # The inputs that changed most. Each has "change", "kind" (text, image, audio or array) and "input" (the text, or a
    # name). It may have "float", "quantized" and "label" in words, "tokens" as [token, change]; a "thumbnail" URL;
    # "candidates" as [name, float probability, quantized probability]; and for two answers, "shared_characters".
    changed: list[dict[str, Any]] = field(default_factory=list)
    outputs: dict[str, dict[str, Estimate]] = field(default_factory=dict)  # each one's metrics, if there are several


@dataclass(frozen=True)
class Task:
    """Defines how a model is evaluated: which samples are read, what both models run, and which metrics result.

    `eval` reads `samples` and, for each batch of them, runs both models on `inputs` and calls `score`. It merges the
    accumulators and passes them to `summarize`. A task and its accumulators must be picklable, for cluster workers.
    """

    traits: Traits
    folder: Path  # holds the model's tokenizer or preprocessor
    options: TaskOptions = DEFAULT_TASK

    name: ClassVar[str]  # as in --task and in reports
    capability: ClassVar[str] = "forward"  # what it needs from a model, one of `Traits.capabilities`
    output_kind: ClassVar[str | None] = None  # if set, it accepts only models with this `Traits.task`
    unit: ClassVar[str | None] = None  # what reports call one sample; by default, the reader's word
    metrics: ClassVar[dict[str, Metric]]  # the comparisons of the two models that it can report
    figures: ClassVar[dict[str, Metric]] = {}  # the scores that it reports for each model, such as perplexity
    option_names: ClassVar[tuple[str, ...]] = ()  # the fields of `TaskOptions` that it follows
    # False if its `runner` runs a model several times for a batch. Each output is then a tuple of one host array.
    is_single_pass: ClassVar[bool] = True
    batch_size: ClassVar[int | None] = None  # its default; None is a fixed number of tokens or values

    @classmethod
    def create(cls, traits: Traits, folder: Path, options: TaskOptions) -> Task:
        return cls(traits, folder, options)

    @classmethod
    def accepts(cls, traits: Traits) -> bool:
        return cls.capability in traits.capabilities and cls.output_kind in (None, traits.task)

    def samples(self, options: DataOptions) -> Samples:
        """The data to evaluate on. By default it is read by the model's usual reader."""
        stream = open_samples(self.folder, self.traits, options)
        return replace(stream, unit=self.unit or stream.unit)

    def corpus(self, options: DataOptions) -> Iterator[Sample]:
        """Samples that run beside any choice of the others, and are no units themselves: the documents to search."""
        return iter(())

    def runner(self, model: Runner) -> Runner:
        """What gives `score` its outputs, from the runner of a model's forward pass."""
        return model

    def cached(self, runner: Runner, model: str, cache: FloatCache, parts: int | None = None) -> Runner:
        """The float model's runner behind a cache. `model` identifies its weights and config."""
        if self.is_single_pass:
            return CachedRunner(runner, model, cache, parts or len(self.traits.outputs))
        settings = (self.name, self.options.max_new_tokens, self.options.stop, self.options.shots, self.options.chat)
        return CachedRunner(runner, f"{model} {settings!a} {code_digest('evaluation', 'data')}", cache, 1)

    def held_bytes(self, network: Architecture, samples: Sequence[Sample]) -> int:
        """The memory that its runner holds for a batch, beyond a forward pass's."""
        return 0

    def requests(self, samples: Sequence[Sample]) -> list[Inputs]:
        """The batches that `runner` takes."""
        return self.inputs(samples)

    def inputs(self, samples: Sequence[Sample]) -> list[Inputs]:
        """The padded batches that both models run for these samples."""
        every = [inputs for sample in samples for inputs in sample.all_inputs]
        groups = (list(alike) for _, alike in groupby(every, _unpaddable_shapes))
        size = self.traits.max_batch or len(every)
        return [collate(alike[start : start + size]) for alike in groups for start in range(0, len(alike), size)]

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        """Compare the float model's outputs (`expected`) with the quantized model's (`actual`) on some samples.

        The result must include "units", a `UnitErrors`, which `--baseline` uses for its paired test.
        """
        raise NotImplementedError

    def summarize(self, accumulated: Accumulators) -> Scores:
        """Compute the metrics from the merged accumulators of all samples."""
        raise NotImplementedError

    def predict(self, inputs: Inputs, output: np.ndarray) -> dict[str, Any]:
        """One output as JSON values, with a readable "text". `quantkit run` calls this on a model's default task."""
        raise NotImplementedError

    def metric_rows(
        self,
        samples: Sequence[Sample],
        before: Iterable[Any],
        after: Iterable[Any],
        labels: Iterable[Any] | None = None,
    ) -> Accumulators:
        """What `--metric` is called with: each model's output for each sample, and by default the samples' labels."""
        if self.options.metric is None:
            return {}
        rows = zip([sample.label for sample in samples] if labels is None else labels, before, after, strict=True)
        entries = [(sample.key, row) for sample, row in zip(samples, rows, strict=True)]
        return {"metric_rows": Reservoir(entries, METRIC_ROWS), "metric_count": Count(len(samples))}

    def label_name(self, index: int) -> str:
        return self.traits.labels[index] if index < len(self.traits.labels) else f"class {index}"


def _unpaddable_shapes(inputs: Inputs) -> list[tuple[int, ...]]:
    return [] if is_text(inputs) else [array.shape for name, array in inputs.items() if name != DECODER_IDS]
