"""Measure the files that people ship, ours beside other tools', and write the tables in README.md and docs/accuracy.md.

    python scripts/shipped_table.py DATA WORK [--prose FILE] [--only "smollm2/Q4_K_M/*" ...]

DATA holds wikitext2/{calibration,test}.txt. WORK keeps llama.cpp, and every model and figure, so a later run measures
only what is missing. The prose is a text of another kind than the calibration's, by default Python's own reference
manual. It needs the `peers` extra. AutoRound and llm-compressor are installed into environments of their own in WORK.
"""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks import llama_cpp, vllm_peers
from benchmarks.harness import Table, made, measured, table_parser, write_table

import quantkit
from quantkit.checkpoint.locate import locate

ROOT = Path(__file__).resolve().parents[1]
MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
GGUF_SCHEMES = {
    "smollm2": ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q4_0", "IQ4_XS", "Q2_K"),
    "granite": ("Q4_K_M", "Q3_K_M"),
}
VLLM_SCHEMES = ("W8A8", "FP8", "W4A16", "NVFP4", "MXFP4")
PRESETS = ("plain", "accurate", "best")
# Each step on the way from `plain` to `best`: what it adds, and its options where it is no preset.
STEPS: dict[str, tuple[str, dict[str, Any]]] = {
    "plain": ("searched scales: `plain`", {}),
    "fast": ("SmoothQuant, folded: `fast`", {}),
    "gptq": ("GPTQ", {"preset": "accurate", "sequential": False, "own_text": 0}),
    "own-text": ("the model's own text", {"preset": "accurate", "sequential": False}),
    "accurate": ("QEP: `accurate`", {}),
    "best": ("YAQA, GuidedQuant and twice the data: `best`", {}),
}
HEADLINES = ("Q8_0", "Q4_K_M", "IQ4_XS", "Q4_0", "FP8", "W4A16")
WINDOWS, IMATRIX_WINDOWS = 8, 32
PROSE_TOPICS = ("execmodel", "compound", "specialnames")

Figures = dict[str, float]


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    prose: Path
    threads: int

    @property
    def calibration(self) -> Path:
        return self.data / "wikitext2" / "calibration.txt"

    def cells(self) -> Iterator[tuple[str, Callable[[], Figures]]]:
        for model, schemes in GGUF_SCHEMES.items():
            for scheme in schemes:
                for name in ("llama.cpp", "imatrix"):
                    yield f"{model}/{scheme}/{name}", partial(self.llama_quantize, model, scheme, name)
                yield from ((f"{model}/{scheme}/{name}", partial(self.ours, model, scheme, name)) for name in PRESETS)
        for name in STEPS.keys() - PRESETS:
            yield f"smollm2/Q4_0/{name}", partial(self.ours, "smollm2", "Q4_0", name)
        for scheme in VLLM_SCHEMES:
            for tool in (tool for tool, schemes in vllm_peers.SCHEMES.items() if scheme in schemes):
                yield f"smollm2/{scheme}/{tool}", partial(self.vllm_peer, scheme, tool)
            yield from ((f"smollm2/{scheme}/{name}", partial(self.ours, "smollm2", scheme, name)) for name in PRESETS)

    def ours(self, model: str, scheme: str, preset: str) -> Figures:
        format = "compressed-tensors" if scheme in VLLM_SCHEMES else "gguf"
        output, start = self.work / model / f"{scheme}-{preset}{'.gguf' * (format == 'gguf')}", time.perf_counter()
        options: dict[str, Any] = {"scheme": scheme, "preset": preset, "format": format, "threads": self.threads}
        quantkit.quantize(MODELS[model], output, data=self.calibration, force=True, **options | STEPS[preset][1])
        return {"seconds": time.perf_counter() - start} | self.figures(model, output)

    def llama_quantize(self, model: str, scheme: str, name: str) -> Figures:
        tools, original = self.llama_cpp(model)

        def imatrix(file: Path) -> None:
            tools.on_text("llama-imatrix", original, self.calibration, IMATRIX_WINDOWS, "--no-ppl", "-o", file)

        options = ("--imatrix", made(original.with_name("imatrix.gguf"), imatrix)) if name == "imatrix" else ()
        tools.quantize(original, output := original.with_name(f"{scheme}-{name}.gguf"), scheme, *options)
        return self.figures(model, output)

    def vllm_peer(self, scheme: str, tool: str) -> Figures:
        folder = locate(MODELS["smollm2"]).weights.parent
        make = partial(vllm_peers.quantize, self.work, tool, scheme, folder, self.calibration)
        return self.figures("smollm2", made(self.work / "smollm2" / f"{scheme}-{tool}", make))

    def llama_cpp(self, model: str) -> tuple[llama_cpp.LlamaCpp, Path]:
        tools = llama_cpp.LlamaCpp(llama_cpp.build(self.work), self.work, self.threads)
        return tools, tools.file(locate(MODELS[model]).weights.parent, self.work / model, "F32")

    def figures(self, model: str, file: Path) -> Figures:
        """`eval`'s KL on both texts, and for a GGUF file, llama.cpp's own on WikiText."""
        texts = {"kl": self.data / "wikitext2" / "test.txt", "prose": self.prose}
        options: dict[str, Any] = {"against": MODELS[model], "limit": WINDOWS, "min_context": 256}
        reports = {
            key: quantkit.evaluate(file, data=text, threads=self.threads, **options) for key, text in texts.items()
        }
        found = {key: report.metrics["kl"].value for key, report in reports.items()}
        if file.is_file():
            tools, original = self.llama_cpp(model)
            found["llama.cpp"] = tools.kl(original, file, texts["kl"], WINDOWS)
        return found | {"bytes": reports["kl"].quantized["bytes"]}


