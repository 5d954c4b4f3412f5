"""Markdown, for a pull request or a job's summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from quantkit.base.words import visible, visible_line
from quantkit.report import comparison, jobs, text
from quantkit.report.text import Document

_MARKS = {"pass": "\u2705", "fail": "\u274c", "error": "\u26a0\ufe0f"}
_MAX_LAYERS = 20
_MAX_CHARACTERS = 60_000  # GitHub takes 65,536 in a comment
# A word that no Markdown dialect interprets as markup, a link, a mention or an emoji.
_PLAIN_WORD = re.compile(r"(?!.*www\.)[(\"']?(?:[-+]{0,2}[^\W_]+(?:[-_.,/'][^\W_]+)*%?)[)\"']?[.,;:?]?", re.IGNORECASE)
_MARKUP = re.compile(r"[][<>&\\`*~|$!#@:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
_PLAIN_CODE = r"[\w./:-][\w ./:,-]*(?<! )"


def code(value: str) -> str:
    """Format any text as inline code, so that it is displayed literally."""
    value = visible_line(value)
    if re.fullmatch(_PLAIN_CODE, value):
        return f"`{value}`"
    return f"<code>{_escaped(value)}</code>" if value else ""


def _escaped(value: str) -> str:
    return _MARKUP.sub(lambda match: _ENTITIES.get(match[0], f"&#{ord(match[0])};"), value)


def prose(sentence: str) -> str:
    """Escape a sentence that may quote a user's text. Any word that could be markup becomes inline code."""
    words = re.findall(rf"(?<!\S)`{_PLAIN_CODE}`[.,]?(?!\S)|\S+", visible(sentence))
    kept = re.compile(rf"`{_PLAIN_CODE}`[.,]?")
    joined = " ".join(
        word if _PLAIN_WORD.fullmatch(word) or kept.fullmatch(word) else _word_as_code(word) for word in words
    )
    return re.sub(r"^(\d+)([.)])(?!\S)", r"\1\\\2", joined)  # or it would start a list


def _word_as_code(word: str) -> str:
    """Format a word as inline code, leaving its trailing punctuation outside."""
    bare = word if word[0] in ".,;:" else word.rstrip(".,;:")
    return code(bare) + word[len(bare) :]


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    rule = [":--" if index < left else "--:" for index in range(len(columns))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, rule, *rows))


def _sections(report: Document) -> list[str]:
    sections = ["\n".join(f"- {prose(failure)}" for failure in text.failures(report)), prose(report["summary"])]
    if checks := report["gate"]["checks"]:
        rows = [
            (_MARKS["pass" if c["passed"] else "fail"], code(c["requirement"]), text.check_value(c), prose(c["reason"]))
            for c in checks
        ]
        sections.append(_table(("", "check", "measured", "note"), rows, left=4))
    sections += map(prose, text.baseline_notes(report))
    sections.append(_table(("", "float", "quantized"), text.per_model_rows(report)))
    sections.append(_table(text.metric_columns(report), [(code(n), *rest) for n, *rest in text.metric_rows(report)]))
    if text.measured(report):
        sections.append(f"Measured on {prose(text.scope(report))}. {prose(text.ran_on(report))}")
    else:
        layers = text.layer_rows(report)
        sections.append(_table(text.LAYER_COLUMNS, [(code(n), *rest) for n, *rest in layers[:_MAX_LAYERS]], left=2))
        if len(layers) > _MAX_LAYERS:
            sections.append(f"These are the worst {_MAX_LAYERS} of {len(layers):,} layers.")
    return sections + [f"> Warning: {prose(warning)}" for warning in report["warnings"]]


def figures(report: Document) -> str:
    """A report without its heading."""
    return "\n\n".join(filter(None, _sections(report)))


def _evaluation(report: Document) -> list[str]:
    gate = report["gate"]
    mark = _MARKS["pass" if gate["passed"] else "fail"] + " " if gate["checks"] else ""
    return [f"### {mark}{code(report['model'])}: {text.verdict(report).lower()}", *_sections(report)]


def _batch(batch: Document) -> list[str]:
    entries = batch["jobs"]
    rows = [
        (code(name), f"{_MARKS[result.lower()]} {result.lower()}", *rest)
        for name, result, *rest in map(jobs.row, entries)
    ]
    faults = [f"- {code(entry['name'])}: {prose(fault)}" for entry in entries for fault in jobs.faults(entry)]
    sections = [
        f"### {_MARKS['pass' if batch['passed'] else 'fail']} {batch['summary']}",
        "\n".join(faults),
        _table(jobs.COLUMNS, rows, left=3),
    ]
    return _with_details(sections, entries)


def _comparison(document: Document) -> list[str]:
    entries, (titles, rows) = jobs.entries(document), comparison.table(document)
    faults = [f"- {code(entry['name'])}: {prose(fault)}" for entry in entries for fault in jobs.faults(entry)]
    sections = [
        f"### {(_MARKS['fail'] + ' ') * bool(faults)}{code(document['float_model'])}: a comparison",
        "\n".join(faults),
        prose(document["summary"]),
        _table(list(map(code, titles)), [(number, code(name), *rest) for number, name, *rest in rows], left=2),
        comparison.LEGEND,
    ]
    return _with_details(sections, entries)


def _with_details(sections: list[str], entries: list[Document]) -> list[str]:
    room = _MAX_CHARACTERS - sum(map(len, sections))
    for entry in sorted((entry for entry in entries if entry["report"]), key=lambda entry: -entry["status"]):
        title = f"<details><summary><code>{_escaped(visible(entry['name']))}</code></summary>"
        details = "\n\n".join(filter(None, [title, *_sections(entry["report"]), "</details>"]))
        if (room := room - len(details)) < 0:
            return [*sections, "The other jobs' details are left out, to fit in a comment."]
        sections.append(details)
    return sections


def render(document: Document) -> str:
    layout = {"batch": _batch, "comparison": _comparison, "evaluation": _evaluation}[jobs.kind_of(document)]
    return "\n\n".join(filter(None, layout(document))) + "\n"
