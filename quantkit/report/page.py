"""The HTML report: one self-contained page, with no script and no network requests."""

from __future__ import annotations

import json
import re
from itertools import groupby

from quantkit.base.words import percent, visible
from quantkit.report import comparison, jobs, plots, text
from quantkit.report.text import Document
from quantkit.version import __version__

_THUMBNAIL = re.compile(r"data:image/(jpeg|png);base64,[A-Za-z0-9+/=]+")


def _tiles(report: Document) -> list[tuple[str, str, str]]:
    """The figures at the top of the page, each as a name, a value and a caption."""
    sizes = [text.figure("bytes", report[side]["bytes"]) for side in ("quantized", "float")]
    ratio = report["metrics"]["size_ratio"]["value"]
    leading = [(name, item) for name, item in report["metrics"].items() if name not in ("kl_p99", "size_ratio")][:3]
    return [
        ("size", sizes[0], f"{percent(ratio, 0)} of {sizes[1]}"),
        *((name, text.figure(name, item["value"]), text.interval(name, item)) for name, item in leading),
    ]


def _shaded(entry: Document) -> list[tuple[str, float | None, int]]:
    """Each token, its change, and how dark it is drawn, in percent."""
    most = max((change for _, change in entry["tokens"] if change is not None), default=0)
    return [
        (token, change, 100 if change is None else round(100 * max(change / most, 0) ** 0.75) if most > 0 else 0)
        for token, change in entry["tokens"]
    ]


def _input_text(entry: Document) -> str:
    """The input's text, or its file name with the parent folder, which often names the class."""
    return str(entry["input"]) if entry["kind"] == "text" else "/".join(re.split(r"[/\\]", entry["input"])[-2:])


def _differs(entry: Document) -> bool:
    """Whether the two predictions differ in more than their probability."""
    return len({re.sub(r" [\d.]+%$", "", entry.get(side, "")) for side in ("float", "quantized")}) > 1


def _thumbnail(entry: Document) -> str | None:
    return entry["thumbnail"] if _THUMBNAIL.fullmatch(entry.get("thumbnail") or "") else None


def _facts(section: Document) -> list[tuple[str, str]]:
    filled = {key: value for key, value in section.items() if value not in (None, [], {})}
    return [(key, v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)) for key, v in filled.items()]


def _variants(entries: list[Document], shown: Document) -> list[tuple[str, Document]]:
    """The reports of one job's variants on the data of `shown`, each with its label for the plot."""
    return [
        (entry["name"].removeprefix(entry["job"])[1:] or text.recipe_name(entry["report"]), entry["report"])
        for entry in entries
        if entry["report"] and (entry["report"]["task"], entry["report"]["data"]) == (shown["task"], shown["data"])
    ]


def render(document: Document) -> str:
    import jinja2
    from markupsafe import Markup

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("quantkit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else visible(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = {f.__name__[1:]: f for f in (_tiles, _shaded, _input_text, _differs, _thumbnail, _facts, _variants)}
    environment.globals |= {
        "text": text,
        "plots": plots,
        "jobs": jobs,
        "comparison": comparison,
        "percent": percent,
        "version": __version__,
        **helpers,
    }
    groups = [list(group) for _, group in groupby(jobs.entries(document), key=lambda entry: entry["job"])]
    template = environment.get_template(f"{jobs.kind_of(document)}.html")
    return template.render(document=document, groups=groups) + "\n"
