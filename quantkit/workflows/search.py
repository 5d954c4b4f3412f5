"""`quantkit search`: the smallest model that meets requirements, or the most accurate one within a size."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.algorithms.calibration import memory, sample_store
from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.algorithms.calibration.cost import (
    Cost,
    calibration_cost,
    count_rows,
    forward_cost,
    report_cost_and_check_disk,
    sensitivity_cost,
)
from quantkit.algorithms.calibration.own_text import can_write
from quantkit.algorithms.calibration.sample_store import SampleStore, StoredSample
from quantkit.architectures.build import LoadedModel
from quantkit.architectures.registry import Factory
from quantkit.backends import Backend
from quantkit.base import atomic, progress
from quantkit.base.errors import InputError, brief, collecting_warnings, warn
from quantkit.base.units import format_size, parse_size
from quantkit.base.words import counted, plural
from quantkit.checkpoint import open_checkpoint
from quantkit.data import DataOptions
from quantkit.data.tasks.options import DEFAULT_TASK, split_options
from quantkit.evaluation import gate
from quantkit.evaluation.gate import Check, Requirement
from quantkit.evaluation.intervals import Estimate
from quantkit.evaluation.memory import required_bytes
from quantkit.evaluation.result import SCHEMA_VERSION, json_ready
from quantkit.evaluation.tasks import TASKS, Task, task_for
from quantkit.execution import Threads
from quantkit.quant.recipe import Settings
from quantkit.workflows import calibration
from quantkit.workflows.calibration_data import (
    BATCHES_FOR_HESSIANS,
    CalibrationData,
    own_windows_beside,
    read_samples,
    warn_if_too_little_data,
)
from quantkit.workflows.cluster import connect_cluster
from quantkit.workflows.evaluate import environment, known_names
from quantkit.workflows.options import ExecutionOptions, LoadOptions
from quantkit.workflows.outputs import choose_output, is_single_file, save_quantized
from quantkit.workflows.quantize import MAX_WRITER_THREADS, tracing_notes
from quantkit.workflows.search_candidates import (
    Assignment,
    list_candidates,
    measure_search_space,
    search_recipe,
    settings_by_tensor,
)
from quantkit.workflows.trials import Trial, Trials, run_trial

RECIPE_FILE = "recipe.toml"
_RECIPE_HEADING = "# Found by `quantkit search`. Give it to `quantkit quantize --recipe`.\n"
# The data's splits, in batches: calibration, tuning, confirmation, and a second confirmation in case the first fails.
_SPLIT_BATCHES = {"window": (BATCHES_FOR_HESSIANS, 4, 4, 4)}  # a window has hundreds of predictions, a row one
_DEFAULT_SPLIT_BATCHES = (BATCHES_FOR_HESSIANS, 16, 16, 16)
_MIN_SPLIT_FRACTION = 0.25  # with less than this fraction of those batches, there is a warning
_SENSITIVITY_FACTOR = 2  # sensitivity is measured on so many times the data that `diagnose` uses
_FRONTIER_POINTS = 4
_BISECTIONS = 7
_QUANTIZED_PASS = 1.0  # a trial's time over that of a float pass
_TRIAL_MEMORY = 1.5  # the memory of both models over that of the float one
MIN_SAMPLES = len(_DEFAULT_SPLIT_BATCHES)
_SIZE_METRICS = ("size_ratio", "bytes", "bits_per_weight")


@dataclass(frozen=True)
class SearchResult:
    """What `quantkit.search` returns. docs/schemes.md describes `to_dict()`."""

    output: Path
    recipe_file: Path
    bytes: int
    schemes: dict[str, float]  # the fraction of the weights in each scheme
    metrics: dict[str, Estimate]  # on the confirmation data; the first is the main error
    checks: list[Check]
    frontier: list[dict[str, Any]]  # on the tuning data
    data: dict[str, Any]
    recipe: dict[str, Any]
    environment: dict[str, Any]
    warnings: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        document = {"schema_version": SCHEMA_VERSION, **vars(self), "output": str(self.output)}
        document["recipe_file"] = str(self.recipe_file)
        document["metrics"] = {name: estimate.to_dict() for name, estimate in self.metrics.items()}
        document["gate"] = {"passed": self.passed, "checks": [check.to_dict() for check in document.pop("checks")]}
        return dict(json_ready(document))


def search(
    model: str | Path,
    output: str | Path | None = None,
    *,
    require: str | Iterable[str] = (),
    max_size: str | int | None = None,
    target: str | None = None,
    exclude: str | Iterable[str] = (),
    force: bool = False,
    revision: str | None = None,
    config: str | Path | None = None,
    architecture: str | Factory | None = None,
    adapter: str | Path | None = None,
    backend: str | Backend = "auto",
    threads: int | None = None,
    max_memory: str | int | None = None,
    cluster: str | None = None,
    **data_options: Any,
) -> SearchResult:
    """Find the best mixed-precision recipe within a budget, and write the model and its recipe.

    If the budget cannot be met, the result's `passed` is false. `data` and the other data and task flags
    are keywords too.
    """
    options, chosen = split_options("search", data_options)
    execution = ExecutionOptions(backend, threads, max_memory, cluster)
    texts = [require] if isinstance(require, str) else list(require)
    gate.parse_requirements(texts, known_names(chosen, *TASKS.values()))
    if max_size is not None:
        texts.append(f"bytes<={parse_size(max_size)}")
    if not texts:
        raise InputError('Give the search a budget: --require "kl<=0.005", --max-size 100MB, or both.')
    base = search_recipe(target, exclude)
    with collecting_warnings() as warnings, contextlib.ExitStack() as stack:
        loaded = LoadOptions(revision, config, architecture, adapter).load_float(
            model, options, max_memory=max_memory, for_onnx=target == "onnx"
        )
        path = choose_output(loaded.checkpoint, output or None, "mixed", force)
        recipe_file = path.with_suffix(".toml") if is_single_file(path) else path / RECIPE_FILE
        if is_single_file(path):
            atomic.check_output(recipe_file, [], force, _is_search_recipe)
        task = task_for(loaded.network.traits, loaded.folder, chosen)
        requirements = gate.parse_requirements(texts, known_names(chosen, type(task)))
        on_size = [item for item in requirements if item.metric.removeprefix("quantized.") in _SIZE_METRICS]
        on_accuracy = [item for item in requirements if item not in on_size]
        max_bytes, candidates = _largest_allowed(loaded, on_size), list_candidates(loaded, base)

        execution = stack.enter_context(connect_cluster(execution))
        folder = stack.enter_context(atomic.workspace(path.resolve()))
        context = calibration.calibration_context(loaded, folder, execution)
        labelled = chosen != DEFAULT_TASK or (options.data is not None and _needs_labels(task, on_accuracy, options))
        store = read_samples(loaded, options, context, BATCHES_FOR_HESSIANS, task=task if labelled else None)
        calibration_set, tuning, *held_out = _split(store)
        corpus = sample_store.store_more(task.corpus(options), folder / "corpus", math.inf, task.traits.max_batch)
        share = f"A search calibrates on {len(calibration_set)} of the {counted(len(store.samples), store.unit)}. "
        choices = settings_by_tensor(candidates)
        documents = sample_store.take_batches(sorted(corpus), BATCHES_FOR_HESSIANS)
        warn_if_too_little_data(loaded, choices, store, [*calibration_set, *documents], share)
        writes = can_write(loaded.network)
        added = own_windows_beside(loaded, calibration_set, base.own_text, options, context) if writes else documents
        data = CalibrationData(store, calibration_set, added, [], unwritten=writes)
        files = data.batch_files(context)
        subset = sample_store.take_batches(
            tuning, _SENSITIVITY_FACTOR * calibration.sensitivity_batches(loaded.network)
        )
        tokens = calibration.sensitivity_tokens(loaded.network)
        sensitivity_files = sample_store.write_batches(subset, context.folder / "sensitivity", tokens)
        cost = _cost(
            loaded, choices, files, sensitivity_files, [*corpus, *tuning], bool(on_accuracy), max_bytes, context
        )
        memory.check_limit("Calibrating", cost.memory, context.memory)
        report_cost_and_check_disk(cost, context)
        for samples in (tuning, *held_out) if on_accuracy else ():
            _check_measurable(on_accuracy, run_trial(loaded, None, samples, context, task, corpus), store)
        data = data.written(loaded, context)
        files, notes = data.batch_files(context), data.notes(context)
        space = measure_search_space(loaded, base, candidates, files, sensitivity_files, context, notes)
        trials = Trials(space, context, architecture, tuning, task, corpus)
        confirmed, confirmation = _choose(trials, on_accuracy, max_bytes, held_out)
        frontier = _frontier(trials, confirmed.assignment)

        recipe, quantized = space.recipe(confirmed.assignment), space.quantized
        text = _RECIPE_HEADING + recipe.to_toml()
        outputs = calibration.output_tensors(loaded, quantized, space.settings(confirmed.assignment))
        notes |= calibration.fold_notes(quantized) | tracing_notes(loaded, architecture)
        writers = execution.executor or Threads(min(context.backend.threads, MAX_WRITER_THREADS))
        save_quantized(loaded, path, outputs, recipe.to_dict(), notes, writers, {RECIPE_FILE: text}, force)
        if is_single_file(path):
            atomic.write_text(recipe_file, text)
    nbytes = open_checkpoint(path).nbytes
    sizes = _size_figures(loaded, nbytes)
    parts = {"calibration": calibration_set, "tuning": trials.tuning, "confirmation": confirmation}
    return SearchResult(
        output=path,
        recipe_file=recipe_file,
        bytes=nbytes,
        schemes=space.shares(confirmed.assignment),
        metrics=confirmed.metrics | {"size_ratio": sizes["size_ratio"]},
        checks=replace(confirmed, figures=confirmed.figures | sizes).checks(requirements, store.unit),
        frontier=[point | {"bytes": nbytes} if point["chosen"] else point for point in frontier],
        data={name: store.describe(samples) for name, samples in parts.items()},
        recipe=recipe.to_dict(),
        environment=environment(context.backend),
        warnings=warnings,
    )


def _is_search_recipe(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_RECIPE_HEADING)) == _RECIPE_HEADING.encode()


def _size_figures(loaded: LoadedModel, nbytes: int) -> dict[str, Estimate]:
    own = {"bytes": nbytes, "bits_per_weight": 8 * nbytes / loaded.checkpoint.distinct_weight_count(loaded.copies)}
    figures = {side + name: value for side in ("", "quantized.") for name, value in own.items()}
    figures["size_ratio"] = nbytes / loaded.checkpoint.nbytes
    return {name: Estimate.exact(value) for name, value in figures.items()}


def _largest_allowed(loaded: LoadedModel, requirements: Sequence[Requirement]) -> float:
    if lower_bound := next((item for item in requirements if ">" in item.comparison), None):
        raise InputError(f"{brief(lower_bound.text)}: a search takes an upper bound on size, and no lower one.")
    per_byte = _size_figures(loaded, 1)
    return min((item.threshold / per_byte[item.metric].value for item in requirements), default=math.inf)


def _needs_labels(task: Task, requirements: Sequence[Requirement], options: DataOptions) -> bool:
    """Whether the requirements or the flags ask for labels. If not, the data's labels are not read or checked."""
    names = {item.metric.rpartition(".")[2].removesuffix("_delta").removesuffix("_flips") for item in requirements}
    scored = not names.isdisjoint(("flips", *task.figures))
    return scored or options.label_column is not None or options.labels is not None


