"""Time and memory as models and data grow."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from checks.harness import Finding, interleaved, run, seeded_llama, seeded_text
from quantkit.base.units import format_size


def _size(model: Path) -> int:
    return (model / "model.safetensors").stat().st_size


def large_checkpoint(work: Path) -> Iterator[Finding]:
    models = [seeded_llama(work / f"{layers}-layers", 2048, layers) for layers in (4, 40)]
    small, large = interleaved(*(["quantize", model, "-o", f"{model}-int8", "--force"] for model in models))
    sizes = [format_size(_size(model)) for model in models]
    yield Finding(f"quantize {sizes[1]}: peak under 300 MB", format_size(large.peak_bytes), large.peak_bytes < 300e6)
    ratio = large.seconds / small.seconds
    yield Finding(
        f"quantize {sizes[1]} against {sizes[0]}: at most 11 times the time",
        f"{ratio:.1f} times ({large.seconds:.1f} s)",
        ratio <= 11,
    )


def max_memory(work: Path) -> Iterator[Finding]:
    model, text = seeded_llama(work / "model", 1024, 48), seeded_text(work / "text.txt", 4000)
    limit = _size(model) // 4
    run("quantize", model, "-o", work / "int8")
    command = ["eval", work / "int8", "--data", text, "--limit", 4, "--no-cache", "--json"]
    whole, bounded = interleaved(command, [*command, "--max-memory", limit], rounds=1)
    what = f"eval of {format_size(_size(model))} in {format_size(limit)}"
    yield Finding(f"{what}: peak within it", format_size(bounded.peak_bytes), bounded.peak_bytes <= limit)
    same = json.loads(whole.out)["metrics"] == json.loads(bounded.out)["metrics"]
    yield Finding(f"{what}: the same figures", "the same" if same else "they differ", same)
    ratio = bounded.seconds / whole.seconds
    yield Finding(f"{what}: at most 1.3 times the time", f"{ratio:.2f} times", ratio <= 1.3)
    for name, arguments in {
        "calibration": ["quantize", model, "--preset", "fast", "--data", text, "--limit", 2, "-o", work / "fast"],
        "export": ["export", work / "int8", "--format", "float", "-o", work / "restored"],
    }.items():
        peak = run(*arguments, *(["--max-memory", limit] if name == "calibration" else [])).peak_bytes
        yield Finding(f"{name} of the same: peak within it", format_size(peak), peak <= limit)


def more_data(work: Path) -> Iterator[Finding]:
    model = seeded_llama(work / "model", 256, 2)
    texts = [seeded_text(work / f"{words}.txt", words) for words in (4_000, 40_000)]
    run("quantize", model, "-o", work / "int8")
    for name, command in {
        "eval": ["eval", work / "int8", "--no-cache"],
        "calibration": ["quantize", model, "--preset", "accurate", "--limit", 10**6, "-o", work / "out", "--force"],
    }.items():
        less, more = interleaved(*([*command, "--data", text] for text in texts), rounds=1)
        time, memory = more.seconds / less.seconds, more.peak_bytes / less.peak_bytes
        yield Finding(f"{name} of 10 times the data: at most 11 times the time", f"{time:.1f} times", time <= 11)
        yield Finding(
            f"{name} of 10 times the data: at most 1.2 times the memory", f"{memory:.2f} times", memory <= 1.2
        )
