"""Imports models from torch, transformers, timm and ONNX, and checks them against torch and ONNX Runtime.

    python scripts/check_imported.py WORK --texts CALIBRATION TEST --images CALIBRATION TEST [--only NAME...]

For each model: the float outputs must match torch's, 90% of the weights must run in int8, and the ONNX export must be
under 35% of the float size. Its error in ONNX Runtime must be within 25% of what `eval` reports, and with `fast` below
that of ONNX Runtime's own quantizer; for a public model, at most half. It needs the `torch` extra. Exits 1 otherwise.
"""

from __future__ import annotations

import argparse
import json
import logging
import math
import sys
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from benchmarks.harness import parser_with_data
from onnxruntime import quantization

import quantkit
from quantkit import nn
from quantkit.architectures import Traits
from quantkit.backends import get_backend
from quantkit.checkpoint import open_checkpoint
from quantkit.data import DataOptions, Inputs, collate, open_samples
from quantkit.formats.onnx.reader import open_onnx
from quantkit.workflows.evaluate import measure
from quantkit.workflows.model_pair import ModelPair, open_pair
from quantkit.workflows.options import ExecutionOptions

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import library_models, torch_models

DETR, MINILM = "facebook/detr-resnet-50", "Xenova/all-MiniLM-L6-v2"
TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
NAMES = (*torch_models.MODULES, *library_models.NAMES, "minilm-onnx", "detr")
CALIBRATION_ROWS = 16


@dataclass
class Case:
    model: str | Path
    module: Any  # the same model in torch
    calibration: str | Path
    test: str | Path
    limit: int | None = None
    architecture: str | None = None
    is_public: bool = False


def case_for(name: str, work: Path, options: argparse.Namespace) -> Case:
    if name in torch_models.MODULES:
        file, module = torch_models.save(name, work)
        for seed, split in enumerate(("calibration", "test"), 10):
            np.savez(work / f"{split}.npz", **torch_models.samples(name, 256, seed))
        architecture = f"support.torch_models:{type(module).__name__}"
        return Case(file, module, work / "calibration.npz", work / "test.npz", architecture=architecture)
    if name == "detr":
        module = transformers.DetrForObjectDetection.from_pretrained(DETR)
        return Case(DETR, module, *options.images, options.detector_images, is_public=True)
    if name == "minilm-onnx":
        return Case(MINILM, transformers.AutoModel.from_pretrained(TOKENIZER), *options.texts, is_public=True)
    if name in library_models.PROCESSORS or name in library_models.TIMM:
        library_models.save(name, work / "float")
        traits = Traits("image-classification", ("pixel_values",))
        samples = open_samples(work / "float", traits, DataOptions(options.images[0], 32, label_column="none"))
        module = library_models.save(
            name, work / "float", pixels=collate([each.inputs for each in samples])["pixel_values"]
        )
        return Case(work / "float", module, *options.images, 200)
    module = library_models.save(name, work / "float", open_checkpoint(TOKENIZER).location.folder)
    return Case(work / "float", module, *options.texts, 8 if name == "opt" else None)


def batches(pair: ModelPair, data: str | Path, count: int) -> list[Inputs]:
    """The graph's inputs for each of the first samples."""
    network: Any = pair.original.network
    samples = open_samples(pair.folder, network.traits, DataOptions(data, count, label_column="none"))
    return [network.interface.feed(collate([sample.inputs])) for sample in samples]


def float_difference(case: Case, pair: ModelPair) -> float:
    """The largest difference from torch, over the largest magnitude of its output."""
    model, worst = quantkit.Model(pair.original.network, get_backend()), 0.0
    for feed in batches(pair, case.test, 3):
        tensors = {name: torch.tensor(array) for name, array in feed.items()}
        with torch.no_grad():
            theirs = case.module(*tensors.values()) if len(tensors) == 1 else case.module(**tensors)
        ours = model(*feed.values()) if len(feed) == 1 else model(**feed)
        if model.task == "embeddings":
            theirs = theirs.last_hidden_state.mean(dim=1)
        elif not isinstance(ours, dict) and not torch.is_tensor(theirs):
            theirs = theirs.logits
        for a, b in [(ours[name], theirs[name]) for name in ours] if isinstance(ours, dict) else [(ours, theirs)]:
            worst = max(worst, float(np.abs(a - b.numpy()).max() / b.abs().max()))
    return worst


