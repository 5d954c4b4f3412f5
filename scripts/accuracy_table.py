"""Measure quantkit's presets beside ONNX Runtime and OpenVINO, and write the tables in docs/accuracy.md.

    python scripts/accuracy_table.py DATA WORK [--only "smollm2/*" ...]

DATA holds wikitext2/{calibration,test}.txt, sst2/{calibration,dev}.tsv and images/{calibration,test}.csv. WORK keeps
every model and figure, so a later run measures only what is missing. The peers need the `peers` extra.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks import encoder_peers
from benchmarks.harness import Table, measured, table_parser, write_table

import quantkit
from quantkit.data import DataOptions, Inputs, collate, open_samples
from quantkit.formats.onnx.runner import OnnxRunner
from quantkit.workflows.evaluate import measure
from quantkit.workflows.load import open_model
from quantkit.workflows.model_pair import open_pair
from quantkit.workflows.options import ExecutionOptions

PAGE = Path(__file__).resolve().parents[1] / "docs" / "accuracy.md"
PEER_CALIBRATION_ROWS = 32

Figures = dict[str, Any]  # "bytes", "error" and "top1"


@dataclass(frozen=True)
class Case:
    key: str
    title: str
    hub_id: str
    calibration: str
    test: str
    scoring: dict[str, Any]


_TEXT = ("wikitext2/calibration.txt", "wikitext2/test.txt", {"limit": 8, "min_context": 256})
_SENTENCES: tuple[str, str, dict[str, Any]] = ("sst2/calibration.tsv", "sst2/dev.tsv", {})
_IMAGES = ("images/calibration.csv", "images/test.csv", {"limit": 200})
LANGUAGE = Case("smollm2", "SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", *_TEXT)
ENCODERS = (
    Case("minilm", "all-MiniLM-L6-v2, 1 - cos", "sentence-transformers/all-MiniLM-L6-v2", *_SENTENCES),
    Case(
        "distilbert", "DistilBERT SST-2, KL", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", *_SENTENCES
    ),
    Case("vit", "ViT-B/16, KL", "google/vit-base-patch16-224", *_IMAGES),
    Case("resnet50", "ResNet-50, KL", "microsoft/resnet-50", *_IMAGES),
)
RECIPES: dict[str, dict[str, Any]] = {
    "plain": {},
    "fast": {"preset": "fast"},
    "accurate": {"preset": "accurate"},
    "best": {"preset": "best"},
    "static": {"preset": "fast", "activations": "static"},
    "search": {"max_size": "105MB"},
    "int4-accurate": {"preset": "accurate", "bits": 4},
    "int4-best": {"preset": "best", "bits": 4},
}
PRESETS = ("plain", "fast", "accurate", "best")
PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def figures_of(report: quantkit.Report) -> Figures:
    agreement = report.metrics.get("top1_agreement")
    error = next(iter(report.metrics.values())).value
    return {"bytes": report.quantized["bytes"], "error": error, "top1": agreement and agreement.value}


@dataclass(eq=False)
class OpenVinoRunner(OnnxRunner):
    """`path` is OpenVINO's own file. Its outputs are those of the ONNX file that it was made from."""

    def _run(self, inputs: Inputs) -> np.ndarray:
        import openvino

        if self._session is None:
            settings = {"INFERENCE_NUM_THREADS": self.threads, "INFERENCE_PRECISION_HINT": "f32"}
            self._session = openvino.Core().compile_model(self.path, "CPU", settings)
        given = {"token_type_ids": np.zeros_like(inputs.get("input_ids", 0))} | inputs
        return np.asarray(self._session({each.any_name: given[each.any_name] for each in self._session.inputs})[0])


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    threads: int

    def cells(self) -> Iterator[tuple[str, Callable[[], Figures]]]:
        for name in RECIPES:
            case = ENCODERS[-1] if name == "static" else LANGUAGE
            yield f"{case.key}/{name}", partial(self.ours, case, name)
        for case in ENCODERS:
            yield from ((f"{case.key}/{name}", partial(self.ours, case, name)) for name in PRESETS)
            yield from ((f"{case.key}/{name}", partial(getattr(self, name), case)) for name in PEERS)

    def evaluate(self, case: Case, model: Path) -> Figures:
        options: dict[str, Any] = {"against": case.hub_id, "data": self.data / case.test, "threads": self.threads}
        return figures_of(quantkit.evaluate(model, **options, **case.scoring))

    def ours(self, case: Case, name: str) -> Figures:
        output, recipe = self.work / "models" / f"{case.key}-{name}", RECIPES[name]
        if not output.exists():
            data = {"data": self.data / case.calibration} if recipe else {}
            command: Any = quantkit.search if name == "search" else quantkit.quantize
            command(case.hub_id, output, threads=self.threads, **recipe, **data)
        return self.evaluate(case, output)

    def _peer_inputs(self, case: Case) -> tuple[Path, Path, Inputs]:
        loaded = open_model(case.hub_id)
        traits, options = loaded.network.traits, DataOptions(self.data / case.calibration, PEER_CALIBRATION_ROWS)
        batch = collate([sample.inputs for sample in open_samples(loaded.folder, traits, options)])
        inputs = {name: batch[name] for name in traits.inputs}
        encoder_peers.onnx_float(loaded.folder, self.work / case.key, {name: x[:2] for name, x in inputs.items()})
        return loaded.folder, self.work / case.key, inputs

    def onnxruntime(self, case: Case) -> Figures:
        """ONNX Runtime's quantizer, with unsigned weights, which do not saturate on CPUs without VNNI."""
        return self.evaluate(case, encoder_peers.onnx_int8(*self._peer_inputs(case), signed=False))

    def openvino(self, case: Case) -> Figures:
        where = self._peer_inputs(case)
        file, pair = encoder_peers.openvino_int8(*where), open_pair(encoder_peers.onnx_float(*where), case.hub_id)
        runner = OpenVinoRunner(file, pair.original.network, self.threads)
        pair = replace(pair, runner=runner, nbytes=file.with_suffix(".bin").stat().st_size)
        options = DataOptions(self.data / case.test, **case.scoring)
        return figures_of(measure(pair, options, ExecutionOptions(threads=self.threads)))


