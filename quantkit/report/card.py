"""An export's model card and Ollama Modelfile. Each ends in a checksum, so that an edited one is never replaced."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from quantkit.base.words import counted
from quantkit.checkpoint import Checkpoint
from quantkit.quant.recipe_file import to_toml
from quantkit.report import markdown
from quantkit.report.markdown import code
from quantkit.report.text import Document

_MEASURED = "\n## Accuracy\n"
_SEALS = {"card": "<!-- written by quantkit, {} -->\n", "modelfile": "# written by quantkit, {}\n"}
_RUNTIMES = {"gguf": "llama.cpp", "compressed-tensors": "vLLM", "onnx": "ONNX Runtime"}
_OLLAMA_PARAMETERS = {
    "temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repeat_penalty",
}  # fmt: skip


def _sealed(text: str, kind: str) -> str:
    return text + _SEALS[kind].format(xxhash.xxh32_hexdigest(text.encode(errors="backslashreplace")))


def unedited_text(file: Path) -> str | None:
    """A card's or Modelfile's text without its checksum, or None if quantkit did not write it as it is."""
    if not file.is_file():
        return None
    whole = file.read_text(encoding="utf-8", errors="replace")
    text = whole[: whole.rstrip("\n").rfind("\n") + 1]
    return text if any(_sealed(text, kind) == whole for kind in _SEALS) else None


def model_card(quantized: Checkpoint, format: str) -> str:
    assert quantized.record is not None
    record, notes = quantized.record, quantized.record.notes
    source = record.source.hub_id or quantized.location.name
    base = "/".join(source.split("/")[:2])
    relation = [f"base_model: {json.dumps(base)}", "base_model_relation: quantized"] if record.source.hub_id else []
    schemes = Counter(str(tensor.scheme) for tensor in quantized.tensors.values() if tensor.scheme)
    facts = {
        "Float model": code(source) + (f", revision {code(record.source.revision)}" if record.source.revision else ""),
        "Its content hash": code(record.source.hash),
        "Merged adapter": _adapter(notes.get("adapter")),
        "Quantized tensors": ", ".join(f"{count} {code(name)}" for name, count in schemes.most_common()),
        "Calibration data": _data(notes.get("calibration")) or "none",
        "Written by": code(str(notes.get("written_by"))),
    }
    recipe = to_toml(record.recipe).rstrip()
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", recipe)), default=0))
    sections = [
        "\n".join(["---", *relation, f"tags: [quantkit, {format}]", "---"]),
        f"# {code(source)}, {code(str(record.recipe.get('scheme') or next(iter(schemes), 'float')))}",
        f"Quantized for {_RUNTIMES[format]}. The float model's licence applies.",
        "\n".join(f"- {name}: {value}" for name, value in facts.items() if value),
        f"## Recipe\n\n{fence}toml\n{recipe}\n{fence}\n",
    ]
    return _sealed("\n\n".join(sections) + f"{_MEASURED}\n{_held_out(notes.get('held_out'))}\n\n", "card")


def with_figures(card: str, report: Document) -> str:
    """A card's `unedited_text`, with a report's figures in place of any that it had."""
    return _sealed(f"{card.rpartition(_MEASURED)[0]}{_MEASURED}\n{markdown.figures(report)}\n\n", "card")


def _adapter(noted: object) -> str | None:
    return (
        code(str(noted.get("hub_id") or Path(str(noted.get("path"))).parent.name)) if isinstance(noted, dict) else None
    )


def _data(noted: object) -> str | None:
    if not isinstance(noted, dict) or type(noted.get("units")) is not int:
        return None
    return f"{markdown.prose(counted(noted['units'], str(noted.get('unit'))))} of {code(str(noted.get('name')))}"


def _held_out(noted: object) -> str:
    advice = "`quantkit eval` with `--card` adds its figures here."
    if not isinstance(noted, dict) or not isinstance(noted.get("error"), float):
        return f"Not measured. {advice}"
    figure = f"{code(str(noted.get('metric')))} against the float model is {noted['error']:.3g}"
    return f"On {_data(noted.get('data'))} that calibration did not see, {figure}. {advice}"


def modelfile(gguf_name: str, metadata: Mapping[str, Any]) -> str:
    """Ollama finds the chat template and the stop tokens in the GGUF file."""
    settings = {name: metadata.get(f"general.sampling.{key}") for key, name in _OLLAMA_PARAMETERS.items()}
    lines = [f"PARAMETER {name} {value:g}" for name, value in settings.items() if value is not None]
    source = f"./{gguf_name}" if re.fullmatch(r"[\w.+-]+", gguf_name) else f'"./{gguf_name}"'
    return _sealed("\n".join([f"FROM {source}", *lines, ""]), "modelfile")
