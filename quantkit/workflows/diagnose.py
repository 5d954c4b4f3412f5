"""`quantkit diagnose`: per-layer sensitivity to quantization."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.cost import (
    Cost,
    count_rows,
    forward_cost,
    report_cost_and_check_disk,
    sensitivity_cost,
)
from quantkit.algorithms.calibration.sample_store import write_batches
from quantkit.algorithms.calibration.stages import error_metric
from quantkit.algorithms.folding import recorded_folds, unfolded
from quantkit.algorithms.matrix import Matrix
from quantkit.algorithms.search.layer_error import LayerError, WeightOnly, measure_layer_errors, merged_errors
from quantkit.algorithms.search.ranking import rank_by_sensitivity
from quantkit.algorithms.search.sensitivity import Replacements, measure_sensitivity
from quantkit.architectures.base import Architecture
from quantkit.architectures.build import LoadedModel
from quantkit.architectures.registry import Factory
from quantkit.backends import Backend
from quantkit.base import atomic
from quantkit.base.errors import InputError, collecting_warnings
from quantkit.checkpoint import Checkpoint
from quantkit.data import DataOptions
from quantkit.evaluation.result import SCHEMA_VERSION, json_ready
from quantkit.evaluation.weight_error import decibels
from quantkit.quant import Rotate
from quantkit.quant.roles import by_stack
from quantkit.quant.sources import WeightSource
from quantkit.workflows import calibration
from quantkit.workflows.advice import LayerDiagnosis, Suggestion, suggestions
from quantkit.workflows.calibration_data import read_samples
from quantkit.workflows.cluster import connect_cluster
from quantkit.workflows.evaluate import environment
from quantkit.workflows.model_pair import open_pair, with_recorded_data
from quantkit.workflows.options import ExecutionOptions, LoadOptions
from quantkit.workflows.outputs import find_quantized_model

_WEIGHT_ONLY_RERUNS = 12  # the layers that are measured again with float activations


@dataclass(frozen=True)
class Diagnosis:
    """What `quantkit.diagnose` returns. docs/schemes.md describes `to_dict()`."""

    model: str
    task: str
    measure: str  # the name of the error metric
    error: float  # of the whole model
    sum_of_layers: float  # near `error` where the layers' errors simply add up
    weights_share: float
    activations_share: float
    layers: list[LayerDiagnosis]  # the most sensitive first
    suggestions: list[Suggestion]
    data: dict[str, Any]
    environment: dict[str, Any]
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return dict(json_ready({"schema_version": SCHEMA_VERSION, **asdict(self)}))


def diagnose(
    model: str | Path | None = None,
    *,
    against: str | Path | None = None,
    revision: str | None = None,
    config: str | Path | None = None,
    architecture: str | Factory | None = None,
    adapter: str | Path | None = None,
    backend: str | Backend = "auto",
    threads: int | None = None,
    max_memory: str | int | None = None,
    cluster: str | None = None,
    **data_options: Any,
) -> Diagnosis:
    """Rank the layers by the error at the model's output when each alone is quantized.

    `data` and the other data flags are keywords too.
    """
    options, model = DataOptions.from_keywords("diagnose", data_options), find_quantized_model(model)
    loading = LoadOptions(revision, config, architecture, adapter)
    execution = ExecutionOptions(backend, threads, max_memory, cluster)
    with collecting_warnings() as warnings, contextlib.ExitStack() as stack:
        pair = open_pair(model, against, loading, threads)
        loaded, network, quantized = pair.original, pair.original.network, pair.checkpoint
        if quantized is None or quantized.record is None:
            raise InputError(f"{model}: quantized by another tool. `quantkit eval` can measure it, but not by layer.")
        options = with_recorded_data(pair, options)
        sources = _unfolded_weights(loaded, quantized)
        stacks = by_stack(loaded.tensors[name] for name in sources)
        units = {unit: {name: sources[name] for name in names} for unit, names in stacks.items()}
        execution = stack.enter_context(connect_cluster(execution))
        # Workers see the models' file system, and not this machine's temporary folder.
        scratch = atomic.workspace(Path(model).resolve()) if execution.executor else atomic.temporary_folder()
        context = calibration.calibration_context(loaded, stack.enter_context(scratch), execution)
        batch_count = calibration.sensitivity_batches(network)
        store = read_samples(loaded, options, context, batch_count, calibration=False)
        used = store.select(batch_count)
        tokens = None if options.window or options.min_context else calibration.sensitivity_tokens(network)
        batches = write_batches(used, context.folder / "sensitivity", tokens)
        report_cost_and_check_disk(_cost(network, [names[0] for names in stacks.values()], batches, context), context)
        variants, skipped = {name: [source] for name, source in sources.items()}, options.min_context
        layer_errors = merged_errors(measure_layer_errors(network, variants, batches, context), units)
        sensitivity = partial(measure_sensitivity, network, batch_files=batches, context=context, min_context=skipped)
        ranked = rank_by_sensitivity(network, [units[name] for name in layer_errors], batches, context, skipped)
        alone, is_measured, whole = (
            ranked[0].tolist(),
            dict(zip(layer_errors, ranked[1].tolist(), strict=True)),
            sensitivity([sources]).item(),
        )
        errors = dict(zip(layer_errors, alone, strict=True))
        from_weights, whole_from_weights = _weight_fractions(sensitivity, units, layer_errors, errors, whole)
    layers = [
        _layer(
            loaded,
            name,
            {member: quantized.tensors[member] for member in units[name]},
            layer_errors[name],
            errors[name],
            share,
            from_weights[name],
            is_measured[name],
        )
        for name, share in zip(errors, _shares(alone), strict=True)
    ]
    layers.sort(key=lambda layer: -layer.share)
    return Diagnosis(
        model=pair.name,
        task=network.traits.task,
        measure=error_metric(network),
        error=whole,
        sum_of_layers=sum(alone),
        weights_share=whole_from_weights,
        activations_share=1 - whole_from_weights,
        layers=layers,
        suggestions=suggestions(loaded, quantized, layers, options, loading),
        data=store.describe(used),
        environment=environment(context.backend),
        warnings=warnings,
    )


def _unfolded_weights(loaded: LoadedModel, quantized: Checkpoint) -> dict[str, WeightSource]:
    """Each quantized weight with any folded SmoothQuant scales undone, so that it can run among float layers."""
    assert quantized.record is not None
    folds = recorded_folds(quantized.record.notes)
    return {
        name: unfolded(name, source, tensor.input_axis, folds)
        for name, tensor in loaded.tensors.items()
        if tensor.role != "other" and (source := quantized.tensors.get(name)) and source.scheme
    }


def _cost(network: Architecture, measured: Sequence[str], batches: list[Path], context: CalibrationContext) -> Cost:
    """The cost of measuring sensitivity, and of the weight-only reruns, which take half a pass each on average."""
    splitting = forward_cost(network, (2 + _WEIGHT_ONLY_RERUNS / 2) * count_rows(network, batches), context)
    return sensitivity_cost(network, dict.fromkeys(measured, 1), batches, context) + splitting


def _weight_fractions(
    sensitivity: Callable[[Sequence[Replacements]], np.ndarray],
    units: Mapping[str, Replacements],
    layer_errors: Mapping[str, LayerError],
    errors: Mapping[str, float],
    whole: float,
) -> tuple[dict[str, float], float]:
    """The fraction of each layer's error, and of the model's, that comes from weights rather than activations.

    The model and its most sensitive layers run again weight-only. For the others, it is taken at the layer's output.
    """
    fractions = {
        name: _fraction(layer_error.weights[0], layer_error.weights[0] + layer_error.activations[0])
        for name, layer_error in layer_errors.items()
    }
    with_activations = [name for name in errors if layer_errors[name].activations[0]]
    if not with_activations:
        return fractions, 1.0
    most_sensitive = sorted(with_activations, key=lambda name: -errors[name])[:_WEIGHT_ONLY_RERUNS]
    weight_only = {name: WeightOnly(source) for unit in units.values() for name, source in unit.items()}
    variants = [{name: weight_only[name] for name in units[unit]} for unit in most_sensitive]
    *alone, together = sensitivity([*variants, weight_only]).tolist()
    fractions |= {name: _fraction(error, errors[name]) for name, error in zip(most_sensitive, alone, strict=True)}
    return fractions, _fraction(together, whole)


def _fraction(part: float, whole: float) -> float:
    return float(min(max(part / whole, 0), 1)) if 0 < whole < math.inf and math.isfinite(part) else 1.0


def _shares(errors: list[float]) -> list[float]:
    """Each error's share of their sum. If some layers make the output overflow, they share all of it equally."""
    values = np.array(errors)
    values = np.maximum(values, 0) if np.isfinite(values).all() else 1.0 * ~np.isfinite(values)
    return list((values / (values.sum() or 1)).tolist())


