"""`quantkit eval`: measure a saved quantized model against its float model, and apply the gate."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from quantkit import nn
from quantkit.architectures import Architecture
from quantkit.architectures.imported.runtime import runtime_package
from quantkit.architectures.registry import Factory
from quantkit.backends import Backend, get_backend
from quantkit.base import progress
from quantkit.base.atomic import LISTING
from quantkit.base.errors import InputError, collecting_warnings, warn
from quantkit.base.paths import user_path
from quantkit.base.words import percent
from quantkit.checkpoint import sidecars
from quantkit.data import DataOptions, decoding_within
from quantkit.data.tasks.options import DEFAULT_TASK, TaskOptions, split_options
from quantkit.evaluation import gate
from quantkit.evaluation.baseline import Baseline
from quantkit.evaluation.comparison import Scorer, batched, compare
from quantkit.evaluation.custom_metric import CustomMetric, with_custom_metric
from quantkit.evaluation.drift import block_drift
from quantkit.evaluation.float_cache import FloatCache
from quantkit.evaluation.gate import bound_warnings
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.memory import MemoryPlan, memory_limit, plan_memory, required_bytes
from quantkit.evaluation.own_outputs import with_own_outputs
from quantkit.evaluation.result import figure_names
from quantkit.evaluation.routing import ROUTING_METRICS, RoutingRunner, has_experts
from quantkit.evaluation.runners import NetworkRunner, at_precision
from quantkit.evaluation.tasks import TASKS, Task, task_for
from quantkit.evaluation.weight_error import Schemes, WeightError, decibels, weight_errors, weight_schemes
from quantkit.execution import Inline
from quantkit.execution.cluster import Cluster
from quantkit.report import files
from quantkit.report.notebook import Report
from quantkit.version import __version__
from quantkit.workflows import cards
from quantkit.workflows.cluster import connect_cluster
from quantkit.workflows.model_pair import ModelPair, open_pair, with_recorded_data
from quantkit.workflows.options import ExecutionOptions, LoadOptions
from quantkit.workflows.outputs import find_quantized_model

_MIN_TOKENS = 200
_DRIFT_BATCHES = 2  # the batches on which each block's output is compared


def evaluate(
    model: str | Path | None = None,
    *,
    against: str | Path | None = None,
    task: str | None = None,
    require: str | Iterable[str] | None = (),
    baseline: str | Path | Report | None = None,
    tolerance: float | str | None = None,
    report: files.Paths | None = (),
    revision: str | None = None,
    config: str | Path | None = None,
    architecture: str | Factory | None = None,
    adapter: str | Path | None = None,
    backend: str | Backend = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
    max_memory: str | int | None = None,
    cache: bool = True,
    float_precision: str = "f32",
    cluster: str | None = None,
    card: bool = False,
    **data_options: Any,
) -> Report:
    """Measure a quantized model's accuracy against its float model, and check `require` and `baseline`.

    `task` is by default the model's own. Each file in `report` is written in the format that its extension names.
    `data`, `limit`, `window` and the other data and task flags are keywords too.
    """
    options, chosen = split_options("evaluate", data_options | {"task": task})
    paths = files.report_paths(report or ())
    requirements = gate.parse_requirements(() if require is None else require, known_names(chosen))
    tolerance = gate.parse_tolerance(tolerance)
    # The cache's key does not cover the code of a user's own architecture.
    cache = cache and architecture is None
    execution = ExecutionOptions(backend, threads, max_memory, cluster, batch_size, cache, float_precision)
    export = user_path(find_quantized_model(model)) if card else None
    if export:
        cards.own_card(export)
    previous = None if baseline is None else Baseline.read(baseline)
    with (
        collecting_warnings() as warnings,
        decoding_within(memory_limit(max_memory)),
        connect_cluster(execution) as execution,
    ):
        pair = open_pair(model, against, LoadOptions(revision, config, architecture, adapter), threads, options)
        options = with_recorded_data(pair, options)
        files.check_not_inputs(paths, [baseline, options.data, options.labels, chosen.shots_data, *model_files(pair)])
        if pair.original.architecture or chosen != DEFAULT_TASK:  # a task is refused for a model that cannot be run
            scoring = task_for(pair.original.network.traits, pair.folder, chosen)
            gate.check_metrics(requirements, task_metric_names(scoring, pair.original.network))
            if previous or scoring.name != scoring.traits.task:  # Such a task is slow, so a bad row shows first.
                described = scoring.samples(options).describe()
            if previous:
                previous.check_comparable(scoring.name, described)
        result = measure(pair, options, execution, files.has_html(paths), chosen)
    result = apply_gate(replace(result, warnings=warnings), requirements, previous, tolerance)
    files.write_reports(result.to_dict(), paths)
    if export:
        cards.add_figures(export, result.to_dict())
    return result


def apply_gate(
    report: Report,
    requirements: Sequence[gate.Requirement],
    baseline: Baseline | None = None,
    tolerance: float | None = None,
) -> Report:
    """Return the report with a check for each requirement, and for regressions against the baseline."""
    estimates, units, unit = report.estimates(), report.data.get("units", 0), report.data.get("unit", "sample")
    checks = gate.finite_checks(report.metrics) + [gate.judge(each, estimates, units, unit) for each in requirements]
    with collecting_warnings() as warnings:
        if baseline is None and tolerance is not None:
            warn("The tolerance is not used, as there is no baseline. It does not loosen a requirement.")
        regressions, baseline_summary = baseline.compare(report, tolerance) if baseline else ([], None)
    warnings = [*bound_warnings(requirements), *report.warnings, *warnings]
    return replace(report, checks=checks + regressions, baseline=baseline_summary, warnings=warnings)


def metric_names(*tasks: type[Task]) -> list[str]:
    """The metrics that a requirement may name for these tasks, or for any model if no task is given."""
    if not tasks:
        return [*metric_names(*TASKS.values()), *ROUTING_METRICS, "weight_sqnr_db"]
    names = (name for task in tasks for name in (*task.metrics, "size_ratio", *figure_names(task.figures)))
    return list(dict.fromkeys(names))


def known_names(options: TaskOptions, *tasks: type[Task]) -> list[str]:
    """`metric_names`, and those that `--metric` adds."""
    return [*metric_names(*tasks), *(metric.names if (metric := CustomMetric.of(options)) else ())]


def task_metric_names(task: Task, network: Architecture) -> list[str]:
    routing = ROUTING_METRICS if task.is_single_pass and has_experts(network) else {}
    return [*known_names(task.options, type(task)), *routing]


def measure(
    pair: ModelPair,
    options: DataOptions,
    execution: ExecutionOptions,
    by_layer: bool = False,
    chosen: TaskOptions = DEFAULT_TASK,
    float_cache: FloatCache | None = None,
) -> Report:
    """Run both models on the data, and report the metrics. `by_layer` adds per-layer errors, which takes longer.

    `float_cache` holds the outputs of this float model alone, and takes the place of the usual cache.
    """
    if pair.original.architecture is None:
        if options.data is not None:
            warn(f"{options.data}: not read, as the model cannot be run.")
        return _weight_error_report(pair)
    original = pair.original.network
    task = task_for(original.traits, pair.folder, chosen)
    samples = task.samples(options)
    if options.data is None:
        progress.note("No --data was given, so the built-in sample is used. Your own data tells you more.")
    networks = [original, *([pair.quantized_network] if pair.quantized_network else [])]
    ops = get_backend(execution.backend, execution.threads, required_bytes(networks, execution.batch_size, "cuda"))
    if task.is_single_pass:
        limit = None if execution.max_memory is None else memory_limit(execution.max_memory)
        samples = with_own_outputs(samples, original, ops, limit)
    batch_size = task.batch_size if execution.batch_size is None else execution.batch_size
    batches = batched(chain(samples, task.corpus(options)), batch_size, ops.device, original.traits.max_batch)
    leading, plan = list(islice(batches, _DRIFT_BATCHES)), MemoryPlan()
    if ops.device == "cpu":
        held = task.held_bytes(original, leading[0])
        plan = plan_memory(networks, execution.max_memory, execution.batch_size, leading[0], held)
    scorer = _scorer(pair, task, plan, ops, execution, float_cache)
    accumulated = compare(scorer, plan.groups(chain(leading, batches)), samples.estimated_count(), execution.executor)
    scores, data = with_custom_metric(task.summarize(accumulated), accumulated, chosen), samples.describe()
    routed = scorer.counts_routing

    sizes, quantized_sizes, size_ratio = _sizes(pair)
    if static_inputs := accumulated["static_inputs"].value:
        quantized_sizes |= {
            "clipped_values": accumulated["clipped"].value,
            "clipped_share": accumulated["clipped"].value / static_inputs,
        }
    if scores.samples < _MIN_TOKENS and "perplexity" in task.figures:
        warn(f"Only {scores.samples} tokens were scored, which is too few to rely on.")
    summary = f"At {percent(size_ratio.value, 0)} of the size, the quantized model {scores.sentence}."
    metrics = scores.metrics | {name: accumulated[name].estimate() for name in ROUTING_METRICS if routed}
    if routed:
        summary += f" {percent(metrics['routing_change'].value)} of the choices of an expert changed."
    summary = f"{summary} {pair.not_run}".rstrip()
    if gate.finite_checks(scores.metrics):
        summary = "A model's outputs hold NaN or infinite values, so the two cannot be compared."
    elif data.get("smoke_test"):
        summary = f"A smoke test on synthetic data, not a measure of accuracy. {summary}"
    run_environment = environment(ops) | {"float_precision": execution.float_precision}
    if isinstance(execution.executor, Cluster):
        run_environment["workers"] = execution.executor.size
    layers, blocks = [], []
    if by_layer and pair.quantized_network:
        inputs = [batch for group in leading for batch in task.inputs(group)]
        blocks = block_drift(original, pair.quantized_network, ops, inputs, plan.streamed)
        layers = [error.to_dict() for error in _weight_errors(pair)]
    return Report(
        model=pair.name,
        task=task.name,
        samples=scores.samples,
        summary=summary,
        original=sizes | scores.original,
        quantized=quantized_sizes | scores.quantized | {"arithmetic": pair.arithmetic},
        metrics=metrics | {"size_ratio": size_ratio},
        data=data,
        recipe=pair.recipe,
        environment=run_environment,
        spread=scores.spread,
        changed=scores.changed,
        layers=layers,
        blocks=blocks,
        outputs=scores.outputs,
        units=accumulated["units"].to_dict(),
        schemes=_schemes(pair),
    )


def _scorer(
    pair: ModelPair, task: Task, plan: MemoryPlan, ops: Backend, execution: ExecutionOptions, cache: FloatCache | None
) -> Scorer:
    original = pair.original.network
    quantized = pair.quantized_network or original
    float_runner = at_precision(task.runner(NetworkRunner(original, plan.streamed)), execution.float_precision, ops)
    quantized_runner = task.runner(pair.runner or NetworkRunner(quantized, plan.streamed))
    if routed := task.is_single_pass and has_experts(original) and pair.runner is None:
        float_runner, quantized_runner = RoutingRunner(float_runner), RoutingRunner(quantized_runner)
    if cache or (execution.cache and ops.device == "cpu"):
        key = "float" if cache else _float_cache_key(pair)
        float_runner = task.cached(float_runner, f"{key} {routed}", cache or FloatCache(), 2 if routed else None)
    local = execution.executor is None or isinstance(execution.executor, Inline)
    static = any(isinstance(m, nn.Weighted) and m.plan.activations == "static" for m in quantized.modules())
    counts_clipping = static and task.is_single_pass
    return Scorer(
        task, float_runner, quantized_runner, ops if local else ops.name, execution.threads, counts_clipping, routed
    )


def environment(ops: Backend | None = None) -> dict[str, Any]:
    run_environment = {"backend": ops.name, "kernels": ops.kernels, "threads": ops.threads} if ops else {}
    versions = {"quantkit": __version__, "numpy": np.__version__, "python": platform.python_version()}
    return {**run_environment, **versions, "platform": f"{platform.system()} {platform.machine()}"}


def _float_cache_key(pair: ModelPair) -> str:
    folder, graph = pair.original.folder, pair.original.checkpoint.graph
    imported = [xxhash.xxh3_128_hexdigest(graph), runtime_package().__version__] if graph else []
    return " ".join(
        [pair.content_hash, *imported, *(sidecars.checksum(folder / name) for name in sidecars.sidecars(folder))]
    )


def _sizes(pair: ModelPair) -> tuple[dict[str, Any], dict[str, Any], Estimate]:
    """The float model's size, the quantized model's size, and their ratio."""
    checkpoint = pair.original.checkpoint
    distinct = checkpoint.distinct_weight_count(pair.original.copies)
    return (
        {"bytes": checkpoint.nbytes, "bits_per_weight": checkpoint.bits_per_weight},
        {"bytes": pair.nbytes, "bits_per_weight": 8 * pair.nbytes / max(distinct, 1)},
        Estimate.exact(pair.nbytes / checkpoint.nbytes),
    )


def _schemes(pair: ModelPair) -> Schemes:
    return weight_schemes(pair.checkpoint.tensors) if pair.checkpoint else {}


def model_files(pair: ModelPair) -> Iterator[Path]:
    for checkpoint in filter(None, (pair.original.checkpoint, pair.checkpoint)):
        for folder in {pair.folder, checkpoint.location.weights.parent}:
            yield from (*checkpoint.files, *(folder / name for name in (LISTING, *sidecars.sidecars(folder))))


def _weight_errors(pair: ModelPair) -> list[WeightError]:
    """Each weight's quantization error, in the model's order. Empty if SmoothQuant scales were folded into weights."""
    if pair.checkpoint is None or any(part.get("fold") for part in (pair.recipe, *pair.recipe.get("rules", ()))):
        return []
    order = {name: index for index, name in enumerate(pair.original.tensors)}
    errors = weight_errors(pair.original.checkpoint, pair.checkpoint)
    return sorted(errors, key=lambda error: order.get(error.name, len(order)))


def _weight_error_report(pair: ModelPair) -> Report:
    """The report for a model that cannot be run, which has only its size and its weights' SQNR."""
    if not (errors := _weight_errors(pair)):
        raise InputError(f"{pair.name}: cannot be run, as {pair.original.why_unknown}. {pair.original.next_steps()}")
    overall = decibels(sum(error.signal for error in errors), sum(error.noise for error in errors))
    sizes, quantized_sizes, size_ratio = _sizes(pair)
    return Report(
        model=pair.name,
        task="weights",
        samples=0,
        summary=f"accuracy not measured: the model cannot be run, as {pair.original.why_unknown}. "
        + pair.original.next_steps(),
        original=sizes,
        quantized=quantized_sizes,
        metrics={"weight_sqnr_db": Estimate.exact(overall), "size_ratio": size_ratio},
        recipe=pair.recipe,
        environment=environment(),
        layers=[error.to_dict() for error in errors],
        schemes=_schemes(pair),
    )
