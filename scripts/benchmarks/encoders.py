"""Encoders and image models, beside ONNX Runtime and OpenVINO."""

from __future__ import annotations

import importlib.util
import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import quantkit
from benchmarks import encoder_peers as peers
from benchmarks.harness import Roofline, Setup, Table, figure, interleave, settled, times
from quantkit.architectures.model import Model
from quantkit.backends import Packed, Tensor
from quantkit.backends.native.backend import NativeBackend
from quantkit.backends.protocol import Cache, Sequences
from quantkit.backends.specs import ConvSpec
from quantkit.checkpoint.locate import locate

MODELS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "DistilBERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "ViT-B/16": "google/vit-base-patch16-224",
    "ResNet-50": "microsoft/resnet-50",
    "ResNet-50, static": "microsoft/resnet-50",
}
BATCHES = (8, 1)
TOKENS = 128
_STATIC = ", static"  # after a name: its `fast` has static activations
PEERS = {
    "ORT float": (peers.onnx_float, peers.onnx_runner),
    "ORT int8": (peers.onnx_int8, peers.onnx_runner),
    "OpenVINO int8": (peers.openvino_int8, peers.openvino_runner),
}


def tables(setup: Setup) -> Iterator[Table]:
    return compare(setup, {name: locate(model).weights.parent for name, model in MODELS.items()})


def compare(setup: Setup, folders: Mapping[str, Path]) -> Iterator[Table]:
    present = {name: peer for name, peer in PEERS.items() if "ORT" in name or importlib.util.find_spec("openvino")}
    speeds = Table(("items a second", "batch", "float", "`plain`", "`fast`", *present, "`fast`, of the roofline"))
    ratios = Table(("ratio", "batch", "`fast` to the faster int8 peer", "float to ORT float", "`plain` to float"))
    for name, folder in folders.items():
        kept = setup.work / name.removesuffix(_STATIC).replace("/", "-")
        kept.mkdir(parents=True, exist_ok=True)
        files = {peer: make(folder, kept, _inputs(folder, 2)) for peer, (make, _) in present.items()}
        paths = {"float": folder, "plain": _quantized(folder, kept / "plain", preset="plain")}
        options = {"activations": "static"} if name.endswith(_STATIC) else {}
        paths["fast"] = _quantized(folder, kept / "-".join(["fast", *options.values()]), preset="fast", **options)
        models = {form: quantkit.load(path, "native", setup.threads) for form, path in paths.items()}
        ideal = _roofline_seconds(models["fast"], _inputs(folder, 1), setup.roofline)
        for batch in BATCHES:
            inputs = _inputs(folder, batch)
            calls: dict[str, Callable[[], object]] = {form: partial(model, **inputs) for form, model in models.items()}
            calls |= {peer: present[peer][1](file, inputs, setup.threads) for peer, file in files.items()}
            seconds = interleave({key: settled(call) for key, call in calls.items()}, setup.repeats)
            rates = (figure(batch / taken) for taken in seconds.values())
            speeds.rows.append((name, str(batch), *rates, f"{batch * ideal / seconds['fast']:.0%}"))
            best = min(taken for key, taken in seconds.items() if "int8" in key)
            pairs = ((best, "fast"), (seconds["ORT float"], "float"), (seconds["float"], "plain"))
            ratios.rows.append((name, str(batch), *(times(theirs / seconds[ours]) for theirs, ours in pairs)))
    yield from (speeds, ratios)


def _quantized(folder: Path, output: Path, **options: Any) -> Path:
    return output if output.exists() else quantkit.quantize(folder, output, limit=2, **options)


def _inputs(folder: Path, batch: int) -> peers.Inputs:
    rng, config = np.random.default_rng(0), json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if "vocab_size" not in config:
        return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    ids = rng.integers(config["vocab_size"], size=(batch, TOKENS))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


class _Counting(NativeBackend):
    """Counts the arithmetic operations of matmuls, and those of attention, which runs in float."""

    matmul_operations = attention_operations = 0

    def linear(self, x: Tensor, layer: Packed, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        y = super().linear(x, layer, activation, residual)
        self.matmul_operations += 2 * y.size * x.shape[1]
        return y

    def pack_conv(self, spec: ConvSpec) -> Packed:
        return super().pack_conv(spec), math.prod(spec.weight.shape[1:])

    def conv_with_ranges(self, x: Tensor, layer: Packed, *options: Any) -> tuple[Tensor, Tensor]:
        y, ranges = super().conv_with_ranges(x, layer[0], *options)
        self.matmul_operations += 2 * math.prod(y.shape) * layer[1]
        return y, ranges

    def attention(self, qkv: Tensor, layer: Packed, sequences: Sequences, cache: Cache | None = None) -> Tensor:
        y = super().attention(qkv, layer, sequences, cache)
        self.attention_operations += 4 * y.size * sequences.longest
        return y


def _roofline_seconds(model: Model, inputs: peers.Inputs, roofline: Roofline) -> float:
    ops = _Counting(model.backend.threads, model.backend.kernels)
    Model(model.network, ops)(**inputs)
    model.network.release()
    return ops.matmul_operations / roofline.int8_operations + ops.attention_operations / roofline.float_operations