def int8_share(pair: ModelPair) -> float:
    assert pair.quantized_network is not None
    layers = (each for each in pair.quantized_network.modules() if isinstance(each, nn.Weighted))
    sizes = {each.path: math.prod(each.source.shape) for each in layers if each.source.scheme}
    return sum(sizes.values()) / pair.original.checkpoint.weight_count


def float_onnx(pair: ModelPair, file: Path) -> Path:
    """The float model as a plain ONNX file, for ONNX Runtime's quantizer."""
    checkpoint = pair.original.checkpoint
    if checkpoint.location.weights.suffix == ".onnx":
        return checkpoint.location.weights
    model = onnx.ModelProto.FromString(checkpoint.graph)
    names = json.loads(next(entry.value for entry in model.metadata_props if entry.key == "quantkit.weights"))
    for each in [each for each in model.graph.input if each.name in names]:
        values = checkpoint.stored[names[each.name]].load().astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, each.name))
        model.graph.input.remove(each)
    del model.metadata_props[:]
    onnx.save(model, file)
    return file


def their_models(pair: ModelPair, case: Case, work: Path) -> dict[str, Path]:
    """Per channel, by ONNX Runtime's advice: static for models with convolutions, and dynamic for the others."""
    prepared, files = work / "prepared.onnx", {}
    quantization.quant_pre_process(float_onnx(pair, work / "float.onnx"), prepared, skip_symbolic_shape=True)
    feeds = iter(batches(pair, case.calibration, CALIBRATION_ROWS))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Inputs | None:
            return next(feeds, None)

    quantization.quantize_dynamic(prepared, files.setdefault("dynamic", work / "dynamic.onnx"), per_channel=True)
    if any(node.op_type == "Conv" for node in onnx.load(prepared).graph.node):
        settings = {
            "activation_type": quantization.QuantType.QUInt8,
            "op_types_to_quantize": ["Conv", "MatMul", "Gemm"],
        }
        quantization.quantize_static(
            prepared, files.setdefault("static", work / "static.onnx"), Reader(), per_channel=True, **settings
        )
    return files


def check(name: str, options: argparse.Namespace) -> bool:
    (work := options.work / name).mkdir(parents=True, exist_ok=True)
    case, held, theirs = case_for(name, work, options), True, {}
    for preset in options.presets:
        data = {"data": case.calibration} if preset != "plain" or case.architecture else {}
        small = quantkit.quantize(
            case.model, work / preset, preset=preset, architecture=case.architecture, force=True, **data
        )
        exported = quantkit.export_model(small, format="onnx", output=work / f"{preset}.onnx", force=True)
        pair = open_pair(small)

        def error(file: Path | None = None, pair: ModelPair = pair) -> tuple[str, float]:
            """The main metric of the quantized model, or of an ONNX file beside the same float model."""
            if file is not None:
                runner = open_onnx(file, name, pair.original.network, 2).runner
                pair = replace(pair, runner=runner, quantized_network=None)
            report = measure(
                pair, DataOptions(case.test, case.limit, label_column="none"), ExecutionOptions(cache=True)
            )
            return next((metric, estimate.value) for metric, estimate in report.metrics.items())

        (metric, reported), (_, measured) = error(), error(exported)
        theirs = theirs or {kind: error(file)[1] for kind, file in their_models(pair, case, work).items()}
        difference, share = float_difference(case, pair), int8_share(pair)
        size = exported.stat().st_size / pair.original.checkpoint.nbytes
        holds = difference <= (1e-4 if case.architecture else 1e-3) and share >= 0.9 and size < 0.35
        holds &= abs(measured / reported - 1) <= 0.25
        holds &= preset != "fast" or measured < min(theirs.values()) * (0.5 if case.is_public else 1)
        cells = [
            name,
            preset,
            f"{difference:.0e}",
            f"{share:.1%}",
            f"{size:.1%}",
            metric,
            f"{reported:.3g}",
            f"{measured:.3g}",
        ]
        cells += [", ".join(f"{value:.3g}" for value in theirs.values()), "yes" if holds else "NO"]
        print(f"| {' | '.join(cells)} |", flush=True)
        held &= holds
    return held


def main() -> int:
    parser = parser_with_data(__doc__)
    parser.add_argument("--detector-images", type=int, default=32)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--presets", nargs="+", choices=("plain", "fast", "accurate"), default=["plain", "fast"])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.utils.logging.disable_progress_bar()
    columns = ["model", "preset", "float against torch", "int8 weights", "export's size", "metric", "`eval`", "export"]
    columns += ["ONNX Runtime's quantizer: dynamic, static", "holds"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    held = [check(name, options) for name in options.only]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