def _check_measurable(requirements: Sequence[Requirement], float_trial: Trial, store: SampleStore) -> None:
    """Refuse requirements that cannot be measured. `float_trial` is the float model against itself, on one split."""
    estimates, data = float_trial.figures | float_trial.metrics, store.options.data or "the built-in sample"
    part = f"the {counted(float_trial.units, store.unit)} that a search tests on"
    for item in requirements:
        if (estimate := estimates.get(item.metric)) is None:
            raise InputError(
                f"{brief(item.text)}: {data} gives no {item.metric} for this model, as {part} have no labels for it, "
                f"or are too few. Give labelled --data, or require one of {', '.join(float_trial.metrics)}."
            )
        if not math.isfinite(estimate.value):  # such as the SQNR of identical outputs
            continue
        if (value := getattr(estimate, item.bound)) is None:
            raise InputError(f"{brief(item.text)}: {item.metric} has no interval on {part}. Drop .{item.bound}.")
        if not item.holds(value):
            warn(f"{brief(item.text)}: even the float model does not meet this on {part}.")


def _cost(
    loaded: LoadedModel,
    choices: Mapping[str, Sequence[Settings]],
    files: list[Path],
    sensitivity_files: list[Path],
    tuning: list[StoredSample],
    bisects: bool,
    max_bytes: float,
    context: CalibrationContext,
) -> Cost:
    """The time, memory and disk that calibration, sensitivity and the trials will take."""
    network, counts = loaded.network, {name: len(candidates) for name, candidates in choices.items()}
    rows = count_rows(network, sample_store.write_batches(tuning, context.folder / "tuning"))
    # The float outputs of each split stay on disk. A requirement may need a model as large as the float one.
    parts = 3 if bisects else 2
    resident = memory.idle_bytes() + int(_TRIAL_MEMORY * required_bytes([network]))
    trials = Cost(
        memory=min(resident, context.memory or resident),
        scratch=parts * memory.state_bytes(network, rows),
        output=int(min(max_bytes, loaded.checkpoint.nbytes)),
    )
    passes = parts + _QUANTIZED_PASS * (_FRONTIER_POINTS + 1 + _BISECTIONS * bisects)
    trials += forward_cost(network, passes * rows, context)
    sensitivity = sensitivity_cost(network, counts, sensitivity_files, context)
    return calibration_cost(loaded, choices, files, context) + sensitivity + trials


