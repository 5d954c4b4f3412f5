"""Passes that keep static activations in int8 from one convolution to the next, through residuals and max pooling."""

from __future__ import annotations

import numpy as np

from quantkit.backends import Backend, Tensor
from quantkit.backends.protocol import Int8Images
from quantkit.graph.gradients.tape import recorded
from quantkit.graph.ir import Graph, Node, Value
from quantkit.quant import InputPlan
from quantkit.quant.arrays import namespace


def round_residuals(graph: Graph) -> Graph:
    """Round each residual that a convolution with `int8_residual` also reads. This is part of the model's result."""
    plans = {
        node.arguments["x"]: plan
        for node in graph.nodes
        if node.op == "conv" and (plan := node.layer.int8_input) and plan.int8_residual
    }

    def change(node: Node) -> list[Node]:
        if node.op != "conv" or (residual := node.arguments["residual"]) not in plans:
            return [node]
        rounding = Node("round_static", {"x": residual, "plan": plans[residual]}, (Value(residual.shape),))
        return [rounding, node.with_arguments(residual=rounding.output)]

    return graph.rewritten(change)


@np.errstate(all="ignore")
def round_static(ops: Backend, x: Tensor, plan: InputPlan) -> Tensor:
    """Quantize with the plan's static scale as the kernels do, and dequantize. What is not finite becomes NaN."""
    if isinstance(x, Int8Images):
        return x
    xp, scale = namespace(x), np.float32(plan.scale)
    y = x * (1 / scale if scale >= np.finfo(np.float32).tiny else np.float32(0))
    xp.clip(xp.rint(y, out=y), (-128 if plan.affine else -127) - plan.zero_point, 127 - plan.zero_point, out=y)
    y *= scale
    y += x * 0
    return recorded(y, [x], lambda dy: [dy])


def quantize_in_producers(graph: Graph) -> Graph:
    """Let a convolution quantize its output, where every reader would do so with one scale. No result changes."""
    leaving = {value for state in graph.states for value in state}

    def shared_plan(value: Value) -> InputPlan | None:
        plans = {plan_of(reader, value) for reader in graph.consumers[value]}
        return plans.pop() if len(plans) == 1 and value not in leaving else None

    def plan_of(reader: Node, value: Value) -> InputPlan | None:
        if reader.op == "conv_with_ranges":
            return None if reader.arguments["residual"] is value else reader.layer.int8_input
        if reader.op == "pool_pixels" and reader.arguments["spec"].kind == "max":  # rounding keeps the values' order
            return shared_plan(reader.output)
        return reader.arguments["plan"] if reader.op == "round_static" else None

    def change(node: Node) -> list[Node]:
        return [node.with_arguments(output_plan=shared_plan(node.output)) if node.op == "conv_with_ranges" else node]

    return graph.rewritten(change)
