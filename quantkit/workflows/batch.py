"""`quantkit batch`: running many jobs, with one summary."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from quantkit.backends import get_backend
from quantkit.base import progress
from quantkit.base.errors import FAILED_REQUIREMENT, OTHER_FAILURE, explain
from quantkit.base.paths import user_path
from quantkit.data import decoding_within
from quantkit.evaluation.memory import memory_limit
from quantkit.evaluation.result import SCHEMA_VERSION
from quantkit.execution import Executor
from quantkit.execution.cluster import LostUnitError
from quantkit.report import files
from quantkit.report import jobs as job_text
from quantkit.report.notebook import Report
from quantkit.workflows.cluster import connect_cluster
from quantkit.workflows.evaluate import apply_gate
from quantkit.workflows.job_runs import JobRunner, Planner, RunPlan
from quantkit.workflows.jobs import JobRun, read_jobs
from quantkit.workflows.options import ExecutionOptions

Result = TypeVar("Result")


@dataclass(frozen=True)
class BatchReport:
    """What `quantkit.batch` returns. docs/reports.md describes `to_dict()`."""

    jobs: list[dict[str, Any]]

    @property
    def status(self) -> int:
        """The worst of the jobs' exit statuses."""
        return int(max(job["status"] for job in self.jobs))

    @property
    def passed(self) -> bool:
        return self.status == 0

    def to_dict(self) -> dict[str, Any]:
        verdict = {"passed": self.passed, "status": self.status, "summary": job_text.summary(self.jobs)}
        return {"schema_version": SCHEMA_VERSION, **verdict, "jobs": self.jobs}


@dataclass(frozen=True)
class _Failure:
    message: str
    status: int


def _catching(step: Callable[..., Result], *arguments: Any) -> Result | _Failure:
    """Call `step`, and return an exception as a `_Failure`, so that a failing job does not stop the others."""
    try:
        return step(*arguments)
    except Exception as error:
        message, status = explain(error)
        if "--debug" in message:  # --debug would show no traceback, since the batch goes on
            frame = traceback.extract_tb(error.__traceback__)[-1]
            message = f"{type(error).__name__}: {error} (a fault in quantkit, at {frame.filename}:{frame.lineno})"
        return _Failure(message, status)


def batch(
    jobs: str | Path | Iterable[str | Path],
    output: str | Path = "quantkit-batch",
    *,
    report: files.Paths = (),
    force: bool = False,
    keep_models: bool = True,
    backend: str = "auto",
    threads: int | None = None,
    max_memory: str | int | None = None,
    cache: bool = True,
    cluster: str | None = None,
) -> BatchReport:
    """Quantize, evaluate and gate each job in these files or folders. Results cached in `output` are reused."""
    runs, paths = read_jobs(jobs), files.report_paths(report)
    folder = user_path(output).absolute()
    files.report_paths(folder / runs[0].slug / "report.json")
    get_backend(backend, threads)
    execution = ExecutionOptions(backend, threads, max_memory, cluster, cache=cache)
    entries: dict[str, dict[str, Any]] = {}

    def record(run: JobRun, outcome: dict[str, Any] | _Failure) -> None:
        if isinstance(outcome, _Failure):
            outcome = {"status": outcome.status, "error": outcome.message}
        blank = {"status": 0, "error": None, "reused": False, "output": None, "report": None}
        entries[run.name] = entry = {"name": run.name, "job": run.job, "file": str(run.file), **blank, **outcome}
        detail = f": {entry['error']}" if entry["error"] else " (unchanged)" * entry["reused"]
        progress.note(f"[{len(entries)}/{len(runs)}] {run.name}: {job_text.outcome(entry)}{detail}")

    with connect_cluster(execution) as execution:
        # Each run is one unit of the cluster's work, and is not spread further.
        runner = JobRunner(replace(execution, cluster=None, executor=None), files.has_html(paths), keep_models, force)
        planner, waiting = Planner(folder, backend, threads), []
        with progress.track("Checking the jobs", len(runs)) as advance, decoding_within(memory_limit(max_memory)):
            for run in runs:
                plan = _catching(planner.plan, run, paths)
                if isinstance(plan, _Failure):
                    record(run, plan)
                elif cached := runner.cached_report(plan):
                    record(run, _catching(_gate_and_save, plan, cached, runner, True))
                else:
                    waiting.append(plan)
                advance(1)
        with progress.track("Running the jobs", len(waiting)) as advance:
            for plan, result in zip(waiting, _results(runner, waiting, execution.executor), strict=True):
                record(plan.run, _catching(_gate_and_save, plan, result, runner, False))
                advance(1)
    outcome = BatchReport([entries[run.name] for run in runs])
    files.write_reports(outcome.to_dict(), paths)
    return outcome


def _results(runner: JobRunner, plans: list[RunPlan], executor: Executor | None) -> Iterator[Report | _Failure]:
    if executor is None:
        for plan in plans:
            progress.note(f"Running {plan.run.name}.")
            yield _catching(runner, plan)
        return
    done = 0
    while done < len(plans):
        try:
            for result in executor.map(partial(_catching, runner), plans[done:]):
                done += 1
                yield result
        except LostUnitError as error:
            done += 1
            yield _Failure(str(error), OTHER_FAILURE)


def _gate_and_save(
    plan: RunPlan, measured: Report | _Failure, runner: JobRunner, reused: bool
) -> dict[str, Any] | _Failure:
    if isinstance(measured, _Failure):
        return measured
    report = apply_gate(measured, plan.run.require, plan.baseline, plan.run.tolerance)
    document = report.to_dict()
    files.write_reports(document, [plan.report])
    return {
        "status": 0 if report.passed else FAILED_REQUIREMENT,
        "reused": reused,
        "output": str(plan.model) if runner.keep_models else None,
        "report": document,
    }