def _split(store: SampleStore) -> list[list[StoredSample]]:
    """Split the samples into disjoint sets. With little data, or with --limit, the sets keep their proportions."""
    rest = list({sample.digest: sample for sample in store.samples}.values())
    sizes = _SPLIT_BATCHES.get(store.unit, _DEFAULT_SPLIT_BATCHES)
    if len(rest) < len(sizes):
        raise InputError(
            f"A search needs at least {len(sizes)} different {plural(store.unit)}, to calibrate, tune and confirm "
            f"apart, and there are {len(rest)}. Give more --data, a larger --limit or a smaller --window."
        )
    scale = sum(sample.batch_fraction for sample in rest) / sum(sizes)
    if scale < _MIN_SPLIT_FRACTION:
        warn(
            f"{len(rest)} {plural(store.unit)} are few to calibrate, tune and confirm on. "
            f"--data with {math.ceil(len(rest) * _MIN_SPLIT_FRACTION / scale):,} or more gives a surer result."
        )
    parts = []
    for index, size in enumerate(sizes):
        available = rest[: len(rest) - (len(sizes) - 1 - index)]
        parts.append(
            sample_store.take_batches(available, size * (min(scale, 1) if store.options.limit is None else scale))
        )
        rest = rest[len(parts[-1]) :]
    return parts


