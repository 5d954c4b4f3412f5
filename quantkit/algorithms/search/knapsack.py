"""Choosing one option for each layer, for the least summed error within a size: a multiple-choice knapsack."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_CELLS = 20_000  # sizes are counted in so many steps, rounded up


class Option(NamedTuple):
    size: int
    error: float


def smallest(layers: Sequence[Sequence[Option]]) -> list[int]:
    return [options.index(min(options)) for options in layers]


def best_within(layers: Sequence[Sequence[Option]], size: int) -> list[int]:
    """The index of each layer's chosen option. Where nothing fits, the smallest choice."""
    floors = [min(options).size for options in layers]
    room = size - sum(floors)
    if room <= 0:
        return smallest(layers)
    best = [min(range(len(options)), key=lambda index: options[index][::-1]) for options in layers]
    if sum(options[index].size for options, index in zip(layers, best, strict=True)) <= size:
        return best
    step = -(-room // _CELLS)
    costs = [
        [-(-(option.size - floor) // step) for option in options] for options, floor in zip(layers, floors, strict=True)
    ]
    least, taken = np.zeros(room // step + 1), []  # the least error within each count of steps
    for options, steps in zip(layers, costs, strict=True):
        totals = np.full((len(options), len(least)), np.inf)
        for index, cost in enumerate(steps):
            totals[index, cost:] = least[: max(len(least) - cost, 0)] + options[index].error
        taken.append(totals.argmin(axis=0).astype(np.int8))
        least = totals.min(axis=0)
    picks, cell = [], len(least) - 1
    for choices, steps in zip(reversed(taken), reversed(costs), strict=True):
        picks.append(int(choices[cell]))
        cell -= steps[picks[-1]]
    return _with_rest_spent(layers, picks[::-1], size)


def _with_rest_spent(layers: Sequence[Sequence[Option]], picks: list[int], size: int) -> list[int]:
    """Rounding sizes up leaves some bytes over. Each in turn, make the change that gains the most and still fits."""
    while True:
        chosen = [options[pick] for options, pick in zip(layers, picks, strict=True)]
        room = size - sum(option.size for option in chosen)
        gain, layer, index = max(
            (own.error - option.error, layer, index)
            for layer, (own, options) in enumerate(zip(chosen, layers, strict=True))
            for index, option in enumerate(options)
            if option.size - own.size <= room
        )
        if not gain > 0:
            return picks
        picks[layer] = index
