"""Formats a batch's results as sentences and table rows. An evaluation or a comparison is treated as a batch too."""

from __future__ import annotations

from quantkit.base.words import counted
from quantkit.report import text
from quantkit.report.text import Document

COLUMNS = ("job", "result", "metric", "value", "95% interval", "size", "measured on")


def kind_of(document: Document) -> str:
    return "batch" if "jobs" in document else "comparison" if "data_sets" in document else "evaluation"


def entries(document: Document) -> list[Document]:
    if kind_of(document) == "batch":
        return list(document["jobs"])
    if kind_of(document) == "evaluation":
        return [_entry(document["model"], document)]
    pairs = ((each["name"], report) for each in document["data_sets"] for report in each["reports"])
    return [_entry(f"{report['model']} on {name}", report) for name, report in pairs]


def _entry(name: str, report: Document) -> Document:
    status = int(not report["gate"]["passed"])
    return {"name": name, "job": name, "status": status, "error": None, "reused": False, "report": report}


def outcome(entry: Document) -> str:
    return {0: "pass", 1: "fail"}.get(entry["status"], "error")


def row(entry: Document) -> tuple[str, ...]:
    report = entry["report"]
    if report is None:
        return (entry["name"], outcome(entry).upper(), "", "", "", "", "")
    name = text.main_error(report)
    estimate = report["metrics"][name]
    figures = (text.figure(name, estimate["value"]), text.interval(name, estimate))
    size = text.figure("bytes", report["quantized"]["bytes"])
    return (entry["name"], outcome(entry).upper(), name, *figures, size, _basis(report))


def _basis(report: Document) -> str:
    if not text.measured(report):
        return "accuracy not measured"
    data = report["data"]
    return counted(data["units"], "synthetic " * bool(data.get("smoke_test")) + data["unit"])


def faults(entry: Document) -> list[str]:
    """The reasons that a job did not pass."""
    if entry["report"] is None:
        return [entry["error"]]
    failed = [text.check_detail(check) for check in entry["report"]["gate"]["checks"] if not check["passed"]]
    return failed and failed + text.scheme_changes(entry["report"])


def summary(jobs: list[Document]) -> str:
    outcomes = [outcome(entry) for entry in jobs]
    words = {"pass": "passed", "fail": "failed", "error": "could not run"}
    counts = ", ".join(f"{outcomes.count(kind)} {word}" for kind, word in words.items() if kind in outcomes)
    reused = sum(entry["reused"] for entry in jobs)
    unchanged = f" Unchanged, so not measured again: {reused}." if reused else ""
    return f"{counted(len(jobs), 'job')}: {counts}.{unchanged}"
