"""A model's graph. It is traced on first use, and then serves every batch with inputs of the same form."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, cast

from quantkit.architectures.batch import Batch
from quantkit.backends import Backend, Sequences, Tensor
from quantkit.graph import passes
from quantkit.graph.int8_images import round_residuals
from quantkit.graph.interpreter import Interpreter
from quantkit.graph.ir import Graph, Value
from quantkit.graph.observers import is_observed
from quantkit.graph.sizes import Dim, Size, same_size
from quantkit.graph.tracer import Tracer, UntraceableError

if TYPE_CHECKING:
    from quantkit.architectures.base import Architecture

_CACHED_SIGNATURES = 32  # a model that needs its input's sizes has a graph for each image size or clip length


def interpreter(network: Architecture, ops: Backend, batch: Batch, by_stage: bool = False) -> Interpreter:
    """The model's graph, ready to run on `batch`. With `by_stage`, its stages are `begin`, each block and `finish`."""
    signature, traced = _traced(network, batch)
    if traced is None:
        return Interpreter(_python_graph(network), ops, {"batch": batch}, {})
    if isinstance(ops, Tracer):  # a larger trace, which runs its own passes
        graph = traced.graph
    elif is_observed():
        graph = traced.observable
    else:
        graph = traced.optimized if by_stage else traced.optimized_whole
    if signature is None:
        return Interpreter(graph, ops, {"batch": batch}, {})
    return Interpreter(graph, ops, signature.inputs, signature.symbols)


def graph_of(network: Architecture, batch: Batch) -> Graph:
    """The model's graph, for analysis. If its forward pass cannot be traced, each stage is one `python` node."""
    traced = _traced(network, batch)[1]
    return _python_graph(network) if traced is None else traced.simplified


def is_differentiable(network: Architecture, batch: Batch) -> bool:
    """Whether a tape sees all that the model computes. An imported or untraceable one also computes on the host."""
    return network.given_graph() is None and _traced(network, batch)[1] is not None


class InputSignature:
    """A batch as a graph's inputs, and the sizes that a graph may rely on.

    Batch sizes and token counts are always symbolic. The other axes of `batch.values` are too, if `dynamic_axes`.
    """

    def __init__(self, batch: Batch, dynamic_axes: bool) -> None:
        self.batch = batch
        self.inputs: dict[str, Any] = {}
        self.symbols: dict[str, Dim] = {}
        self._axes: dict[str, tuple[str | int, ...]] = {}
        self._add_batch(batch, "", dynamic_axes)
        self.inputs |= {f"caches.{index}": cache for index, cache in enumerate(batch.caches.values())}
        for index, tensor in enumerate(batch.memory):
            self._add(f"memory.{index}", tensor, "source.tokens", *tensor.shape[1:])

    def _add_batch(self, batch: Batch, prefix: str, dynamic_axes: bool) -> None:
        sequences, (rows, *sizes), tokens = batch.sequences, batch.values.shape, f"{prefix}tokens"
        is_tokens = sequences is not None and not sizes and same_size(rows, sequences.positions.shape[0])
        others = [f"{prefix}axis{axis}" if dynamic_axes else size for axis, size in enumerate(sizes, 1)]
        self._add(f"{prefix}values", batch.values, tokens if is_tokens else "batch", *others)
        self._add(f"{prefix}token_types", batch.token_types, tokens)
        self._add(f"{prefix}positions", batch.positions, tokens)
        if sequences is not None:
            self._add(f"{prefix}sequences.offsets", sequences.offsets, "offsets")
            self._add(f"{prefix}sequences.positions", sequences.positions, tokens)
            self.inputs[f"{prefix}sequences"] = sequences
            self.symbols |= {"count": sequences.count, f"{prefix}longest": sequences.longest}
        if batch.source is not None:
            self._add_batch(batch.source, f"{prefix}source.", dynamic_axes)

    def _add(self, name: str, tensor: Any, *axes: str | int) -> None:
        if tensor is not None:
            self.inputs[name], self._axes[name] = tensor, axes
            self.symbols |= {axis: size for axis, size in zip(axes, tensor.shape, strict=True) if type(axis) is str}

    @property
    def key(self) -> Hashable:
        """Equal for batches that one graph can run."""
        return tuple(self._axes.items()), tuple(self.batch.caches), self.batch.mask is None, self.batch.is_prefill

    def symbolic(self, tracer: Tracer) -> Batch:
        """The batch with a new input of the tracer's graph in place of each tensor."""
        values = {}
        for name in self.inputs:
            axes = self._axes.get(name, ())
            values[name] = tracer.add_input(name, tuple(Size.named(a) if isinstance(a, str) else a for a in axes))
        caches = {layer: values[f"caches.{index}"] for index, layer in enumerate(self.batch.caches)}
        memory = tuple(values[f"memory.{index}"] for index in range(len(self.batch.memory)))
        return replace(
            _symbolic(self.batch, values, ""), caches=caches, memory=memory, is_prefill=self.batch.is_prefill
        )


