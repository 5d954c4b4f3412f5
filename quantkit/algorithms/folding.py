"""Folding SmoothQuant's scales into the layer before, for runtimes that cannot scale an input as they run."""

from __future__ import annotations

import base64
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit import nn
from quantkit.algorithms.statistics import SharedInput
from quantkit.architectures.base import Architecture
from quantkit.architectures.batch import Batch
from quantkit.architectures.build import LoadedModel
from quantkit.architectures.tracing import graph_of
from quantkit.base.errors import InputError
from quantkit.graph.ir import Graph, Node, Value
from quantkit.graph.sizes import same_size
from quantkit.quant import InputPlan, Scheme, Smooth
from quantkit.quant.arrays import Shape
from quantkit.quant.matrices import Weight, scale_outputs
from quantkit.quant.scale_format import HALF_DTYPES
from quantkit.quant.sources import InMemoryWeight, WeightSource

_BIAS_NAMES = {"weight": "bias", "gamma": "beta"}
STEPS_PER_OCTAVE = 8


def smooth_from_log_scales(steps: np.ndarray) -> Smooth:
    """The multipliers 2 ** (n / 8). This grid is too fine to cost accuracy, and one int8 n records each."""
    return Smooth(np.exp2(np.clip(steps, -127, 127).astype(np.float64) / STEPS_PER_OCTAVE).astype(np.float32))


def smooth_to_log_scales(smooth: Smooth) -> np.ndarray:
    return np.rint(np.log2(smooth.multipliers) * STEPS_PER_OCTAVE).astype(np.int8)


@dataclass(frozen=True)
class FoldTarget:
    """The norm or matrix that absorbs a smoothing scale, by the names of its tensors."""

    vectors: tuple[str, ...]  # a norm's weight, and biases
    matrix: str | None = None  # the weight whose output rows are scaled, or None for a norm


@dataclass(frozen=True)
class Fold:
    """The smoothing scale of the input of `layers`, and the target that absorbs it."""

    layers: SharedInput
    target: FoldTarget
    smooth: Smooth
    dtype: str | None = None  # a key of HALF_DTYPES, where the folded vectors are 16-bit

    def in_dtype(self, dtype: str | None, tensors: Mapping[str, WeightSource]) -> Fold:
        """This fold, with each multiplier adjusted so that the scaled norm weight or bias is exact in `dtype`."""
        if dtype is None or not self.target.vectors:
            return self
        original = np.asarray(tensors[self.target.vectors[0]].load(), np.float32)
        with np.errstate(all="ignore"):
            exact = self.smooth.on_inputs(original).astype(HALF_DTYPES[dtype]).astype(np.float32) / original
        # Where the product is zero or leaves the type's range, the input is not smoothed.
        multipliers = np.where(np.isfinite(exact) & (exact > 0), exact, np.float32(1))
        return replace(self, smooth=Smooth(multipliers), dtype=dtype)

    def vectors(self, tensors: Mapping[str, WeightSource]) -> dict[str, InMemoryWeight]:
        """The target's vectors times the multipliers, as float32 unless the fold has a `dtype`."""
        dtype = HALF_DTYPES[self.dtype] if self.dtype else np.float32
        originals = {name: np.asarray(tensors[name].load(), np.float32) for name in self.target.vectors}
        return {name: InMemoryWeight(self.smooth.on_inputs(values).astype(dtype)) for name, values in originals.items()}

    def to_dict(self) -> dict[str, Any]:
        """The record that a model keeps for `diagnose`. Multipliers that `in_dtype` moved off the log grid are f16."""
        key = "multipliers" if self.dtype else "steps"
        values = self.smooth.multipliers.astype("<f2") if self.dtype else smooth_to_log_scales(self.smooth)
        return {
            "layers": list(self.layers),
            "vectors": list(self.target.vectors),
            "rows": self.target.matrix,
            key: base64.b64encode(values.tobytes()).decode(),
        }


