"""Lays out the HTML plots. Positions are percentages of the frame, so text keeps its size at any width."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from quantkit.report import text
from quantkit.report.text import Document

_MAX_TICKS = 6
_SUPERSCRIPT = str.maketrans("-0123456789", "\u207b\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079")
_LABEL_GAP = 9  # the height of a line of text


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]
    logarithmic: bool = False

    def at(self, value: float) -> float:
        scale = math.log10 if self.logarithmic else float
        value = min(max(value, self.low), self.high)
        return round(100 * (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low)), 3)


def linear_axis(most: float, unit: str = "") -> Axis:
    """An axis from zero, with ticks at multiples of 1, 2 or 5 times a power of ten."""
    most = most if most > 1e-12 else 1
    power = 10 ** math.floor(math.log10(most / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if most / (power * factor) < _MAX_TICKS - 1)
    count = math.ceil(most / step)
    return Axis(0, count * step, [(n * step, f"{n * step:g}{unit}") for n in range(count + 1)])


def log_axis(least: float, most: float) -> Axis:
    first = math.floor(math.log10(least) + 1e-9)
    last = max(math.ceil(math.log10(most) - 1e-9), first + 1)
    powers = range(last, first - 1, -math.ceil((last - first + 1) / _MAX_TICKS))
    ticks = [(10.0**n, f"{10.0**n:g}" if -2 <= n <= 3 else f"10{str(n).translate(_SUPERSCRIPT)}") for n in powers]
    return Axis(10.0**first, 10.0**last, ticks, logarithmic=True)


@dataclass(frozen=True)
class Bar:
    left: float
    width: float
    height: float
    title: str
    marked: bool = False


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    title: str
    label: str = ""
    label_at: tuple[float, float] = (0, 0)
    span: tuple[float, float] | None = None
    kind: str = ""


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    bars: list[Bar] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    joined: bool = False
    vertical_lines: list[tuple[float, str]] = field(default_factory=list)  # labelled lines at x positions
    horizontal_lines: list[tuple[float, str]] = field(default_factory=list)  # labelled lines at y positions


def percent_error(decibels: float) -> float:
    return float(100 * 10 ** (-decibels / 20))


def spread(report: Document) -> Plot | None:
    counts, edges = report["spread"].get("counts"), report["spread"].get("edges")
    if not counts:
        return None
    name, total = report["spread"]["metric"], sum(counts)
    x, y = log_axis(edges[0], edges[-1]), linear_axis(112 * max(counts) / total, "%")
    mean, tail = (report["metrics"].get(key, {}).get("value") for key in (name, f"{name}_p99"))
    bars = [
        Bar(x.at(low), x.at(high) - x.at(low), y.at(100 * count / total), f"{low:.2g} to {high:.2g}: {count:,}", marked)
        for low, high, count in zip(edges, edges[1:], counts, strict=False)
        for marked in [bool(tail and low >= tail)]
    ]
    return Plot(x, y, bars, vertical_lines=[(x.at(mean), f"mean {text.figure(name, mean)}")] if mean else [])


def _count_axis(count: int) -> Axis:
    ticks = [(value, label) for value, label in linear_axis(count).ticks if 1 < value <= count and value % 1 == 0]
    return Axis(0.5, count + 0.5, [(1, "1"), *ticks])


def layers(report: Document, marked: int) -> Plot | None:
    """A bar for each layer's weight error. The worst `marked` layers are highlighted."""
    found = [(layer["name"], percent_error(layer["weight_sqnr_db"] or 0)) for layer in report["layers"]]
    if not found:
        return None
    worst = {name for name, *_ in text.layer_rows(report)[:marked]}
    x, y = _count_axis(len(found)), linear_axis(max(error for _, error in found), "%")
    bars = [
        Bar(x.at(number - 0.5), 100 / len(found), y.at(error), f"{name}: {error:.3g}%", name in worst)
        for number, (name, error) in enumerate(found, 1)
    ]
    return Plot(x, y, bars)


def blocks(report: Document) -> Plot | None:
    found = [
        (item["block"], percent_error(item["sqnr_db"])) for item in report["blocks"] if item["sqnr_db"] is not None
    ]
    if not found:
        return None
    x, y = _count_axis(len(report["blocks"])), linear_axis(max(error for _, error in found), "%")
    points = [Point(x.at(number), y.at(error), f"after block {number}: {error:.3g}%") for number, error in found]
    return Plot(x, y, points=points, joined=True)


