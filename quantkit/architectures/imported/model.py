"""An imported graph as an `Architecture`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit import nn
from quantkit.architectures.base import Architecture, Batch
from quantkit.architectures.batch import token_batch
from quantkit.architectures.config import Config
from quantkit.architectures.imported.fusion import use_kernels
from quantkit.architectures.imported.interface import Interface, read_interface
from quantkit.architectures.imported.layers import extract_layers, quantizable_tensors
from quantkit.architectures.imported.onnx_graph import OnnxGraph
from quantkit.architectures.imported.program import Operator, Program
from quantkit.architectures.imported.schedule import Block, schedule
from quantkit.architectures.imported.steps import Dense
from quantkit.architectures.pipeline import embedding_head
from quantkit.backends import Backend, Tensor, on_backend, on_host
from quantkit.base.errors import InputError, brief
from quantkit.graph.ir import Graph, Node, Stage, Value
from quantkit.quant.roles import TensorInfo
from quantkit.quant.sources import WeightSource


@dataclass(frozen=True, eq=False)
class GraphBatch(Batch):
    """`values` has the graph's inputs by name, on the host."""

    count: int = 0  # of samples, not counting those that fill a batch of fixed size


class ImportedModel(Architecture):
    has_kv_cache = False

    def __init__(
        self,
        interface: Interface,
        blocks: list[Block],
        results: list[str],
        head: nn.Linear | None,
        pooling: nn.Module | None,
    ) -> None:
        self.interface, self.traits = interface, interface.traits
        self.blocks: list[Block] = blocks
        self.results, self.head, self.pooling = tuple(results), head, pooling

    def prepare(self, ops: Backend, inputs: Mapping[str, np.ndarray]) -> GraphBatch:
        first = inputs[self.traits.inputs[0]]
        if not first.size:
            raise InputError(f"{self.traits.inputs[0]} must not be empty, and is of shape {list(first.shape)}.")
        is_text = self.interface.samples == "input_ids" and not self.traits.outputs
        tokens = token_batch(ops, inputs, self.traits) if is_text else Batch(None)
        return GraphBatch(
            self.interface.feed(inputs), tokens.sequences, mask=tokens.mask, count=len(np.atleast_1d(first))
        )

    def given_graph(self) -> Graph:
        batch, names = Value(), [each.name for each in self.interface.inputs]
        values = {name: Value() for name in names}
        stages = [Stage((Node("python", {"function": _inputs, "batch": batch}, tuple(values.values())),), ())]
        for block in self.blocks:
            nodes = []
            for step in block.steps:
                inputs = [values[name] for name in step.inputs]
                values |= {name: Value() for name in step.outputs}
                nodes.append(step.node(inputs, tuple(values[name] for name in step.outputs)))
            stages.append(Stage(tuple(nodes), tuple(values[name] for name in block.result)))
        results = tuple(Value() for _ in self.results)
        arguments = {
            "function": self._task_outputs,
            "batch": batch,
            "values": tuple(values[name] for name in self.results),
        }
        stages.append(Stage((Node("python", arguments, results),), results if self.traits.outputs else results[0]))
        return Graph({"batch": batch}, tuple(stages))

    def _task_outputs(self, ops: Backend, batch: GraphBatch, values: tuple[Any, ...]) -> Any:
        outputs = self.task_outputs(ops, batch, values)
        return outputs[0] if self.traits.outputs and len(outputs) == 1 else outputs

    def task_outputs(self, ops: Backend, batch: GraphBatch, values: tuple[Any, ...]) -> Tensor:
        """The graph's outputs without padding: one tensor, or a tuple for `traits.outputs`."""
        for name, value in zip(self.interface.outputs, values, strict=True):
            if not hasattr(value, "shape"):
                raise InputError(f"The output {brief(name)} is not a tensor, so it cannot be compared.")
        if outputs := self.traits.outputs:
            filled = batch.count < (self.interface.fixed_batch or 0)
            return tuple(
                on_backend(ops, on_host(ops, value).take(range(batch.count), output.batch_axis))
                if filled and output.batch_axis is not None
                else value
                for output, value in zip(outputs, values, strict=True)
            )
        x = values[0] if values[0].dtype == np.float32 else ops.upload(on_host(ops, values[0]).astype(np.float32))
        if batch.mask is None or len(x.shape) != 3:
            return x[: batch.count]
        lengths = batch.mask.sum(axis=1)
        if x.shape[0] < len(lengths) or x.shape[1] < lengths.max():
            raise InputError(
                f"The output {brief(self.interface.outputs[0])} has no row for each token: {list(x.shape)}."
            )
        rows = np.flatnonzero(np.arange(x.shape[1]) < lengths[:, None])
        tokens = ops.reshape(x, (-1, x.shape[2]))
        tokens = tokens if len(rows) == len(tokens) else ops.take_rows(tokens, ops.upload(rows))
        return tokens if self.pooling is None else self.pooling.forward(ops, tokens, batch)


def _inputs(ops: Backend, batch: GraphBatch) -> Any:
    values = tuple(on_backend(ops, array) for array in batch.values.values())
    return values[0] if len(values) == 1 else values


def import_graph(
    graph: OnnxGraph, tensors: Mapping[str, WeightSource], config: Config
) -> tuple[ImportedModel, dict[str, TensorInfo]]:
    """The network, and the tensors that it can run quantized."""
    interface, program = read_interface(graph, config), Program(graph, tensors)
    extract_layers(program)
    quantizable = quantizable_tensors(program)  # among all outputs, which an export keeps
    traits, program.outputs = interface.traits, list(interface.outputs)
    head, pooling = None, None
    last = program.producers.get(program.outputs[0])
    while isinstance(last, Operator) and last.op == "Identity":
        last = program.producers.get(last.input(0))
    if (traits.is_causal_lm or traits.is_masked_lm) and isinstance(last, Dense):
        head, program.outputs = last.layer, list(last.inputs)
        if head.path in quantizable:
            quantizable[head.path] = replace(quantizable[head.path], role="head")
    elif traits.is_embedder and interface.outputs[0] in ("last_hidden_state", "token_embeddings"):
        pooling = embedding_head(config, config.count("hidden_size", (graph.dims(interface.outputs[0]) or (1,))[-1]))
    program.remove_unused()
    use_kernels(program)
    network = ImportedModel(interface, schedule(program), program.outputs, head, pooling)
    running = {layer.path for layer in network.modules() if isinstance(layer, nn.Weighted)}
    return network, {name: tensor for name, tensor in quantizable.items() if name in running}