def language_table(results: dict[str, Figures]) -> Table:
    """The language model's table, sorted by rising error."""
    titles = {}
    for name, recipe in RECIPES.items():
        flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in recipe.items())
        titles[name] = f"`{'search' if name == 'search' else 'quantize'}{' ' * bool(flags)}{flags}`"
    found = {title: results[key] for name, title in titles.items() if (key := f"{LANGUAGE.key}/{name}") in results}
    ranked = sorted(found.items(), key=lambda item: item[1]["error"])
    rows = [
        (title, f"{each['bytes'] / 1e6:.1f}", f"{each['error']:#.3g}", f"{each['top1']:.1%}") for title, each in ranked
    ]
    return Table(("made by", "MB", "KL", "same top-1"), list(rows))


def encoder_table(results: dict[str, Figures]) -> Table:
    def cell(key: str) -> str:
        if key not in results:
            return "not measured"
        error = np.format_float_positional(results[key]["error"], 2, unique=False, fractional=False, min_digits=2)
        return f"{error} ({results[key]['bytes'] / 1e6:.0f} MB)"

    rows = [(each.title, *(cell(f"{each.key}/{name}") for name in (*PRESETS, *PEERS))) for each in ENCODERS]
    rows.append(("the same, static", "", cell(f"{ENCODERS[-1].key}/static"), *[""] * 4))
    return Table(("model and measure", *(f"`{name}`" for name in PRESETS), *PEERS.values()), list(rows))


def main() -> None:
    arguments = table_parser(__doc__).parse_args()
    results = measured(Bench(arguments.data, arguments.work, arguments.threads).cells(), arguments.work, arguments.only)
    write_table(PAGE, "language", language_table(results))
    write_table(PAGE, "encoders", encoder_table(results))


if __name__ == "__main__":
    main()
