"""One run of a batch: validating it, and then quantizing and evaluating unless the results are cached.

Its folder holds `model/`, `report.json`, and `state.json`, which has the hashes of their inputs. Each is replaced
atomically, and the state last, so that a kill at any moment loses only the step that was under way.
"""

from __future__ import annotations

import contextlib
import json
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from quantkit.algorithms.registry import statistics_for
from quantkit.architectures.build import LoadedModel
from quantkit.base import atomic
from quantkit.base.documents import read_json_object
from quantkit.base.errors import InputError, collecting_warnings
from quantkit.checkpoint import open_checkpoint, sidecars
from quantkit.checkpoint.stored import stamp_of
from quantkit.data import DataOptions, decoding_within, open_samples
from quantkit.data.tasks.options import DEFAULT_TASK
from quantkit.evaluation import gate
from quantkit.evaluation.baseline import Baseline
from quantkit.evaluation.float_cache import code_digest
from quantkit.evaluation.memory import memory_limit
from quantkit.evaluation.tasks import task_for
from quantkit.execution import resolve_threads
from quantkit.report import card, files
from quantkit.report.notebook import Report
from quantkit.workflows import cards
from quantkit.workflows.cluster import numerics_fingerprint
from quantkit.workflows.evaluate import measure, task_metric_names
from quantkit.workflows.export import check_export_path, export_model
from quantkit.workflows.jobs import JobRun
from quantkit.workflows.model_pair import open_pair
from quantkit.workflows.options import ExecutionOptions
from quantkit.workflows.quantize import quantize
from quantkit.workflows.tensor_settings import choose_settings


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


@dataclass(frozen=True)
class RunPlan:
    """A validated run. Its cache keys hash all that the model and the metrics depend on, which excludes the gate."""

    run: JobRun
    folder: Path
    model_key: str
    report_key: str
    baseline: Baseline | None

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def previous(self) -> RunPlan | None:
        return replace(self, folder=self.folder.with_name(self.run.previous)) if self.run.previous else None

    @property
    def export(self) -> Path:
        return self.folder / ("model.gguf" if self.run.format == "gguf" else str(self.run.format))

    def export_stamps(self) -> list[list[int]]:
        """The size and time of each of the export's files."""
        files = [self.export, *sorted(self.export.rglob("*"))] if self.run.format else []
        return [list(stamp_of(file.stat())) for file in files if file.is_file()]

    @property
    def report(self) -> Path:
        return self.folder / "report.json"

    @property
    def state_file(self) -> Path:
        return self.folder / "state.json"

    def state(self) -> dict[str, Any]:
        """The contents of `state.json`, or an empty dict if it is missing or fails its checksum."""
        with contextlib.suppress(InputError):
            state = read_json_object(self.state_file)
            if state.pop("seal", None) == _digest(state):
                return state
        return {}

    def check_folder(self) -> None:
        """Refuse to replace a file of these names that something else wrote."""
        for path, mark in ((self.state_file, "seal"), (self.report, "schema_version")):
            try:
                document = read_json_object(path)
            except InputError:  # absent, or damaged
                continue
            if mark not in document and not self.state():
                raise InputError(f"{path}: not quantkit's own output, so it is kept. Choose another folder with -o.")

    def save(self, **state: Any) -> None:
        atomic.write_text(self.state_file, json.dumps(state | {"seal": _digest(state)}))

    def model_digest(self) -> str | None:
        """A hash of the quantized model in the folder, or None if it is missing or damaged."""
        with contextlib.suppress(InputError):
            checkpoint = open_checkpoint(self.model)
            checkpoint.verify()
            if checkpoint.record and not checkpoint.changed_sidecar():
                return _digest(checkpoint.checksums, checkpoint.record.recipe, checkpoint.record.files)
        return None


