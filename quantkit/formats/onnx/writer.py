"""Writing a network as an ONNX model that takes and gives what `quantkit.load`'s model does."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from quantkit import nn
from quantkit.architectures import Architecture
from quantkit.architectures.batch import Batch
from quantkit.architectures.build import LoadedModel
from quantkit.architectures.imported.onnx_graph import OnnxGraph, parse_graph
from quantkit.architectures.tracing import InputSignature, graph_of
from quantkit.architectures.traits import Traits
from quantkit.backends import Backend, get_backend
from quantkit.base import progress
from quantkit.base.errors import InputError, warn
from quantkit.checkpoint.onnx_file import WEIGHTS_KEY, onnx_package
from quantkit.checkpoint.sidecars import copy_sidecars
from quantkit.data import DataOptions, Inputs, open_samples
from quantkit.formats.folder import source_keys
from quantkit.formats.onnx import files
from quantkit.formats.onnx.builder import BOOL, FLOAT, INT64, GraphBuilder
from quantkit.formats.onnx.imported import imported_graph_proto
from quantkit.formats.onnx.lowering import BATCH_DEPENDENT, Lowering
from quantkit.formats.onnx.tokens import PaddedSequences
from quantkit.graph import passes
from quantkit.graph.ir import Graph, Value
from quantkit.graph.sizes import Size, is_static, same_size
from quantkit.graph.tracer import Tracer, UntraceableError

MODEL_NAME = "model.onnx"
_OUTPUTS = {"embeddings": "embeddings", "tensors": "output"}
_HIDDEN_STATES = "last_hidden_state"
_IN_PREPARE = "This model's `prepare` computes on its inputs, which an ONNX graph cannot hold. Do that in `begin`."


@dataclass(frozen=True)
class _Output:
    value: str
    axes: tuple[int | str, ...]


class OnnxExport:
    """An ONNX export, to a `single_file` or to a folder. `data` gives the input shape of a model that takes arrays."""

    def __init__(self, loaded: LoadedModel, single_file: bool, data: str | Path | None = None) -> None:
        self._helper = onnx_package().helper
        self._loaded, self._single_file, network = loaded, single_file, loaded.network
        self._layers = [module for module in network.modules() if isinstance(module, nn.Weighted)]
        # Scales may widen to float32 on the way.
        self._large = 1.15 * sum(layer.source.nbytes for layer in self._layers) > files.INLINE_BYTES
        if single_file and self._large:
            raise InputError("An ONNX model of over 2 GB is two files. Give -o a folder.")
        if any(_runs_slowly(layer) for layer in self._layers):
            warn(
                "On a CPU, ONNX Runtime may run blockwise or weight-only quantization no faster than the float "
                "model. `quantkit quantize --target onnx` makes a model that it runs fast."
            )
        self._shape: tuple[int, ...] | None = None
        self._imported: OnnxGraph | None = None
        if (graph := loaded.checkpoint.graph) is not None:
            self._imported = parse_graph(graph, loaded.checkpoint.location.weights).at_opset(files.OPSETS[""])
            if data is not None:
                progress.note("--data is not read, as this model's graph gives the shapes of its inputs.")
        elif network.traits.inputs[0] != "input_ids":
            with progress.listening(None):
                sample = next(iter(open_samples(loaded.folder, network.traits, DataOptions(data, limit=1))))
            self._shape = sample.inputs[network.traits.inputs[0]].shape

    def write(self, place: Path) -> None:
        if not self._single_file:
            copy_sidecars(self._loaded.checkpoint.location.folder, place)
            place /= MODEL_NAME
        weights = sum(math.prod(layer.source.shape) for layer in self._layers)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(place.open("wb"))
            data = stack.enter_context(place.with_name(f"{MODEL_NAME}_data").open("wb")) if self._large else None
            model = files.ModelFile(file, data)
            advance = stack.enter_context(progress.track("Exporting", weights))
            checkpoint, metadata = self._loaded.checkpoint, source_keys(self._loaded.checkpoint)
            if (graph := self._imported) is None:
                lowering = Lowering(GraphBuilder(model.add), advance, _is_convolutional(self._loaded.network))
                model.finish(self._graph_proto(lowering), metadata)
                return
            own = {entry.key: entry.value for entry in graph.model.metadata_props if entry.key != WEIGHTS_KEY}
            opsets = files.OPSETS | {
                each.domain.removesuffix("ai.onnx"): each.version for each in graph.model.opset_import
            }
            model.finish(imported_graph_proto(graph, checkpoint, model.add, advance), own | metadata, opsets)

    def _graph_proto(self, lowering: Lowering) -> Any:
        network, shape = self._loaded.network, self._shape
        traits, describe = network.traits, self._helper.make_tensor_value_info
        batch = _example_batch(network, shape)
        results = _lowered_outputs(lowering, traits, batch, _traced(network, batch))
        if shape is None:
            inputs = [describe(name, INT64, ("batch", "length")) for name in traits.inputs]
        else:
            axes = (shape[0], "height", "width") if _takes_any_image_size(network, shape) else shape
            inputs = [describe(traits.inputs[0], FLOAT, ("batch", *axes))]
        nodes = lowering.g.flush({name: output.value for name, output in results.items()})
        outputs = [describe(name, FLOAT, output.axes) for name, output in results.items()]
        return self._helper.make_graph(nodes, "model", inputs, outputs)


def _runs_slowly(layer: nn.Weighted) -> bool:
    scheme = layer.source.scheme
    if scheme is None or isinstance(layer, nn.Embedding) or getattr(layer, "groups", 1) > 1:
        return False
    return scheme.granularity == "block" or layer.plan.activations == "float"


def _is_convolutional(network: Architecture) -> bool:
    """Whether to run one image at a time, which stays in the CPU's caches and needs one scale for each matmul."""
    kinds = {type(module) for module in network.modules()}
    return nn.Conv2d in kinds and nn.Attention not in kinds and network.traits.inputs[0] != "input_ids"


