"""A network's stages, for running one block at a time: the embeddings (`begin`), each block, and `finish`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from quantkit import nn
from quantkit.architectures.base import Architecture, Batch
from quantkit.architectures.tracing import interpreter
from quantkit.backends import Backend
from quantkit.graph.interpreter import State
from quantkit.graph.observers import notify_observers
from quantkit.quant.sources import WeightSource

_MAX_STEPS = 8  # of sequential calibration in one stage, each of which runs the stage again


def stage_count(network: Architecture) -> int:
    return len(network.blocks) + 2


def run_stage(network: Architecture, stage: int, ops: Backend, state: State, batch: Batch) -> State:
    """Run one stage. After the last, observers see the LM head's input, though the costly head itself does not run."""
    state = interpreter(network, ops, batch, by_stage=True).run_stage(stage, state)
    if stage == stage_count(network) - 1 and network.head is not None:
        notify_observers(ops, (network.head,), state[0])
    return state


def stage_module(network: Architecture, stage: int) -> nn.Module:
    """The stage's block, or for the first and the last stage, the whole network."""
    return network.blocks[stage - 1] if 0 < stage <= len(network.blocks) else network


def weighted_layers(module: nn.Module) -> list[nn.Weighted]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Weighted)]


def stage_layers(network: Architecture, stage: int) -> list[nn.Weighted]:
    """The layers that a stage may run. Those outside the blocks count for both the first stage and the last."""
    if 0 < stage <= len(network.blocks):
        return weighted_layers(network.blocks[stage - 1])
    inside = {id(layer) for block in network.blocks for layer in weighted_layers(block)}
    return [layer for layer in weighted_layers(network) if id(layer) not in inside]


def layers_by_input(network: Architecture, stage: int) -> list[tuple[nn.Weighted, ...]]:
    """A stage's linear and convolution layers, grouped where they share an input, as q, k and v do."""
    layers = [layer for layer in stage_layers(network, stage) if not isinstance(layer, nn.Embedding)]
    owner = stage_module(network, stage)
    fused = {id(layer): m.layers for m in owner.modules() if isinstance(m, nn.Fused) for layer in m.layers}
    return list(dict.fromkeys(fused.get(id(layer), (layer,)) for layer in layers))


# A few rows carry most of a classifier's KL, so on a small sample the change in its logits ranks layers better.
_MEASURES = {
    **dict.fromkeys(("causal-lm", "seq2seq-lm", "masked-lm", "speech-ctc", "speech-seq2seq"), "kl"),
    **dict.fromkeys(("embeddings", "zero-shot-image-classification"), "cosine_distance"),
}


def error_metric(network: Architecture) -> str:
    return "relative_squared_error" if network.traits.outputs else _MEASURES.get(network.traits.task, "squared_error")


def with_sources(network: Architecture, sources: Mapping[str, WeightSource]) -> Architecture:
    def change(layer: nn.Module) -> nn.Module:
        return (
            layer.with_source(sources[layer.path])
            if isinstance(layer, nn.Weighted) and layer.path in sources
            else layer
        )

    return network.replace(change)


def sequential_steps(
    network: Architecture, groups: list[tuple[nn.Weighted, ...]], inputs: list[tuple[str, ...]]
) -> list[list[tuple[nn.Weighted, ...]]]:
    """The groups that ran, in steps, each of which is calibrated once those before it are quantized.

    `inputs` has their names in the order in which they ran. The same projection of a layer's experts is one step.
    """
    experts = [module for module in network.modules() if isinstance(module, nn.Experts)] if groups else []
    together = {mlp.down.path: (id(each), "down") for each in experts for mlp in each.mlps}
    together |= {mlp.gate_up.layers[0].path: (id(each), "up") for each in experts for mlp in each.mlps}
    by_name = {tuple(layer.path for layer in group): group for group in groups}
    steps: dict[object, list[tuple[nn.Weighted, ...]]] = {}
    for names in (names for names in inputs if names in by_name):
        steps.setdefault(together.get(names[0], names), []).append(by_name[names])
    ordered, size = list(steps.values()), -(-len(steps) // _MAX_STEPS) or 1
    return [list(itertools.chain(*ordered[start : start + size])) for start in range(0, len(ordered), size)]
