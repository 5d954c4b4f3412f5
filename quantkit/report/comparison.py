"""Formats a comparison of several models as sentences and table rows."""

from __future__ import annotations

import re

from quantkit.base.words import common_prefix_length
from quantkit.report import text
from quantkit.report.text import Document

LEGEND = "A model beats those whose numbers it lists: a paired t-test finds the difference real, at the 1% level."


def shown_metrics(data_set: Document) -> list[tuple[str, str | None]]:
    """The main error, the first score and any of `--metric`: each as its title, and the metric that is tested."""
    report = data_set["reports"][0]
    figures = [name for name in report["float"] if name not in ("bytes", "bits_per_weight")]
    figures = [name for index, name in enumerate(figures) if not index or not text.description(name)]
    tested = {verdict["metric"] for verdict in data_set["verdicts"]}
    changes = {
        name: next((each for each in (f"{name}_delta", f"{name}_ratio") if each in tested), None) for name in figures
    }
    main = text.main_error(report)
    return [(main, main if main in tested else None), *changes.items()]


def beaten(data_set: Document, model: str, metric: str | None) -> list[str]:
    found = (each for each in data_set["verdicts"] if each["metric"] == metric and each["significant"])
    return [each["worse"] for each in found if each["better"] == model]


def summary(data_set: Document) -> str:
    (metric, tested), *scores = shown_metrics(data_set)
    values = {report["model"]: report["metrics"][metric]["value"] for report in data_set["reports"]}
    if None in values.values():
        return f"On {data_set['name']}, a model's outputs hold NaN or infinite values."
    is_higher = text.higher_is_better(metric)
    best = (max if is_higher else min)(values, key=values.__getitem__)
    tied = [name for name in values if name != best and name not in beaten(data_set, best, tested)]
    lead = f"but this data cannot tell it from {' or '.join(tied)}" if tied else "and its lead is real"
    sentence = f"On {data_set['name']}, {best} has the {'highest' if is_higher else 'lowest'} {metric}, {lead}."
    for name, change in scores:
        if change and not any(beaten(data_set, model, change) for model in values):
            sentence += f" No difference in {name} is beyond the noise."
    return sentence


def cells(document: Document) -> list[list[tuple[str, str]]]:
    """The table's rows, the float model's first. Each cell is a text, and a note on which models that figure beats."""
    first = document["data_sets"][0]["reports"]
    numbers = {report["model"]: number for number, report in enumerate(first, 1)}
    rows = [[("", ""), ("float", ""), (text.figure("bytes", first[0]["float"]["bytes"]), "")]]
    rows += [
        [(str(number), ""), (report["model"], ""), (text.figure("bytes", report["quantized"]["bytes"]), "")]
        for number, report in enumerate(first, 1)
    ]
    for data_set in document["data_sets"]:
        for name, tested in shown_metrics(data_set):
            own = data_set["reports"][0]["float"]
            rows[0].append((text.figure(name, own[name]) if name in own else "", ""))
            for row, report in zip(rows[1:], data_set["reports"], strict=True):
                value = report["quantized"][name] if name in own else report["metrics"][name]["value"]
                others = ", ".join(
                    map(str, sorted(numbers[each] for each in beaten(data_set, report["model"], tested)))
                )
                row.append((text.figure(name, value), others and f"beats {others}"))
    return rows


def table(document: Document) -> tuple[list[str], list[list[str]]]:
    """The titles and the rows, as plain text."""
    titles = [f"{each['name']}: {name}" for each in document["data_sets"] for name, _ in shown_metrics(each)]
    rows = [[value + f" ({note})" * bool(note) for value, note in row] for row in cells(document)]
    return ["", "model", "size", *titles], rows


def labelled(data_set: Document) -> list[tuple[str, Document]]:
    """Each report with a short label for the plot: its number, and its name without the words that all start with."""
    names = [report["model"].removesuffix(".gguf") for report in data_set["reports"]]
    common = re.sub(r"[^-./ ]*$", "", names[0][: common_prefix_length(*names)])
    pairs = enumerate(zip(names, data_set["reports"], strict=True), 1)
    return [(f"{number}. {name.removeprefix(common)}", report) for number, (name, report) in pairs]