def _example_batch(network: Architecture, shape: tuple[int, ...] | None) -> Batch:
    """A batch of three synthetic samples from the model's `prepare`, which must not change their values."""
    traits, first = network.traits, network.traits.inputs[0]
    if shape is not None:
        example: Inputs = {first: np.random.default_rng(0).random((3, *shape), np.float32)}
    else:
        length = min(7, traits.max_tokens or 7)
        mask = np.arange(length) < np.maximum(length - np.arange(3)[:, None], 1)
        last = (traits.vocabulary or 2) - 1  # special tokens come first
        arrays = {"input_ids": np.full(mask.shape, last), "attention_mask": mask.astype(np.int64)}
        example = {name: arrays.get(name, np.zeros(mask.shape, np.int64)) for name in traits.inputs}
    batch = network.prepare(get_backend("reference", 1), example)
    given = example[first] if batch.mask is None else example[first][batch.mask]
    if not np.array_equal(batch.values, given) or batch.positions is not None:
        raise InputError(_IN_PREPARE)
    if (sequences := batch.sequences) is not None:
        ragged = (np.diff(sequences.offsets) != sequences.longest).any()
        if sequences.positions[sequences.offsets[:-1]].any() or (ragged and shape is not None):
            raise InputError(_IN_PREPARE)
    if traits.padding_position is not None and batch.sequences is not None:  # the file must serve any batch
        return replace(batch, positions=batch.sequences.positions)
    return batch


def _traced(network: Architecture, batch: Batch) -> Graph:
    """The model with its head. An embedder also gives its hidden states, for sentence-transformers and optimum."""
    tracer = Tracer()
    ops, symbolic = cast(Backend, tracer), InputSignature(batch, dynamic_axes=False).symbolic(tracer)
    if symbolic.sequences and batch.sequences and network.traits.inputs[0] != "input_ids":
        sizes = {"count": symbolic.values.shape[0], "longest": batch.sequences.longest}
        symbolic = replace(symbolic, sequences=replace(symbolic.sequences, **sizes))
    try:
        result = network.forward(ops, symbolic)
    except (TypeError, AttributeError) as error:  # a Size was used as a number, or a Value as an array
        raise UntraceableError(BATCH_DEPENDENT) from error
    tracer.end_stage(result if network.head is None else network.head.forward(ops, result))
    graph = tracer.graph()
    pooled = [node.inputs[0] for node in graph.nodes if node.op == "pool_tokens"]
    results = (graph.result, *pooled[:1]) if network.traits.task == "embeddings" else (graph.result,)
    return passes.simplify(replace(graph, stages=(replace(graph.stages[0], result=results),)))