def cell(figures: Figures | None) -> str:
    return f"{figures.get('llama.cpp', figures['kl']):#.3g}, {figures['prose']:#.3g}" if figures else ""


def table(results: dict[str, Figures], rows: dict[str, str], columns: dict[str, str]) -> Table:
    """`rows` and `columns` have titles, by the two parts of a result's key. The size is that of our largest file."""
    columns = {name: title for name, title in columns.items() if any(f"{row}/{name}" in results for row in rows)}
    found = Table(("", "MB", *columns.values()))
    for row, title in rows.items():
        sizes = [results[key]["bytes"] for preset in PRESETS if (key := f"{row}/{preset}") in results]
        if sizes:
            found.rows.append((title, f"{max(sizes) / 1e6:.1f}", *(cell(results.get(f"{row}/{n}")) for n in columns)))
    return found


def report_misses(results: dict[str, Figures]) -> bool:
    """Whether every GGUF file of ours is no larger than llama.cpp's, and `eval` is within 15% of llama.cpp on each."""
    misses = []
    for key, figures in results.items():
        row, _, name = key.rpartition("/")
        if abs(figures.get("llama.cpp", figures["kl"]) / figures["kl"] - 1) > 0.15:
            misses.append(f"{key}: eval and llama.cpp differ")
        if name in PRESETS and figures["bytes"] > results.get(f"{row}/llama.cpp", figures)["bytes"]:
            misses.append(f"{key}: larger than llama.cpp's")
    print(*misses, sep="\n")
    return not misses


def main() -> int:
    parser = table_parser(__doc__)
    parser.add_argument("--prose", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", quantkit.QuantkitWarning)
    manual = "\n".join(topics[name] for name in PROSE_TOPICS)
    prose = arguments.prose or made(
        arguments.work / "prose.txt", lambda file: file.write_text(manual, encoding="utf-8")
    )
    bench = Bench(arguments.data, arguments.work, prose, arguments.threads)
    results = measured(bench.cells(), arguments.work, arguments.only)
    ours, page = {name: f"`{name}`" for name in PRESETS}, ROOT / "docs" / "accuracy.md"
    titles = {"smollm2": "SmolLM2", "granite": "Granite"}
    rows = {f"{model}/{name}": f"{titles[model]}, {name}" for model, names in GGUF_SCHEMES.items() for name in names}
    write_table(page, "gguf", table(results, rows, {"llama.cpp": "llama.cpp", "imatrix": "with an imatrix"} | ours))
    rows, tools = {f"smollm2/{name}": name for name in VLLM_SCHEMES}, {tool: tool for tool in vllm_peers.SCHEMES}
    write_table(page, "vllm", table(results, rows, tools | ours))
    steps = [(title, cell(results.get(f"smollm2/Q4_0/{name}"))) for name, (title, _) in STEPS.items()]
    write_table(page, "algorithms", Table(("with", "KL"), list(steps)))
    rows, columns = {f"smollm2/{name}": name for name in HEADLINES}, {"imatrix": "llama.cpp, imatrix"} | tools
    write_table(ROOT / "README.md", "shipped", table(results, rows, columns | ours))
    return 0 if report_misses(results) else 1


if __name__ == "__main__":
    sys.exit(main())
