"""The speed and error of models imported from ONNX, beside the same models in their built-in families.

    python scripts/benchmark_imported.py WORK --texts CALIBRATION TEST --images CALIBRATION TEST

An imported model must reach 70% of the built-in one's speed, in interleaved runs, and its error must be within 25% of
that one's. It needs torch and transformers, to export ResNet-50. Exits 1 if either does not hold.
"""

from __future__ import annotations

import sys
from functools import partial

import numpy as np
from benchmarks.encoder_peers import onnx_float
from benchmarks.harness import interleave, parser_with_data, timed

import quantkit
from quantkit.checkpoint import locate

MINILM, MINILM_ONNX, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2", "microsoft/resnet-50"


def main() -> int:
    parser = parser_with_data(__doc__)
    parser.add_argument("--presets", nargs="+", default=["plain", "fast", "accurate"])
    parser.add_argument("--repeats", type=int, default=31)
    parser.add_argument("--threads", type=int, default=2)
    options, random = parser.parse_args(), np.random.default_rng(0)
    ids, pixels = random.integers(1000, 20000, (8, 128)), random.standard_normal((8, 3, 224, 224), np.float32)
    padded = (np.arange(128) < random.integers(96, 129, (8, 1))).astype(np.int64)
    texts = {"batch 8": {"input_ids": ids}, "batch 1": {"input_ids": ids[:1]}}
    texts["batch 8, padded"] = {"input_ids": ids, "attention_mask": padded}
    images = {"batch 8": {"pixel_values": pixels}, "batch 1": {"pixel_values": pixels[:1]}}
    resnet = onnx_float(locate(RESNET).folder, options.work, {"pixel_values": pixels[:2]})
    cases = {
        "MiniLM": (MINILM, {"model": MINILM_ONNX}, options.texts, texts),
        "ResNet-50": (RESNET, {"model": resnet, "config": RESNET}, options.images, images),
    }
    print("| model | preset | speed over the built-in's | error: imported, built-in | holds |\n|---|---|---|---|---|")
    held = True
    for name, (built_in, imported, (calibration, test), workloads) in cases.items():
        for preset in options.presets:
            settings = {"preset": preset, "force": True} | ({} if preset == "plain" else {"data": calibration})
            paths = [
                quantkit.quantize(**source, output=options.work / f"{name}-{index}", **settings)
                for index, source in enumerate((imported, {"model": built_in}))
            ]
            reports = (quantkit.evaluate(path, data=test, label_column="none") for path in paths)
            errors = [next(iter(report.metrics.values())).value for report in reports]
            models, speeds = [quantkit.load(path, "native", options.threads) for path in paths], {}
            for workload, inputs in workloads.items():
                seconds = interleave({side: timed(partial(models[side], **inputs)) for side in (0, 1)}, options.repeats)
                speeds[workload] = seconds[1] / seconds[0]
            holds = min(speeds.values()) >= 0.7 and errors[0] <= 1.25 * errors[1]
            cells = ["; ".join(f"{workload}: {speed:.2f}" for workload, speed in speeds.items())]
            cells += [f"{errors[0]:.3g}, {errors[1]:.3g}", "yes" if holds else "NO"]
            print(f"| {name} | {preset} | {' | '.join(cells)} |", flush=True)
            held &= holds
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