def _choose(
    trials: Trials, requirements: Sequence[Requirement], max_bytes: float, held_out: list[list[StoredSample]]
) -> tuple[Trial, list[StoredSample]]:
    """Choose an assignment on the tuning data. Returns its trial on held-out samples, and those samples."""
    front = trials.pareto_front(max_bytes) if requirements else [trials.space.best_within(max_bytes)]
    for samples in held_out:
        index = trials.smallest_passing(front, requirements)
        confirmed = trials.measure(front[index], samples)
        if confirmed.passes(requirements) or index == len(front) - 1 or samples is held_out[-1]:
            break
        size = format_size(trials.space.size(confirmed.assignment))
        progress.note(f"The model of {size} failed on held-out data, so the search goes on among larger ones.")
        trials.add_tuning_data(samples)
        front = front[index + 1 :]
    return confirmed, samples


def _frontier(trials: Trials, chosen: Assignment) -> list[dict[str, Any]]:
    """The size and metrics of each assignment tried, and of a few more that cover the whole range of sizes."""
    space = trials.space
    smallest = space.size(space.best_within(0))
    sizes, step = np.linspace(smallest, space.largest_quantized_size(), _FRONTIER_POINTS, retstep=True)
    trials.on_tuning_data(chosen)
    for size in sizes:
        if all(abs(space.size(assignment) - size) > step / 4 for assignment in trials.tried):
            trials.on_tuning_data(space.best_within(size))
    return [
        {
            "bytes": space.size(assignment),
            "metrics": {name: estimate.value for name, estimate in trials.tried[assignment].metrics.items()},
            "schemes": space.shares(assignment),
            "chosen": assignment == chosen,
        }
        for assignment in sorted(trials.tried, key=space.size)
    ]