@dataclass
class Planner:
    """Validates runs and computes their cache keys. Consecutive runs of one float model open it once."""

    output: Path
    backend: str
    threads: int | None
    _opened: dict[tuple[object, ...], tuple[LoadedModel, str]] = field(default_factory=dict)

    def plan(self, run: JobRun, reports: list[Path]) -> RunPlan:
        """Check a run against its model and data before any work. `reports` are the batch's report files."""
        loaded, content = self._open(run)
        chosen = choose_settings(loaded, run.recipe)
        calibrates = any(statistics_for(loaded.tensors[name], settings) for name, settings in chosen.items())
        if (
            loaded.checkpoint.graph
            and not (calibrates or run.calibrate.data)
            and loaded.network.traits.takes_raw_tensors
        ):
            run = replace(run, calibrate=run.data)  # to trace it
        elif not (calibrates or loaded.checkpoint.graph):
            run = replace(run, calibrate=DataOptions())  # only the job's other variants calibrate
        task = None
        if loaded.architecture or run.task != DEFAULT_TASK:
            task = task_for(loaded.network.traits, loaded.folder, run.task)
            gate.check_metrics(run.require, task_metric_names(task, loaded.network))
        baseline = None if run.baseline is None else Baseline.read(run.baseline)
        # Reading the user's data in full validates and hashes it.
        is_read = run.data.data is not None or baseline is not None or run.task != DEFAULT_TASK
        data = task.samples(run.data).describe() if task and is_read else {}
        if baseline:
            baseline.check_comparable(task.name if task else "weights", data)
        calibration = _calibration_key(loaded, run.calibrate)
        model_key = _digest(
            code_digest(), numerics_fingerprint(self.backend), content, run.recipe.to_dict(), calibration
        )
        # The built-in data is part of the code, so its description adds nothing.
        report_key = _digest(
            model_key, run.name, run.format, repr(run.task), data if run.data.data else _options_key(run.data)
        )
        location = loaded.checkpoint.location
        named = location.adapter if location.adapter and run.loading.adapter is None else location
        revision = named.revision or run.loading.revision
        pinned = replace(run, loading=replace(run.loading, revision=revision))
        plan = RunPlan(pinned, self.output / run.slug, model_key, report_key, baseline)
        inputs = [
            run.baseline,
            run.data.data,
            run.data.labels,
            run.task.shots_data,
            run.calibrate.data,
            *loaded.checkpoint.files,
        ]
        inputs += [loaded.folder / name for name in sidecars.sidecars(loaded.folder)]
        files.check_not_inputs([plan.report, *reports], inputs)
        plan.check_folder()
        if run.format:
            check_export_path(loaded.checkpoint, run.format, plan.export, force=True)
        return plan

    def _open(self, run: JobRun) -> tuple[LoadedModel, str]:
        key = (run.model, run.loading, for_onnx := run.recipe.target == "onnx")
        if key not in self._opened:
            loaded = run.loading.load_float(
                run.model, run.calibrate if run.calibrate.data else run.data, for_onnx=for_onnx
            )
            checkpoint, location = loaded.checkpoint, loaded.checkpoint.location
            is_pinned = location.hub_id and location.adapter is None
            weights = location.revision if is_pinned else checkpoint.content_hash(resolve_threads(self.threads))
            checksums = {name: sidecars.checksum(loaded.folder / name) for name in sidecars.sidecars(location.folder)}
            graph = [xxhash.xxh3_128_hexdigest(checkpoint.graph)] if checkpoint.graph else []
            self._opened = {key: (loaded, _digest(weights, checksums, run.loading.architecture, *graph))}
        return self._opened[key]


def _options_key(options: DataOptions) -> dict[str, Any]:
    labels = options.labels
    return vars(options) | {"labels": sidecars.checksum(labels) if isinstance(labels, Path) else labels}


def _calibration_key(loaded: LoadedModel, options: DataOptions) -> dict[str, Any]:
    if loaded.architecture is None:
        return {}
    if options.data is None:
        return _options_key(options)
    return open_samples(loaded.folder, loaded.architecture.traits, options, calibration=True).describe()


def _remove(model: Path) -> None:
    if model.exists():
        with atomic.workspace(model) as scratch:  # moved first, so that a kill leaves no partial model
            model.rename(scratch / "unwanted")