def _symbolic(batch: Batch, values: Mapping[str, Value], prefix: str) -> Batch:
    own = {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
    sizes: list[Any] = [Size.named("count"), Size.named(f"{prefix}longest")]
    sequences = batch.sequences and Sequences(own["sequences.offsets"], own["sequences.positions"], *sizes)
    mask: Any = None if batch.mask is None else _HostMask()
    source = batch.source and _symbolic(batch.source, values, f"{prefix}source.")
    return Batch(own["values"], sequences, own.get("token_types"), mask, {}, own.get("positions"), source)


class _HostMask:
    """Stands for `Batch.mask` while tracing. Its values differ between batches, so any use of it ends the trace."""

    def __getattr__(self, name: str) -> NoReturn:
        raise UntraceableError("This model reads `batch.mask` as it runs, which a graph cannot hold.")

    def __eq__(self, other: object) -> NoReturn:
        self.__getattr__("__eq__")


@dataclass(frozen=True, eq=False)
class _Traced:
    graph: Graph

    @cached_property
    def simplified(self) -> Graph:
        return round_residuals(passes.simplify(self.graph))

    @cached_property
    def observable(self) -> Graph:
        """No buffer is overwritten, as an observer may keep the tensors that it is shown."""
        return passes.propagate_min_max(self.simplified)

    @cached_property
    def optimized(self) -> Graph:
        return passes.optimize(self.simplified)

    @cached_property
    def optimized_whole(self) -> Graph:
        return passes.optimize(passes.merge_stages(self.simplified))


def _traced(network: Architecture, batch: Batch) -> tuple[InputSignature | None, _Traced | None]:
    """The most general graph that the forward pass allows, or None where it allows none."""
    cache: dict[Hashable, _Traced | None] = vars(network).setdefault("_traces", {})
    if "given" not in cache:
        cache["given"] = None if (given := network.given_graph()) is None else _Traced(given)
    if cache.get("given"):
        return None, cache["given"]
    for dynamic_axes in (True, False) if type(batch) is Batch else ():
        try:
            signature = InputSignature(batch, dynamic_axes)
        except (AttributeError, ValueError):  # a model's own `prepare` may put anything in a batch
            break
        key = signature.key
        if key not in cache and len(cache) >= _CACHED_SIGNATURES:
            cache.clear()
        traced = cache[key] if key in cache else cache.setdefault(key, _trace(network, signature))
        if traced is not None:
            return signature, traced
    return None, None


def _trace(network: Architecture, signature: InputSignature) -> _Traced | None:
    """Trace the model, or return None on any exception. A real error is raised again when the model runs eagerly."""
    tracer = Tracer()
    ops, batch, x = cast(Backend, tracer), signature.symbolic(tracer), None
    with contextlib.suppress(Exception):
        for index, stage in enumerate(_stages(network)):
            x = stage(ops, x, batch) if index else stage(ops, batch)
            tracer.end_stage(x)
        if isinstance(x, Value):
            graph = tracer.graph()
            return _Traced(passes.prune_to_pooled_token(graph, "last") if batch.is_prefill else graph)
    return None


def _python_graph(network: Architecture) -> Graph:
    """For a model that reads its tensors' values, or a batch of its own kind: its stages run as they are written."""
    tracer = Tracer()
    arguments: Mapping[str, Value] = {"batch": tracer.add_input("batch")}
    for stage in _stages(network):
        (x,) = tracer.add_node("python", [()], {"function": stage, **arguments})
        tracer.end_stage(x)
        arguments = {"x": x, "batch": arguments["batch"]}
    return tracer.graph()


def _stages(network: Architecture) -> list[Any]:
    def finish(ops: Backend, x: Tensor, batch: Batch) -> Tensor:
        y = network.finish(ops, x, batch)
        is_prefill = isinstance(batch, Batch) and batch.is_prefill
        return ops.pool_tokens(y, batch.sequences, "last") if is_prefill and batch.sequences else y

    return [network.begin, *(block.forward for block in network.blocks), finish]
