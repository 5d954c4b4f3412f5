"""Measure each model of models/ on real data, and write the table in docs/models.md. It needs the `peers` extra.

python scripts/validate_models.py DATA RESULTS

DATA holds wikitext2/test.txt, sst2/dev.tsv, stsb/test.csv, gsm8k/test.jsonl, xquad/validation.jsonl, images/test.csv
and speech/test.csv; the last two list their files in the first column. RESULTS keeps each model's figures, so that a
later run measures only what is missing.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import quantkit
from quantkit.architectures.build import build
from quantkit.checkpoint import open_checkpoint
from quantkit.workflows.jobs import read_jobs

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.public_models import largest_difference  # noqa: E402

PAGE = ROOT / "docs" / "models.md"
MARKS = ("<!-- The table is written by scripts/validate_models.py. -->", "<!-- End of the table. -->")

# For each task, in the table's order: the data's name, its file, and how it is read.
DATA: dict[str, tuple[str, str, dict[str, Any]]] = {
    "causal-lm": ("WikiText-2", "wikitext2/test.txt", {"limit": 8, "min_context": 256}),
    "seq2seq-lm": ("GSM8K", "gsm8k/test.jsonl", {"limit": 32}),
    "embeddings": ("STS-B", "stsb/test.csv", {"limit": 200}),
    "text-classification": ("SST-2", "sst2/dev.tsv", {}),
    "entailment": ("STS-B", "stsb/test.csv", {"limit": 200, "label_column": "none"}),
    "reranking": ("STS-B", "stsb/test.csv", {"limit": 200}),
    "token-classification": ("WikiText-2", "wikitext2/test.txt", {"limit": 32}),
    "question-answering": ("XQuAD", "xquad/validation.jsonl", {"limit": 200}),
    "masked-lm": ("SST-2", "sst2/dev.tsv", {"limit": 64}),
    "image-classification": ("ImageNet", "images/test.csv", {"limit": 100, "label_column": "none"}),
    "image embeddings": ("ImageNet", "images/test.csv", {"limit": 100, "label_column": "none"}),
    "zero-shot-image-classification": ("ImageNet", "images/test.csv", {"limit": 100, "label_column": "none"}),
    "speech-seq2seq": ("LibriVox", "speech/test.csv", {}),
    "speech-ctc": ("LibriVox", "speech/test.csv", {}),
}
FIGURES = {"perplexity": "{:.2f}", "accuracy": "{:.2%}", "spearman": "{:.4f}", "wer": "{:.1%}"}


def first_listed(table: Path) -> Path:
    return table.parent / table.read_text(encoding="utf-8").splitlines()[1].split(",")[0]


def task_of(model: Path) -> str:
    """Its key in DATA. No matrix is read for this."""
    traits = build(open_checkpoint(model)).network.traits
    if "entailment" in traits.labels:
        return "entailment"
    if traits.is_embedder and not traits.takes_text:
        return "image embeddings"
    return "reranking" if len(traits.labels) == 1 else traits.task


def measure(hub_id: str, data: Path, threads: int | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        small = quantkit.quantize(hub_id, Path(scratch, "int8"), threads=threads)
        task = task_of(small)
        _, file, options = DATA[task]
        report = quantkit.evaluate(small, data=data / file, threads=threads, **options).to_dict()
    media = (first_listed(data / DATA[name][1]) for name in ("image-classification", "speech-ctc"))
    return {"model": hub_id, "task": task, "difference": largest_difference(hub_id, *media), "report": report}


def row(result: dict[str, Any]) -> str:
    report = result["report"]
    original, quantized, metrics, data = (report[key] for key in ("float", "quantized", "metrics", "data"))
    error = next(name for name in ("kl", "cosine_distance", "relative_error") if name in metrics)
    figures = [
        f"{name} {form.format(original[name])} → {form.format(quantized[name])}"
        for name, form in FIGURES.items()
        if original.get(name) is not None
    ]
    cells = (
        result["model"],
        result["task"],
        f"{result['difference']:.0e}",
        f"{original['bytes'] / 1e6:.0f} → {quantized['bytes'] / 1e6:.0f}",
        f"{DATA[result['task']][0]}, {data['units']} {data['unit']}s",
        f"{error} {metrics[error]['value']:.2g}",
        f"{metrics['top1_agreement']['value']:.1%}" if "top1_agreement" in metrics else "",
        figures[0] if figures else "",
    )
    return f"| {' | '.join(cells)} |"


def table(results: list[dict[str, Any]]) -> str:
    ordered = sorted(results, key=lambda result: (list(DATA).index(result["task"]), result["model"].lower()))
    ran = sorted({"{backend} backend, {kernels} kernels".format(**each["report"]["environment"]) for each in results})
    heads = ("model", "task", "float difference", "MB", "data", "error", "same top-1", "float → int8")
    lines = [f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", *map(row, ordered)]
    return "\n".join([*lines, "", f"Measured on the {'; '.join(ran)}."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    results = []
    for hub_id in dict.fromkeys(str(run.model) for run in read_jobs(ROOT / "models")):
        saved = arguments.results / f"{hub_id.replace('/', '--')}.json"
        if not saved.is_file():
            saved.write_text(json.dumps(measure(hub_id, arguments.data, arguments.threads)), encoding="utf-8")
        results.append(json.loads(saved.read_text(encoding="utf-8")))
        print(row(results[-1]), flush=True)
    before, _, after = re.split("|".join(map(re.escape, MARKS)), PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(f"{before}{MARKS[0]}\n\n{table(results)}\n\n{MARKS[1]}{after}", encoding="utf-8")


if __name__ == "__main__":
    main()