def _lowered_outputs(lowering: Lowering, traits: Traits, batch: Batch, graph: Graph) -> dict[str, _Output]:
    """The ONNX outputs by name, with the model's own result first."""
    g = lowering.g
    inputs, mask = _lowered_inputs(g, traits, batch)
    if lowering.per_sample:
        names = [g.per_sample(inputs["values"], lambda sample: lowering(graph, inputs | {"values": sample})[0])]
    else:
        names = lowering(graph, inputs)

    def output(value: Value, name: str, per_token: bool) -> _Output:
        if not is_static(value.shape[1:]):
            raise UntraceableError(BATCH_DEPENDENT)
        sizes: Any = value.shape[1:]
        if mask and same_size(value.shape[0], Size.named("tokens")):
            return _Output(_padded(g, name, mask), ("batch", "length", *sizes))
        if per_token and batch.sequences:
            sizes = (batch.sequences.longest, *sizes)
            name = g("Reshape", name, [-1, *sizes])
        return _Output(name, ("batch", *sizes))

    keys = (_OUTPUTS.get(traits.task, "logits"), _HIDDEN_STATES)
    results = zip(keys, graph.result, names, strict=False)
    return {key: output(value, name, key == _HIDDEN_STATES) for key, value, name in results}


def _lowered_inputs(g: GraphBuilder, traits: Traits, batch: Batch) -> tuple[dict[str, Any], str | None]:
    """The traced graph's inputs, computed from the file's as `prepare` computes them; and for tokens, their mask."""
    first = traits.inputs[0]
    if first != "input_ids":
        if batch.sequences is None:
            return {"values": first}, None
        lengths = g("Expand", [batch.sequences.longest], g("Shape", first, end=1))
        return {"values": first, **_sequence_inputs(PaddedSequences(g, lengths, ragged=False))}, None
    mask = g("Cast", "attention_mask", to=BOOL) if "attention_mask" in traits.inputs else g("Equal", first, first)
    padded = {"values": first, "token_types": "token_type_ids"}
    if traits.padding_position is not None:
        padding_id, row = traits.padding_position
        padding = g("Equal", first, padding_id)
        counted = g("Sub", g("CumSum", g("Cast", g("And", mask, g("Not", padding)), to=INT64), 1), 1)
        padded["positions"] = g("Where", padding, row, counted)
    inputs = {key: g("Compress", name, g("Reshape", mask, [-1])) for key, name in padded.items()}
    lengths = g("ReduceSum", g("Cast", mask, to=INT64), [1], keepdims=0)
    return inputs | _sequence_inputs(PaddedSequences(g, lengths, ragged=True)), mask


def _sequence_inputs(sequences: PaddedSequences) -> dict[str, Any]:
    return {
        "sequences": sequences,
        "sequences.offsets": sequences.offsets,
        "sequences.positions": sequences.token_index(1),
    }


def _padded(g: GraphBuilder, tokens: str, mask: str) -> str:
    """Each token's row at its place in [batch, length]. The rows of padding are zeros."""
    kept = g("Cast", mask, to=INT64)
    rows = g("Mul", g("Reshape", g("CumSum", g("Reshape", kept, [-1]), 0), g("Shape", kept)), kept)
    return g("Gather", g("Pad", tokens, [1, 0, 0, 0]), rows)


def _takes_any_image_size(network: Architecture, shape: tuple[int, ...]) -> bool:
    """Whether the model takes a larger image, and no node of its graph then has another constant."""
    if len(shape) != 3:
        return False
    try:
        batch = _example_batch(network, (shape[0], 2 * shape[1], 3 * shape[2]))
    except InputError:
        return False
    graph = graph_of(network, batch)
    if batch.sequences is not None or "values" not in graph.inputs or is_static(graph.inputs["values"].shape[1:]):
        return False
    constants = (n.output.shape[1:] if n.op == "reshape" else tuple(n.arguments.values()) for n in graph.nodes)
    return all(map(is_static, constants))
