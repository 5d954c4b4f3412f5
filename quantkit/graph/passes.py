"""Passes. Each takes a graph, and returns one that gives the same result with less work or less memory."""

from __future__ import annotations

from dataclasses import replace

from quantkit.graph.int8_images import quantize_in_producers
from quantkit.graph.ir import Graph, Node, Stage, Value, substituted, values_in
from quantkit.graph.primitives import PRIMITIVES

# Each output row of these depends on the same row of their inputs, and on no other.
_ROW_WISE = ("linear", "norm", "activate", "add", "multiply", "scale", "concat")
# The result of these is a new buffer that no other value shares.
_ALLOCATING = ("conv_with_ranges", "pool_pixels", "norm", "activate", "add", "multiply", "round_static")


def simplify(graph: Graph) -> Graph:
    """The passes that add or remove nodes. Observers, exports and calibration see their result."""
    return prune_to_pooled_token(fuse_activations(graph), "first")


def optimize(graph: Graph) -> Graph:
    """The passes for a run with no observers. They work within a stage, so stages can still run one by one."""
    return quantize_in_producers(reuse_buffers(propagate_min_max(graph)))


def merge_stages(graph: Graph) -> Graph:
    """One stage with all the nodes, for a run that need not stop between blocks."""
    return replace(graph, stages=(Stage(tuple(graph.nodes), graph.result),))


def fuse_activations(graph: Graph) -> Graph:
    """Move an activation function into the matmul or convolution whose only consumer it is."""
    results = {value for stage in graph.stages for value in values_in(stage.result)}

    def sole_producer(value: Value) -> Node | None:
        alone = len(graph.consumers[value]) == 1 and value not in results
        return graph.producers.get(value) if alone else None

    changed: dict[Node, list[Node]] = {}
    for stage in graph.stages:
        for node in stage.nodes:
            last = sole_producer(node.inputs[0]) if node.op == "activate" else None
            matmul = sole_producer(last.inputs[0]) if last and last.op == "reshape" else last
            if last and matmul and matmul in stage.nodes and _takes_activation(matmul):
                changed[matmul] = [matmul.with_arguments(activation=node.arguments["activation"])]
                changed[last] = [replace(changed.get(last, [last])[0], outputs=node.outputs)]
                changed[node] = []
    return graph.rewritten(lambda node: changed.get(node, [node]))


def _takes_activation(node: Node) -> bool:
    """A gated layer applies its activation to the gate, and not to its result."""
    if node.op not in ("linear", "conv") or node.arguments["activation"] is not None:
        return False
    return node.op == "conv" or not node.layer.gated


def prune_to_pooled_token(graph: Graph, mode: str) -> Graph:
    """Where only each sequence's "first" or "last" row is read, compute only that row, from the last attention on."""
    pools = [node for node in graph.nodes if node.op == "pool_tokens" and node.arguments["mode"] == mode]
    pruned, outputs = set(pools), set(values_in(graph.result))
    for node in reversed(list(graph.nodes)):
        consumers = graph.consumers[node.output]
        if _is_row_wise(node) and consumers and pruned.issuperset(consumers) and node.output not in outputs:
            pruned.add(node)
    pooled_rows: dict[Value, Value] = {}
    renamed: dict[Value, Value] = {}

    def pooled_rows_of(value: Value) -> Value:
        return pooled_rows.setdefault(value, Value((pools[0].output.shape[0], *value.shape[1:])))

    def change(node: Node) -> list[Node]:
        node, is_pruned = _with_values(node, renamed), node in pruned
        if not is_pruned:
            return [node]
        sources = node.inputs[:1] if node.op == "pool_tokens" else dict.fromkeys(node.inputs)
        missing = [value for value in sources if value not in pooled_rows]
        nodes = [replace(pools[0].with_arguments(x=value), outputs=(pooled_rows_of(value),)) for value in missing]
        if node.op == "pool_tokens":
            renamed[node.output] = pooled_rows[node.inputs[0]]
            return nodes
        renamed[node.output] = output = pooled_rows_of(node.output)
        pooled_rows[output] = output
        return [*nodes, replace(_with_values(node, pooled_rows), outputs=(output,))]

    stages = graph.rewritten(change).stages
    return replace(graph, stages=tuple(replace(stage, result=substituted(stage.result, renamed)) for stage in stages))


def _is_row_wise(node: Node) -> bool:
    return node.op in _ROW_WISE and len(node.output.shape) == 2


def _with_values(node: Node, values: dict[Value, Value]) -> Node:
    return node.with_arguments(**{name: substituted(argument, values) for name, argument in node.arguments.items()})


def propagate_min_max(graph: Graph) -> Graph:
    """Hand each image's range from one convolution to the next, which then quantizes its input with no extra pass."""
    stages = {node: stage for stage in graph.stages for node in stage.nodes}
    ranges = {node: Value() for node in graph.nodes if node.op == "conv"}

    def change(node: Node) -> list[Node]:
        if node.op != "conv":
            return [node]
        producer = graph.producers.get(node.inputs[0])
        known = ranges.get(producer) if producer and stages[producer] is stages[node] else None
        arguments = {**node.arguments, "in_place": False, "ranges": known}
        return [replace(node, op="conv_with_ranges", arguments=arguments, outputs=(node.output, ranges[node]))]

    return graph.rewritten(change)


def reuse_buffers(graph: Graph) -> Graph:
    """Let a convolution write its result over its residual, where nothing reads that residual afterwards."""
    stages = {node: stage for stage in graph.stages for node in stage.nodes}

    def change(node: Node) -> list[Node]:
        residual = node.arguments["residual"] if node.op == "conv_with_ranges" else None
        if residual not in graph.last_uses[node]:
            return [node]
        producer = graph.producers[residual]
        viewed = any(
            consumer.op in (*PRIMITIVES, "reshape", "python", "experts") for consumer in graph.consumers[residual]
        )
        owned = producer.op in _ALLOCATING and stages[producer] is stages[node] and not viewed
        return [node.with_arguments(in_place=owned)]

    return graph.rewritten(change)
