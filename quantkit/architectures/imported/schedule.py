"""Making an imported program ready to run: its regions, its images' layouts, and its blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from quantkit import nn
from quantkit.architectures.imported.program import Operator, Program
from quantkit.architectures.imported.steps import ChangeLayout, Constant, Step

_BLOCK_LAYERS = 4  # the fewest layers in any block but the last; most have no more than twice as many


class Block(nn.Module):
    """Consecutive steps. `result` names the newest float value that it hands on, if there is one."""

    def __init__(self, steps: Sequence[Step], result: tuple[str, ...]) -> None:
        self.steps, self.result = tuple(steps), result


def schedule(program: Program) -> list[Block]:
    steps = _with_layouts(_with_constants(program, _with_regions(program)), program.outputs)
    return _in_blocks(program, steps)


def _with_regions(program: Program) -> list[Step]:
    """The steps, with the remaining nodes gathered into regions. One ends when a kernel needs a value of it."""
    steps: list[Step] = []
    waiting: list[Operator] = []
    pending: set[str] = set()

    def end_region() -> None:
        inside = Counter(name for node in waiting for name in node.inputs)
        outputs = [name for node in waiting for name in node.outputs if program.uses[name] > inside[name]]
        steps.extend([program.region(waiting, outputs)] if waiting else [])
        waiting.clear()
        pending.clear()

    for step in program.steps:
        if isinstance(step, Operator):
            waiting.append(step)
            pending.update(step.outputs)
            continue
        if not pending.isdisjoint(step.inputs):
            end_region()
        steps.append(step)
    end_region()
    return steps


def _with_constants(program: Program, steps: Sequence[Step]) -> list[Step]:
    """The steps, and one for each constant that a kernel reads or that is an output."""
    missing, result = dict(program.constants), []

    def provide(names: Sequence[str]) -> list[Step]:
        return [Constant(name, missing.pop(name)) for name in names if name in missing]

    for step in steps:
        result += [*provide(step.inputs), step]
    return result + provide(program.outputs)


def _with_layouts(steps: Sequence[Step], outputs: Sequence[str]) -> list[Step]:
    """The steps, with each image kept channels last from one kernel to the next, and moved only where it must be."""
    result: list[Step] = []
    ranks: dict[str, int] = {}  # of the values that exist with their channels last
    only_last: set[str] = set()

    def in_layout(name: str, channels_last: bool, rank: int = 4) -> str:
        last = f"{name} (channels last)"
        if channels_last and name not in ranks:
            ranks[name] = rank
            result.append(ChangeLayout(True, rank).at([name], [last]))
        elif not channels_last and name in only_last:
            only_last.remove(name)
            result.append(ChangeLayout(False, ranks[name]).at([last], [name]))
        return last if channels_last else name

    for step in steps:
        layouts, rank = step.channels_last, step.image_rank
        if layouts is None:
            found = {ranks.get(name, 0) for name in step.inputs}
            rank = found.pop() if len(found) == 1 else 0
            layouts = (bool(rank), bool(rank))
        inputs = [in_layout(name, layouts[0], rank) for name in step.inputs]
        if layouts[1]:
            ranks |= dict.fromkeys(step.outputs, rank)
            only_last.update(step.outputs)
        result.append(step.at(inputs, [in_layout(name, layouts[1]) for name in step.outputs]))
    for name in outputs:
        in_layout(name, False)
    return result


def _in_blocks(program: Program, steps: Sequence[Step]) -> list[Block]:
    """Cut the steps where the fewest values are live, which in a residual network is between its own blocks."""
    graph = program.graph
    last_reads = {name: index for index, step in enumerate(steps) for name in step.inputs}
    last_reads |= dict.fromkeys(program.outputs, len(steps))
    matrices = [
        [each.path for each in step.modules() if isinstance(each, nn.Weighted) and not isinstance(each, nn.Embedding)]
        for step in steps
    ]
    last_runs = {path: index for index, paths in enumerate(matrices) for path in paths}
    live: dict[str, None] = {}
    ends: list[tuple[int, int, int, tuple[str, ...]]] = []  # where a block may end: live values, index, layers, result
    layers = shared_until = 0
    for index, step in enumerate(steps):
        live |= dict.fromkeys(name for name in step.outputs if name in last_reads)
        for name in step.inputs:
            if last_reads[name] == index:
                live.pop(name, None)
        layers += bool(matrices[index])
        # Calibration quantizes a weight after its block, so that block must have all of its inputs.
        shared_until = max([shared_until, *(last_runs[path] for path in matrices[index])])
        if index == len(steps) - 1 or (index >= shared_until and all(map(graph.is_tensor, live))):
            newest = next(
                (name for name in reversed(live) if graph.is_float(name.removesuffix(" (channels last)"))), None
            )
            ends.append((len(live), index + 1, layers, (newest,) if newest else ()))
    blocks, start, done = [], 0, 0
    while start < len(steps):
        ends = [end for end in ends if end[2] >= done + _BLOCK_LAYERS] or ends[-1:]
        near = [end for end in ends if end[2] <= ends[0][2] + _BLOCK_LAYERS]
        _, stop, done, result = ends[-1] if ends[0][2] == layers else min(near, key=lambda end: (end[0], -end[1]))
        blocks.append(Block(steps[start:stop], result))
        start = stop
    return blocks
