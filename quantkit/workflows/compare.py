"""`quantkit compare`: several quantized models of one float model, on several data sets."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantkit.architectures.registry import Factory
from quantkit.backends import Backend
from quantkit.base import progress
from quantkit.base.errors import InputError, collecting_warnings
from quantkit.data import DataOptions, decoding_within
from quantkit.data.tasks.options import TaskOptions, split_options
from quantkit.evaluation import gate
from quantkit.evaluation.float_cache import FloatCache
from quantkit.evaluation.memory import memory_limit
from quantkit.evaluation.paired import Verdict, paired_verdicts
from quantkit.evaluation.result import SCHEMA_VERSION, json_ready
from quantkit.evaluation.tasks import TASKS, task_for
from quantkit.report import comparison, files
from quantkit.report.notebook import Report
from quantkit.workflows.cluster import connect_cluster
from quantkit.workflows.evaluate import apply_gate, known_names, measure, model_files, task_metric_names
from quantkit.workflows.model_pair import ModelPair, open_pair
from quantkit.workflows.options import ExecutionOptions, LoadOptions


@dataclass(frozen=True)
class Comparison:
    """What `quantkit.compare` returns. docs/reports.md describes `to_dict()`."""

    float_model: str
    reports: dict[str, dict[str, Report]]  # by data set, and then by model
    verdicts: dict[str, list[Verdict]]  # by data set

    @property
    def passed(self) -> bool:
        return all(report.passed for reports in self.reports.values() for report in reports.values())

    def to_dict(self) -> dict[str, Any]:
        data_sets = [
            {
                "name": name,
                "reports": [report.to_dict() for report in reports.values()],
                "verdicts": json_ready([vars(verdict) for verdict in self.verdicts[name]]),
            }
            for name, reports in self.reports.items()
        ]
        summary = " ".join(map(comparison.summary, data_sets))
        heading = {"schema_version": SCHEMA_VERSION, "passed": self.passed, "summary": summary}
        return heading | {"float_model": self.float_model, "data_sets": data_sets}


def compare(
    models: Iterable[str | Path],
    *,
    against: str | Path | None = None,
    data: Any = (),
    task: str | Sequence[str] | None = (),
    require: str | Iterable[str] = (),
    report: files.Paths = (),
    revision: str | None = None,
    config: str | Path | None = None,
    architecture: str | Factory | None = None,
    adapter: str | Path | None = None,
    backend: str | Backend = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
    max_memory: str | int | None = None,
    cluster: str | None = None,
    **data_options: Any,
) -> Comparison:
    """Measure each model against their float model, which runs once, and test which differences between them are real.

    `data` is a path or a list of them. `task` is one for all the data sets, or one for each. The other data and task
    flags are keywords too. A requirement is checked on each data set whose task has its metric.
    """
    (options, shared), paths = split_options("compare", data_options), files.report_paths(report)
    given, data_paths, tasks = _listed(models), _listed(data) or [None], _listed(task) or [None]
    if len(given) < 2:
        raise InputError("Give at least two models to compare. `quantkit eval` measures one.")
    if len(tasks) not in (1, len(data_paths)):
        raise InputError(f"Give --task once, or once for each --data: there are {len(tasks)} and {len(data_paths)}.")
    requirements = gate.parse_requirements(require, known_names(shared))
    execution = ExecutionOptions(backend, threads, max_memory, cluster, batch_size, cache=False)
    with decoding_within(memory_limit(max_memory)), connect_cluster(execution) as execution:
        first = replace(options, data=data_paths[0])
        pairs, opening = _open_pairs(
            given, against, LoadOptions(revision, config, architecture, adapter), threads, first
        )
        pair = next(iter(pairs.values()))
        tasks = [each or pair.original.network.traits.task for each in tasks] * (len(data_paths) // len(tasks))
        data_sets = dict(zip(_names(data_paths, tasks), _data_sets(data_paths, tasks, options, shared), strict=True))
        inputs = [*data_paths, options.labels, shared.shots_data]
        files.check_not_inputs(paths, [*inputs, *(file for each in pairs.values() for file in model_files(each))])
        metrics = {name: _check(pair, *each) for name, each in data_sets.items()}
        gate.check_metrics(requirements, dict.fromkeys(name for names in metrics.values() for name in names))
        reports: dict[str, dict[str, Report]] = {}
        for name, (options, chosen) in data_sets.items():
            own = [each for each in requirements if each.metric in metrics[name]]
            measured = _measure_all(pairs, name, options, chosen, execution)
            reports[name] = {
                model: apply_gate(replace(each, warnings=[*opening[model], *each.warnings]), own)
                for model, each in measured.items()
            }
    verdicts = {name: paired_verdicts(each) for name, each in reports.items()}
    result = Comparison(pair.original.checkpoint.location.name, reports, verdicts)
    files.write_reports(result.to_dict(), paths)
    return result


def _listed(given: Any) -> list[Any]:
    return [] if given is None else [given] if isinstance(given, str | os.PathLike) else list(given)


def _names(paths: Sequence[Any], details: Sequence[str]) -> list[str]:
    """The shortest way of naming each that tells all apart."""
    short = ["built-in sample" if path is None else Path(path).absolute().name for path in paths]
    nested = ["/".join(Path(path or "").absolute().parts[-2:]) for path in paths]
    for names in (short, nested, [str(path) for path in paths], list(map("{} ({})".format, short, details))):
        if len(set(names)) == len(names):
            return names
    raise InputError(f"{next(path for path in paths if paths.count(path) > 1)} is given twice.")


def _data_sets(
    paths: Sequence[Any], tasks: Sequence[str], options: DataOptions, shared: TaskOptions
) -> list[tuple[DataOptions, TaskOptions]]:
    """An option goes to the tasks that follow it. One that none follows goes to all, which refuse it."""
    followed = {name: TASKS[name].option_names if name in TASKS else () for name in tasks}
    known = {option for names in followed.values() for option in names}
    data_sets = []
    for path, name in zip(paths, tasks, strict=True):
        own = {key: value for key, value in shared.given().items() if key in followed[name] or key not in known}
        min_context = options.min_context * (name == "causal-lm" or "causal-lm" not in tasks)
        data_sets.append((replace(options, data=path, min_context=min_context), TaskOptions(name, **own)))
    return data_sets


def _open_pairs(
    models: Sequence[str | Path], against: Any, loading: LoadOptions, threads: int | None, data: DataOptions
) -> tuple[dict[str, ModelPair], dict[str, list[str]]]:
    """Each model's pair and warnings. By default the float model is the first that any of them names."""
    for model in models if against is None else ():
        with contextlib.suppress(InputError):
            against = open_pair(model, None, loading, threads, data).original.checkpoint.location
            loading = replace(loading, revision=None, adapter=None)
            break
    pairs, warnings = {}, {}
    for name, model in zip(_names(models, [""] * len(models)), models, strict=True):
        with collecting_warnings() as warnings[name]:
            pairs[name] = replace(open_pair(model, against, loading, threads, data), name=name)
    return pairs, warnings


