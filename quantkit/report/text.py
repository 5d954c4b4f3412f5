"""A report's figures as plain words and rows, which every rendering shares."""

from __future__ import annotations

from typing import Any

from quantkit.base.units import format_size

Document = dict[str, Any]

_SHARES = ("top1_agreement", "accuracy", "accuracy_delta", "neighbour_overlap", "wer", "wer_delta", "clipped_share")


def figure(name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    if name == "bytes":
        return format_size(value)
    if name in _SHARES:
        return f"{value:+.2%}" if name.endswith("_delta") else f"{value:.2%}"
    if isinstance(value, int):
        return f"{value:,}"
    if name.endswith("_db"):
        return f"{value:.1f} dB"
    if name in ("perplexity", "bits_per_weight") and value < 1e6:
        return f"{value:.2f}"
    return f"{value:.4f}" if 0.1 <= abs(value) < 1e6 else f"{value:.3g}"


def heading(report: Document) -> str:
    data = report["data"]
    units = f"{data['units']:,} {data['unit']}{'s' * (data['units'] != 1)}"
    scored = f", {report['samples']:,} scored predictions" if report["samples"] != data["units"] else ""
    return f"{report['model']} ({report['task']}) on {data['name']}: {units}{scored}"


def ran_on(report: Document) -> str:
    ran = report["environment"]
    threads = f"{ran['threads']} thread{'s' * (ran['threads'] != 1)}"
    return f"Ran {report['quantized']['arithmetic']}, on the {ran['backend']} backend ({ran['kernels']}, {threads})."


def side_rows(report: Document) -> list[tuple[str, str, str]]:
    return [
        (
            "size" if name == "bytes" else name.replace("_", " "),
            figure(name, report["float"][name]) if name in report["float"] else "",
            figure(name, value),
        )
        for name, value in report["quantized"].items()
        if not isinstance(value, str)
    ]


def interval(name: str, estimate: Document) -> str:
    if estimate["low"] is None or estimate["high"] is None:
        return "none"
    if estimate["low"] == estimate["high"] and estimate["reliable"]:
        return ""
    span = f"{figure(name, estimate['low'])} to {figure(name, estimate['high'])}"
    return span if estimate["reliable"] else f"(unreliable) {span}"


def metric_rows(report: Document) -> list[tuple[str, str, str]]:
    return [(name, figure(name, item["value"]), interval(name, item)) for name, item in report["metrics"].items()]


def layer_rows(report: Document) -> list[tuple[str, str, str, str]]:
    """The worst first."""
    layers = sorted(report["layers"], key=lambda layer: layer["weight_sqnr_db"] or 0)
    return [
        (layer["name"], layer["scheme"], figure("_db", layer["weight_sqnr_db"]), figure("", layer["max_error"]))
        for layer in layers
    ]


def check_line(check: Document) -> str:
    measured = "" if check["value"] is None else f": measured {check['value']:.6g}"
    reason = f" ({check['reason']})" if check["reason"] else ""
    return f"{'PASS' if check['passed'] else 'FAIL'} {check['requirement']}{measured}{reason}"
