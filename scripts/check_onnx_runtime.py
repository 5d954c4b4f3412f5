"""Exports public models to ONNX, and checks their error and speed in ONNX Runtime itself.

    python scripts/check_onnx_runtime.py WORK --texts CALIBRATION TEST --images CALIBRATION TEST [--only NAME...]

Each export must come within 25% of the error that `eval` reports, below that of ONNX Runtime's own quantizer, and run
faster than the float model. It needs torch and transformers, for that float model. Exits 1 if any does not hold.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks.encoder_peers import Inputs, onnx_float, onnx_int8, onnx_runner
from benchmarks.harness import parser_with_data

import quantkit
from quantkit.data import DataOptions, collate, open_samples
from quantkit.workflows.load import open_model

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "cosine_distance"),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "kl"),
    "vit": ("google/vit-base-patch16-224", "kl"),
    "resnet50": ("microsoft/resnet-50", "kl"),
}
BATCH_SIZES = (1, 8)
TIMED_TOKENS = 128
CALIBRATION_ROWS = 32


def speedup(exported: Path, original: Path, inputs: Inputs, threads: int, rounds: int) -> float:
    """The median over interleaved rounds, after one to warm up."""
    run, baseline = (onnx_runner(file, inputs, threads) for file in (exported, original))

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median([seconds(baseline) / seconds(run) for _ in range(rounds + 1)][1:])


def timed_inputs(real: Inputs, count: int) -> Inputs:
    """Texts are of one length, so that the export gains nothing by skipping padding."""
    if "input_ids" not in real:
        return {name: values[:count] for name, values in real.items()}
    ids = np.resize(real["input_ids"][real["attention_mask"] == 1], (count, TIMED_TOKENS))
    return {name: {"input_ids": ids, "attention_mask": np.ones_like(ids)}.get(name, 0 * ids) for name in real}


def check(name: str, options: argparse.Namespace) -> bool:
    (hub_id, metric), work = MODELS[name], options.work / name
    work.mkdir(parents=True, exist_ok=True)
    loaded = open_model(hub_id)
    traits = loaded.network.traits
    calibration, test = options.texts if traits.inputs[0] == "input_ids" else options.images
    samples = open_samples(loaded.folder, traits, DataOptions(calibration, CALIBRATION_ROWS))
    real = collate([sample.inputs for sample in samples])
    real = {key: real[key] for key in traits.inputs}
    common: dict[str, Any] = {"threads": options.threads}

    def error(model: Path, batch_size: int = max(BATCH_SIZES)) -> float:
        limit = None if "input_ids" in real else options.image_limit
        report = quantkit.evaluate(model, against=hub_id, data=test, limit=limit, batch_size=batch_size, **common)
        return report.metrics[metric].value

    original = onnx_float(loaded.folder, work, timed_inputs(real, 2))
    theirs = [error(onnx_int8(loaded.folder, work, real, signed)) for signed in (True, False)]
    held = True
    for preset in options.presets:
        data = {} if preset == "plain" else {"data": calibration}
        small = quantkit.quantize(hub_id, work / preset, preset=preset, target="onnx", force=True, **data, **common)
        exported = quantkit.export_model(small, format="onnx", output=work / f"{preset}.onnx", force=True)
        reported, measured = error(small), [error(exported, size) for size in BATCH_SIZES]
        speedups = [
            speedup(exported, original, timed_inputs(real, size), options.threads, options.rounds)
            for size in BATCH_SIZES
        ]
        holds = all(abs(each / reported - 1) <= 0.25 and each < min(theirs) for each in measured) and min(speedups) > 1
        errors = (", ".join(f"{value:.2g}" for value in values) for values in ([reported], measured, theirs))
        cells = [f"{name}, {metric}", preset, *errors, ", ".join(f"{value:.2f}" for value in speedups)]
        print(f"| {' | '.join(cells)} | {'yes' if holds else 'NO'} |", flush=True)
        held &= holds
    return held


def main() -> int:
    parser = parser_with_data(__doc__)
    parser.add_argument("--image-limit", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--presets", nargs="+", choices=("plain", "fast", "accurate"), default=["plain"])
    parser.add_argument("--rounds", type=int, default=7, help="of each timing")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print(
        "| model | preset | `eval` | export at batch 1, 8 | its own quantizer: int8, uint8 weights "
        "| speed over float at batch 1, 8 | holds |\n|---|---|---|---|---|---|---|"
    )
    held = [check(name, options) for name in options.only]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