@dataclass(frozen=True)
class JobRunner:
    """Quantizes and evaluates a planned run. On a cluster it is sent to the workers, where a run may be retried."""

    execution: ExecutionOptions
    by_layer: bool
    keep_models: bool
    force: bool

    def cached_report(self, plan: RunPlan) -> Report | None:
        """The report from an earlier batch, if nothing that it depends on has changed."""
        state = self._reusable_state(plan)
        if state.get("report_key") != plan.report_key or (self.by_layer and not state["by_layer"]):
            return None
        if plan.run.task.metric or plan.export_stamps() != state.get("export", []):  # The key has no user's code.
            return None
        if self.keep_models and plan.model_digest() != state["model"]:
            return None
        atomic.remove_stale_workspaces(plan.state_file.resolve())  # removes what a killed write left
        return Report.from_dict(state["report"])

    def __call__(self, plan: RunPlan) -> Report:
        run, state = plan.run, self._reusable_state(plan)
        if state.get("model_key") == plan.model_key and state["model"] == plan.model_digest():
            model_state = {key: state[key] for key in ("model_key", "model", "warnings")}
        else:
            if (warnings := self._copy_previous_model(plan)) is None:
                with collecting_warnings() as warnings:
                    self._quantize(plan)
            model_state = {"model_key": plan.model_key, "model": plan.model_digest(), "warnings": warnings}
            plan.save(**model_state)
        execution = replace(self.execution, cache=self.execution.cache and run.loading.architecture is None)
        with collecting_warnings() as warnings, decoding_within(memory_limit(execution.max_memory)):
            if run.format:
                self._export(plan)
            loading = run.loading if run.format else replace(run.loading, config=None)
            pair = open_pair(plan.export if run.format else plan.model, run.model, loading, execution.threads, run.data)
            report = measure(
                replace(pair, recipe=pair.recipe or run.recipe.to_dict()), run.data, execution, self.by_layer, run.task
            )
        report = replace(report, model=run.name, warnings=list(dict.fromkeys([*model_state["warnings"], *warnings])))
        if run.format and card.unedited_text(cards.card_path(plan.export)):
            cards.add_figures(plan.export, report.to_dict())
        del pair  # Windows cannot delete a memory-mapped file
        if not self.keep_models:
            for each in filter(None, (plan.previous, plan if run.is_last else None)):
                _remove(each.model)
        plan.save(
            **model_state,
            export=plan.export_stamps(),
            report_key=plan.report_key,
            by_layer=self.by_layer,
            report=report.to_dict(),
        )
        return report

    def _copy_previous_model(self, plan: RunPlan) -> list[str] | None:
        """Take the model from the variant's run on another data set. Returns its warnings, or None if there is none."""
        if plan.previous is None or plan.run.loading.architecture:
            return None
        state = plan.previous.state()
        if state.get("model_key") != plan.model_key or state["model"] != plan.previous.model_digest():
            return None
        plan.folder.mkdir(exist_ok=True)
        with atomic.workspace(plan.model) as scratch:
            shutil.copytree(plan.previous.model, scratch / "copy")
            if plan.model_digest():
                _remove(plan.model)
            if plan.model.exists():  # not a sound model of ours, so `quantize` decides whether to replace it
                return None
            (scratch / "copy").rename(plan.model)
        return list(state["warnings"])

    def _reusable_state(self, plan: RunPlan) -> dict[str, Any]:
        """The saved state, except with --force or a user's own architecture, whose code the cache keys do not cover."""
        return {} if self.force or plan.run.loading.architecture else plan.state()

    def _export(self, plan: RunPlan) -> None:
        run = plan.run
        is_traced = open_checkpoint(plan.model).graph is not None
        arrays = run.data.data if run.format == "onnx" and run.data.is_arrays and not is_traced else None
        options: dict[str, Any] = {"architecture": run.loading.architecture, "threads": self.execution.threads}
        export_model(plan.model, format=str(run.format), output=plan.export, force=True, data=arrays, **options)

    def _quantize(self, plan: RunPlan) -> None:
        run, execution = plan.run, self.execution
        quantize(
            run.model,
            plan.model,
            recipe=run.recipe,
            force=True,
            backend=execution.backend,
            threads=execution.threads,
            max_memory=execution.max_memory,
            **vars(run.loading),
            **vars(run.calibrate),
        )