def recorded_folds(notes: Mapping[str, Any]) -> list[Fold]:
    try:
        return [
            Fold(
                tuple(entry["layers"]),
                FoldTarget(tuple(entry["vectors"]), entry["rows"]),
                _recorded_smooth(entry),
            )
            for entry in notes.get("folded", ())
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError("This model's record of its folded smoothing cannot be read. Quantize it again.") from error


def _recorded_smooth(entry: Mapping[str, Any]) -> Smooth:
    if "multipliers" in entry:
        return Smooth(np.frombuffer(base64.b64decode(entry["multipliers"]), "<f2").astype(np.float32))
    return smooth_from_log_scales(np.frombuffer(base64.b64decode(entry["steps"]), np.int8))


def unfolded(name: str, source: WeightSource, input_axis: int, folds: Iterable[Fold]) -> WeightSource:
    """A quantized weight with its folds undone, so that it can replace one layer of the float model by itself."""
    plan, gain = source.plan, None
    for fold in folds:
        if name in fold.layers:
            plan = replace(plan, transforms=(fold.smooth, *plan.transforms))
        if name == fold.target.matrix:
            gain = 1 / fold.smooth.multipliers
    if plan is source.plan and gain is None:
        return source
    return _UnfoldedWeight(source, plan, gain, input_axis)


@dataclass(frozen=True, eq=False)
class _UnfoldedWeight:
    source: WeightSource
    plan: InputPlan
    gain: np.ndarray | None
    input_axis: int

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def scheme(self) -> Scheme | None:
        return self.source.scheme

    @property
    def nbytes(self) -> int:
        return self.source.nbytes

    def load(self, mapped: bool = False) -> Weight:
        weight = self.source.load(mapped)
        if self.gain is None:
            return weight
        return (
            scale_outputs(weight, self.gain)
            if self.input_axis
            else scale_outputs(weight.transpose(), self.gain).transpose()
        )


def find_fold_targets(loaded: LoadedModel, stage: int, batch: Batch) -> dict[SharedInput, FoldTarget]:
    """The inputs of one stage's matmuls whose scales an earlier layer can absorb, read from the model's graph."""
    network = loaded.network
    graph = graph_of(network, batch)
    head = network.head if stage == len(graph.stages) - 1 else None
    paths = Counter(module.path for module in network.modules() if isinstance(module, nn.Weighted | nn.LayerNorm))
    targets = {}
    for layers, producer in (*scalable_inputs(graph, stage, head), *_scalable_expert_inputs(network, stage)):
        shared_input = tuple(layer.path for layer in layers)
        tied = any(paths[path] != 1 for path in (*shared_input, producer.path))  # as a head may be to the embedding
        if not tied and (target := _fold_target(producer, loaded.checkpoint.tensors)):
            targets[shared_input] = target
    return targets


def _scalable_expert_inputs(network: Architecture, stage: int) -> Iterator[tuple[tuple[nn.Linear], nn.Linear]]:
    """Each expert's down projection, and its up projection. The graph holds a layer's experts as one node."""
    for module in network.blocks[stage - 1].modules() if 0 < stage <= len(network.blocks) else ():
        if isinstance(module, nn.Experts):
            yield from (((mlp.down,), mlp.gate_up.layers[1]) for mlp in module.mlps if mlp.gate_up.gated)


def scalable_inputs(
    graph: Graph, stage: int, head: nn.Linear | None
) -> Iterator[tuple[tuple[nn.Linear, ...], nn.Linear | nn.LayerNorm]]:
    """Each matmul's layers, and the layer that makes their input, where nothing else reads that input.

    `head` reads the stage's result.
    """
    nodes, result = graph.stages[stage].nodes, graph.stages[stage].result
    readers = Counter([*(value for node in nodes for value in node.inputs), *graph.states[stage]])
    runs = Counter(node.layer for node in graph.nodes if node.op in ("linear", "norm"))
    once = [node for node in nodes if node.op in ("linear", "norm") and runs[node.layer] == 1]

    def sole_producer(value: Value) -> Node | None:
        node = graph.producers.get(value) if readers[value] == 1 else None
        if node in nodes and node.op == "reshape" and same_size(node.inputs[0].shape[-1], value.shape[-1]):
            return sole_producer(node.inputs[0])
        return node if node in once else None

    inputs = [(node.layer, node.inputs[0]) for node in once if isinstance(node.layer, nn.Linear | nn.Fused)]
    for layer, value in inputs + ([(head, result)] if head else []):
        if (node := sole_producer(value)) and (producer := _scalable_layer(node)):
            yield (layer.layers if isinstance(layer, nn.Fused) else (layer,)), producer


def _scalable_layer(node: Node) -> nn.Linear | nn.LayerNorm | None:
    """The layer whose rows or weights scale the node's output, channel by channel."""
    layer = node.layer
    if isinstance(layer, nn.LayerNorm):
        return layer if layer.weight is not None else None
    if isinstance(layer, nn.Fused):
        return layer.layers[1] if layer.gated and len(layer.layers) == 2 else None
    if isinstance(layer, nn.Linear) and node.arguments["residual"] is None:
        return layer if node.arguments["activation"] in (None, "relu") else None
    return None


def _fold_target(layer: nn.Linear | nn.LayerNorm, tensors: Mapping[str, WeightSource]) -> FoldTarget | None:
    """The layer's tensors by name. None if the checkpoint does not store its weight and bias as the layer uses them."""
    stem, dot, last = layer.path.rpartition(".")
    is_norm = isinstance(layer, nn.LayerNorm)
    vectors = {layer.path: layer.weight} if is_norm else {}
    if layer.bias is not None:
        vectors[stem + dot + _BIAS_NAMES.get(last, "bias")] = layer.bias
    for name, used in vectors.items():
        if name not in tensors or not np.array_equal(np.asarray(tensors[name].load(), np.float32), np.asarray(used)):
            return None
    return FoldTarget(tuple(vectors), None if is_norm else layer.path)
