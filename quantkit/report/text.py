"""Formats a report's figures as sentences and table rows, for all output formats."""

from __future__ import annotations

from typing import Any

from quantkit.base.units import format_size
from quantkit.base.words import counted, percent, visible_line
from quantkit.evaluation.tasks import metric_named

Document = dict[str, Any]

_MAX_NAMES = 8


def description(name: str) -> str:
    return metric.description if (metric := metric_named(name)) else ""


def higher_is_better(name: str) -> bool:
    return (metric := metric_named(name)) is not None and metric.direction < 0


def figure(name: str, value: float | None) -> str:
    """Format a value of the metric or figure called `name`."""
    if value is None:
        return "n/a"
    if name.endswith("bytes"):
        return format_size(value)
    metric = metric_named(name.rpartition(".")[2])
    if (metric and metric.percent) or name == "clipped_share":
        return f"{value:+.2%}" if name.endswith("_delta") else percent(value, 2)
    if isinstance(value, int):
        return f"{value:,}"
    if name.endswith("_db"):
        return f"{value:.1f} dB"
    if name.endswith(("perplexity", "bits_per_weight")) and value < 1e6:
        return f"{value:.2f}"
    return f"{value:.4f}" if 0.1 <= abs(value) < 1e6 else f"{value:.3g}"


def measured(report: Document) -> bool:
    return bool(report["task"] != "weights")


def main_error(report: Document) -> str:
    """The metric that summarizes a report: the first that its task gave."""
    return str(next(iter(report["metrics"])))


def verdict(report: Document) -> str:
    checks = report["gate"]["checks"]
    failed = sum(not check["passed"] for check in checks)
    if failed:
        return f"Failed {failed} of {counted(len(checks), 'check')}"
    if not measured(report):
        return "Accuracy not measured"
    return f"Passed {len(checks)} of {counted(len(checks), 'check')}" if checks else "Measured, with no requirement set"


def scope(report: Document) -> str:
    """The name of the data, and how much of it was scored, skipped and truncated."""
    if not measured(report):
        return "the weights' error, as the model was not run"
    data = report["data"]
    scored = f", {counted(report['samples'], 'scored prediction')}" if report["samples"] != data["units"] else ""
    left_out = "".join(f", {data[key]:,} {key}" for key in ("skipped", "truncated") if data.get(key))
    return f"{'the ' * data['builtin']}{data['name']}: {counted(data['units'], data['unit'])}{scored}{left_out}"


def heading(report: Document) -> str:
    return f"{report['model']} ({report['task']}) on {scope(report)}"


def ran_on(report: Document) -> str:
    ran = report["environment"]
    threads = counted(ran["threads"], "thread")
    threads += f" on each of {counted(ran['workers'], 'worker')}" if "workers" in ran else ""
    arithmetic = report["quantized"]["arithmetic"] or "every matmul in float32"
    return f"Ran {arithmetic}, on the {ran['backend']} backend ({ran['kernels']}, {threads})."


def recipe_name(report: Document) -> str:
    """A short name for the recipe, such as "plain, int8" or "plain, mixed int8 and int4"."""
    types = sorted({scheme.split()[0] for scheme in report["schemes"]}, reverse=True)
    words = [report["recipe"].get("preset"), "mixed " * (len(types) > 1) + " and ".join(types)]
    return ", ".join(map(str, filter(None, words))) or "quantized"


def failures(report: Document) -> list[str]:
    """The sentences that lead a report whose gate failed: each failed check, and the layers that changed."""
    failed = [f"Failed: {check_detail(check)}." for check in report["gate"]["checks"] if not check["passed"]]
    return failed and failed + scheme_changes(report)


def scheme_changes(report: Document) -> list[str]:
    """A sentence for each change of scheme since the baseline. The change that affects the fewest layers is first."""
    groups: dict[tuple[str, str], list[str]] = {}
    for layer in report["baseline"]["changed_layers"] if report["baseline"] else ():
        groups.setdefault((layer["baseline"], layer["scheme"]), []).append(layer["name"])
    sentences = []
    for (before, after), names in sorted(groups.items(), key=lambda group: len(group[1])):
        more = f" and {len(names) - _MAX_NAMES:,} more" * (len(names) > _MAX_NAMES)
        named = ", ".join(names[:_MAX_NAMES]) + more
        sentences.append(f"Scheme differs from the baseline's in {named}: was {before}; is {after}.")
    return sentences


def baseline_notes(report: Document) -> list[str]:
    """Sentences on how the baseline was compared, and on changes of scheme unless `failures` lists them."""
    note = report["baseline"] and report["baseline"]["note"]
    return [*([note] if note else []), *(scheme_changes(report) if report["gate"]["passed"] else [])]


def per_model_rows(report: Document) -> list[tuple[str, str, str]]:
    """A table row for each per-model figure: its name, the float value and the quantized value."""
    return [
        (
            "size" if name == "bytes" else name.replace("_", " "),
            figure(name, report["float"][name]) if name in report["float"] else "",
            figure(name, value),
        )
        for name, value in report["quantized"].items()
        if isinstance(value, int | float | None)
    ]


def interval(name: str, estimate: Document) -> str:
    if estimate["low"] is None or estimate["high"] is None:
        return "none"
    if estimate["low"] == estimate["high"] and estimate["reliable"]:
        return ""
    span = f"{figure(name, estimate['low'])} to {figure(name, estimate['high'])}"
    return span if estimate["reliable"] else f"(unreliable) {span}"


def metric_columns(report: Document) -> tuple[str, ...]:
    return ("metric", "value", "95% interval", *(["baseline"] if report["baseline"] else []))


def metric_rows(report: Document) -> list[tuple[str, ...]]:
    def before(name: str) -> list[str]:
        return [figure(name, report["baseline"]["metrics"].get(name, {}).get("value"))] if report["baseline"] else []

    return [
        (name, figure(name, item["value"]), interval(name, item), *before(name))
        for name, item in report["metrics"].items()
    ] + [
        (
            f"{visible_line(output)}: {name}",
            figure(name, item["value"]),
            interval(name, item),
            *[""] * len(before(name)),
        )
        for output, metrics in report.get("outputs", {}).items()
        for name, item in metrics.items()
    ]


LAYER_COLUMNS = ("layer", "scheme", "weight SQNR", "largest error")


def layer_rows(report: Document) -> list[tuple[str, str, str, str]]:
    """A table row for each layer's weight error, the worst first."""
    layers = sorted(report["layers"], key=lambda layer: layer["weight_sqnr_db"] or 0)
    return [
        (layer["name"], layer["scheme"], figure("_db", layer["weight_sqnr_db"]), figure("", layer["max_error"]))
        for layer in layers
    ]


def check_value(check: Document) -> str:
    """A check's measured value, with enough digits to distinguish it from the threshold."""
    value, threshold = check["value"], check["threshold"]
    if value is None:
        return ""
    if check["metric"].endswith("bytes"):
        return f"{value:,.0f}"
    apart = (n for n in range(4, 17) if threshold is None or f"{value:.{n}g}" != f"{threshold:.{n}g}")
    return f"{value:.{next(apart, 6)}g}"


def check_detail(check: Document) -> str:
    value = "" if check["value"] is None else f": measured {check_value(check)}"
    return check["requirement"] + value + (f" ({check['reason']})" if check["reason"] else "")


def check_line(check: Document) -> str:
    return f"{'PASS' if check['passed'] else 'FAIL'} {check_detail(check)}"