def sizes(named: Sequence[tuple[str, Document]]) -> Plot | None:
    """Size against the main error, for reports on one model and for their baselines."""
    if not named:
        return None
    first = named[0][1]
    metric, float_bytes = text.main_error(first), first["float"]["bytes"]
    runs = [(name, report, "" if report["gate"]["passed"] else "fail") for name, report in named]
    baselines = {repr(report["baseline"]): report["baseline"] for _, report in named if report["baseline"]}
    runs += [("baseline", baseline, "before") for baseline in baselines.values()]
    runs = [run for run in runs if run[1]["metrics"].get(metric, {}).get("value") is not None]
    if not runs:
        return None
    checks = (check for _, report in named for check in report["gate"]["checks"])
    limits = {
        c["threshold"]: c["requirement"] for c in checks if c["metric"] == metric and "baseline" not in c["requirement"]
    }
    figures = [run["metrics"][metric][key] for _, run, _ in runs for key in ("value", "high")]
    figures = [value for value in figures if value is not None]
    limits = {limit: label for limit, label in limits.items() if limit and 0 < limit < 1e3 * max(figures)}
    y = _error_axis([*figures, *limits])
    unit, scale = next((item for item in (("GB", 1e9), ("MB", 1e6)) if float_bytes >= item[1]), ("kB", 1e3))
    x = linear_axis(max(float_bytes, *(run["quantized"]["bytes"] for _, run, _ in runs)) / scale, f" {unit}")
    heights = [y.at(run["metrics"][metric]["value"]) for _, run, _ in runs]
    places = [x.at(run["quantized"]["bytes"] / scale) for _, run, _ in runs]
    points = []
    for (name, run, kind), place, height, label_y in zip(runs, places, heights, _label_heights(heights), strict=True):
        near = [other for other in places if abs(other - place) < _LABEL_GAP]
        label_x = min(near) - 4 if place > 55 else max(near) + 4
        estimate, size = run["metrics"][metric], run["quantized"]["bytes"]
        title = f"{name}: {text.figure('bytes', size)}, {metric} {text.figure(metric, estimate['value'])}"
        span = None if None in (estimate["low"], estimate["high"]) else (y.at(estimate["low"]), y.at(estimate["high"]))
        points.append(Point(place, height, title, name, (label_x, label_y), span, kind))
    vertical_lines = [(x.at(float_bytes / scale), f"float, {text.figure('bytes', float_bytes)}")]
    return Plot(
        x,
        y,
        points=points,
        vertical_lines=vertical_lines,
        horizontal_lines=[(y.at(at), label) for at, label in limits.items()],
    )


def _error_axis(figures: list[float]) -> Axis:
    least, most = min(figures), max(figures)
    return log_axis(least / 1.3, most * 1.3) if 0 < 10 * least < most else linear_axis(1.15 * most)


def _label_heights(heights: Iterable[float]) -> list[float]:
    """The heights of the points' labels, each raised so that it does not overlap the one below."""
    placed: dict[int, float] = {}
    floor = 4.0
    for index, height in sorted(enumerate(heights), key=lambda item: item[1]):
        placed[index] = max(height, floor)
        floor = placed[index] + _LABEL_GAP
    return [placed[index] for index in sorted(placed)]


def gauge(check: Document, report: Document) -> dict[str, float] | None:
    """The positions of a check's value, interval, threshold and passing range on a horizontal gauge."""
    estimate, threshold = report["metrics"].get(check["metric"]), check["threshold"]
    if (
        not estimate
        or threshold is None
        or None in (estimate["value"], estimate["low"], estimate["high"], check["value"])
    ):
        return None
    places = {"threshold": threshold, **{key: estimate[key] for key in ("low", "value", "high")}}
    least, most = min(places.values()), max(places.values())
    if check["value"] == threshold or not 0 < most - least < 1e100:
        return None
    axis = Axis(least - 0.2 * (most - least), most + 0.2 * (most - least), [])
    found = {key: axis.at(value) for key, value in places.items()}
    written = {"<": True, ">": False}.get(next((mark for mark in check["requirement"] if mark in "<>"), ""))
    below = (check["value"] < threshold) == check["passed"] if written is None else written
    return found | ({"start": 0, "end": found["threshold"]} if below else {"start": found["threshold"], "end": 100})