def _layer(
    loaded: LoadedModel,
    name: str,
    sources: Mapping[str, WeightSource],
    layer_error: LayerError,
    error: float,
    share: float,
    from_weights: float,
    measured: bool,
) -> LayerDiagnosis:
    """`sources` is the layer's one weight, or the same projection of all its experts."""
    first, source = next(iter(sources.items()))
    tensor, plan = loaded.tensors[first], source.plan
    summaries = [Matrix(loaded.tensors[each], loaded.checkpoint.tensors[each]).summary() for each in sources]
    weights, activations = float(layer_error.weights[0]), float(layer_error.activations[0])
    quantizes_inputs = plan.activations != "float" and tensor.role != "embedding"
    rms = math.sqrt(np.mean([each.column_squares.sum() for each in summaries]) / math.prod(tensor.shape))
    return LayerDiagnosis(
        name=name,
        scheme=" and ".join(dict.fromkeys(str(each.scheme) for each in sources.values())),
        activations=plan.activations if quantizes_inputs else "float",
        transforms=["rotate" if isinstance(step, Rotate) else "smooth" for step in plan.transforms],
        bytes=sum(each.nbytes for each in sources.values()),
        error=error,
        share=share,
        weights_share=share * from_weights,
        activations_share=share * (1 - from_weights),
        weight_sqnr_db=decibels(layer_error.signal, weights),
        activation_sqnr_db=decibels(layer_error.signal, activations) if quantizes_inputs else None,
        weight_outlier=max(each.peak for each in summaries) / rms if rms else None,
        input_outlier=layer_error.outlier,
        measured=measured,
    )