def _check(pair: ModelPair, options: DataOptions, chosen: TaskOptions) -> list[str]:
    """Read a data set through, so that a fault in it shows before any model runs. Returns its task's metrics."""
    task = task_for(pair.original.network.traits, pair.folder, chosen)
    task.samples(options).describe()
    return task_metric_names(task, pair.original.network)


def _measure_all(
    pairs: dict[str, ModelPair], data_name: str, options: DataOptions, chosen: TaskOptions, execution: ExecutionOptions
) -> dict[str, Report]:
    """The float model's outputs wait on disk for the other models. A cluster's workers each use their own cache."""
    reports = {}
    with tempfile.TemporaryDirectory(prefix="quantkit-") as folder:
        cache = None if execution.cluster else FloatCache(Path(folder), shutil.disk_usage(folder).free // 2)
        for name, pair in pairs.items():
            progress.note(f"Measuring {name} on {data_name}.")
            with collecting_warnings() as warnings:
                report = measure(pair, options, replace(execution, cache=cache is None), False, chosen, cache)
            reports[name] = replace(report, warnings=warnings)
            for network in filter(None, (pair.original.network, pair.quantized_network)):
                network.release()
    if len({report.data["hash"] for report in reports.values()}) > 1:
        raise InputError(f"The models' tokenizers or preprocessors differ on {data_name}, so they cannot be compared.")
    return reports
