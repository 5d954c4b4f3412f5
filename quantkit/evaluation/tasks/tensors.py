"""Arbitrary output tensors, as from a user's own model: relative error, SQNR and cosine distance, for each output."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from quantkit.backends import Backend, on_host
from quantkit.base.errors import InputError, brief
from quantkit.base.words import percent
from quantkit.data import DataOptions, Inputs, Sample, Samples, open_samples
from quantkit.evaluation.accumulators import Accumulators, Count, Distribution, Mean, TopK
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.metrics import AGREEMENT, AMPLITUDE, CHANCE, Metric
from quantkit.evaluation.tasks import examples
from quantkit.evaluation.tasks.base import Outputs, Scores, Task
from quantkit.evaluation.tasks.vectors import COSINE_DISTANCE, SQNR_DB, cosine_distances, noise_and_signal, sqnr
from quantkit.evaluation.unit_errors import ErrorsByMetric, UnitErrors


class Tensors(Task):
    name = output_kind = "tensors"
    metrics: ClassVar[dict[str, Metric]] = {
        "relative_error": Metric("the norm of the outputs' error over their norm", AMPLITUDE, worst=1, skewed=True),
        "sqnr_db": SQNR_DB,
        "cosine_distance": COSINE_DISTANCE,
        "element_agreement": Metric("how often an integer output is the same", AGREEMENT, percent=True, worst=CHANCE),
    }
    option_names: ClassVar[tuple[str, ...]] = ("metric",)

    def samples(self, options: DataOptions) -> Samples:
        return open_samples(self.folder, self.traits, options, raw_labels=self.options.metric is not None)

    def score(self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs) -> Accumulators:
        outputs = self.by_sample(ops, samples, expected, actual)
        accumulated = self.metric_rows(
            samples, *([_own_outputs(outputs, at, side) for at in range(len(samples))] for side in (0, 1))
        )
        powers, distances, mismatches = [], [], []
        for name, pairs in outputs.items():
            if pairs[0][0].dtype.kind != "f":
                mismatches.append(np.array([(np.count_nonzero(a != b), max(a.size, 1)) for a, b in pairs]).T)
                accumulated[f"element_agreement {name}"] = Mean.of(
                    mismatches[-1][1] - mismatches[-1][0], mismatches[-1][1]
                )
                continue
            rows = [_as_rows(*pair) for pair in pairs]
            powers.append(np.concatenate([noise_and_signal(*row) for row in rows], axis=1))
            # An imported model's single number has no direction to compare.
            has_direction = np.array([row[0].size > 1 or not self.traits.outputs for row in rows])
            distances.append(has_direction * np.concatenate([cosine_distances(*row) for row in rows]))
            accumulated |= {
                f"noise_ratio {name}": Mean.of(*powers[-1]),
                f"cosine_distance {name}": Mean.of(distances[-1]),
                f"vectors {name}": Count(int(has_direction.sum())),
            }
        each: ErrorsByMetric = {"element_agreement": tuple(np.sum(mismatches, axis=0))} if mismatches else {}
        errors = np.max(
            [np.sqrt(noise / signal) for noise, signal in powers] or [np.divide(*m) for m in mismatches], axis=0
        )
        if powers:  # several outputs count alike, whatever their sizes
            power = tuple(powers[0]) if len(powers) == 1 else (np.mean([n / s for n, s in powers], axis=0), 1)
            each |= dict.fromkeys(("relative_error", "sqnr_db"), power) | {
                "cosine_distance": (np.mean(distances, axis=0), 1)
            }
        return accumulated | {
            "samples": Count(len(samples)),
            "units": UnitErrors.of(samples, each),
            "spread": Distribution.of(errors),
            "changed": TopK([examples.entry(sample, error) for sample, error in zip(samples, errors, strict=True)]),
        }

    def by_sample(
        self, ops: Backend, samples: Sequence[Sample], expected: Outputs, actual: Outputs
    ) -> dict[str, list[tuple[np.ndarray, np.ndarray]]]:
        """For each output, each sample's part of it from the float and from the quantized model."""
        if not self.traits.outputs:  # there is a row for each sample, or for each token
            ends = np.cumsum([len(np.atleast_1d(sample.inputs[self.traits.inputs[0]])) for sample in samples])
            before, after = (side.rows(ops, len(samples), ends[-1]) for side in (expected, actual))
            starts = np.arange(1, len(samples)) if len(before) == len(samples) else ends[:-1]
            return {"output": list(zip(np.split(before, starts), np.split(after, starts), strict=True))}
        found = {}
        for index, output in enumerate(self.traits.outputs):
            first, second = (
                [part for batch in side.tensors for part in output.by_sample(on_host(ops, batch[index]))]
                for side in (expected, actual)
            )
            if len(first) != len(samples):
                raise InputError(
                    f"The output {brief(output.name)} has {len(first):,} rows for {len(samples):,} inputs."
                )
            if [part.shape for part in first] != [part.shape for part in second]:
                raise InputError(
                    f"The output {brief(output.name)} differs in shape between the two models, so it cannot be "
                    "compared. If its size depends on its values, as after non-maximum suppression, export the model "
                    "without that step."
                )
            found[output.name] = list(zip(first, second, strict=True))
        return found

    def summarize(self, accumulated: Accumulators) -> Scores:
        """Each metric is that of the output where it is worst."""
        outputs = {
            name: _metrics(accumulated, name) for name in [each.name for each in self.traits.outputs] or ["output"]
        }
        worst = {}
        for metric, definition in Tensors.metrics.items():
            if values := {name: found[metric].value for name, found in outputs.items() if metric in found}:
                worst[metric] = list(values)[np.argmax(definition.direction * np.array([*values.values()]))]
        metrics = {metric: outputs[name][metric] for metric, name in worst.items()}
        if "relative_error" not in metrics:
            sentence = f"gives the float model's outputs {percent(metrics['element_agreement'].value)} of the time"
        elif len(outputs) == 1:
            sentence = f"moves the float model's outputs by {metrics['relative_error'].value:.2%} of their size"
        else:
            most = f"{metrics['relative_error'].value:.2%} of their size, the most in {brief(worst['relative_error'])}"
            sentence = f"moves the float model's outputs by up to {most}"
        return Scores(
            samples=accumulated["samples"].value,
            original={},
            quantized={},
            metrics=metrics,
            sentence=sentence,
            spread={"metric": "relative_error", **accumulated["spread"].histogram()}
            if "relative_error" in metrics
            else {},
            changed=examples.with_thumbnails(accumulated["changed"], self.folder),
            outputs=outputs if len(outputs) > 1 else {},
        )

    def predict(self, inputs: Inputs, output: Any) -> dict[str, Any]:
        show = partial(np.array2string, precision=4, threshold=24)
        if isinstance(output, dict):
            return {"text": "\n".join(f"{name}: {show(values)}" for name, values in output.items()), "output": output}
        return {"text": show(np.asarray(output)), "output": output}


def _own_outputs(outputs: Mapping[str, list[tuple[np.ndarray, np.ndarray]]], sample: int, side: int) -> Any:
    """One model's output for one sample, or a dict of them if it has several."""
    found = {name: pairs[sample][side] for name, pairs in outputs.items()}
    return found if len(found) > 1 else np.squeeze(*found.values())


def _as_rows(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both as one row. An infinity that they share, such as a masked logit, is no error and no signal."""
    masked = np.isinf(expected) & (expected == actual)
    first, second = (np.where(masked, 0, x).astype(np.float64).reshape(1, -1) for x in (expected, actual))
    return first, second


def _metrics(accumulated: Accumulators, output: str) -> dict[str, Estimate]:
    if same := accumulated.get(f"element_agreement {output}"):
        return {"element_agreement": same.proportion()}
    noise = accumulated[f"noise_ratio {output}"]
    metrics = {"relative_error": noise.estimate().map(math.sqrt), "sqnr_db": sqnr(noise)}
    if accumulated[f"vectors {output}"].value:
        metrics["cosine_distance"] = accumulated[f"cosine_distance {output}"].estimate()
    return metrics
