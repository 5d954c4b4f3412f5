"""`quantkit bench`: the speed of a quantized model beside its float model, in interleaved runs."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from quantkit.architectures.generation import decode
from quantkit.architectures.model import Model
from quantkit.backends import Backend, get_backend
from quantkit.backends.timing import TimedBackend
from quantkit.base import atomic, progress
from quantkit.base.errors import InputError, check_count
from quantkit.checkpoint import open_checkpoint
from quantkit.data import DataOptions, collate, open_samples
from quantkit.evaluation.memory import whole_bytes
from quantkit.workflows.evaluate import environment
from quantkit.workflows.load import ready
from quantkit.workflows.outputs import the_quantized_model
from quantkit.workflows.quantize import quantize
from quantkit.workflows.subjects import Pair, open_pair


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    amount: int
    seconds: Callable[[Model], float]


def bench(
    model: str | Path | None = None,
    *,
    against: str | Path | None = None,
    preset: str | None = None,
    revision: str | None = None,
    config: str | Path | None = None,
    architecture: str | None = None,
    backend: str = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
    tokens: int | None = None,
    new_tokens: int = 128,
    repeats: int = 5,
    profile: bool = False,
    data: str | Path | None = None,
) -> dict[str, Any]:
    """Median speeds. A float `model` is first quantized with `preset`, into a temporary folder."""
    for flag, count in (
        ("--batch-size", batch_size),
        ("--tokens", tokens),
        ("--new-tokens", new_tokens),
        ("--repeats", repeats),
    ):
        check_count(flag, 1 if count is None else count, high=2**20)
    model = the_quantized_model(model)
    with atomic.temporary_folder() as scratch:
        if against is None and (checkpoint := open_checkpoint(model, revision, config)).record is None:
            name = scratch / checkpoint.location.name
            model = quantize(
                model, name, preset=preset, revision=revision, config=config, architecture=architecture, threads=threads
            )
            revision = None
        elif preset is not None:
            raise InputError("--preset is for a float model, and this one is already quantized.")
        pair = open_pair(model, against, revision, config, architecture, threads)
        original = pair.original.network
        if pair.checkpoint is None or pair.network is None:
            raise InputError(f"{pair.name}: only a model that quantkit quantized can be timed.")
        ops = get_backend(backend, threads, whole_bytes([original, pair.network], batch_size, "cuda"))
        models = {"float": ready(pair.original, ops, threads), "quantized": Model(pair.network, ops)}
        workloads = _workloads(pair, batch_size, tokens, new_tokens, data)
        with progress.track("Timing", len(workloads) * (repeats + 1)) as advance:
            results = [_timed(workload, models, repeats, advance) for workload in workloads]
        if profile:
            for result, workload in zip(results, workloads, strict=True):
                result["profile"] = {side: _profile(workload, one) for side, one in models.items()}
    return {"model": pair.name, "task": original.traits.task, "results": results, "environment": environment(ops)}


def _workloads(pair: Pair, batch: int | None, tokens: int | None, new: int, data: str | Path | None) -> list[Workload]:
    traits = pair.original.network.traits
    most = traits.max_tokens or 2**31

    def random_ids(rows: int, length: int) -> dict[str, np.ndarray]:
        return {"input_ids": np.random.default_rng(0).integers(traits.vocabulary or 1, size=(rows, length))}

    if traits.task == "causal-lm":
        batch, tokens, new = batch or 1, tokens or min(512, most), min(new, most - 1)
        return [
            Workload(
                f"prompt, {tokens} tokens",
                "tokens",
                batch * tokens,
                partial(decoding_seconds, random_ids(batch, tokens), 0),
            ),
            Workload(
                f"decode, {new} tokens", "tokens", batch * new, partial(decoding_seconds, random_ids(batch, 1), new)
            ),
        ]
    if traits.inputs[0] == "input_ids":
        batch, tokens = batch or 8, tokens or min(128, most)
        return [
            Workload(f"batch of {batch}, {tokens} tokens", "texts", batch, partial(_forward, random_ids(batch, tokens)))
        ]
    batch = batch or (1 if traits.task == "speech-ctc" else 8)
    first = next(iter(open_samples(pair.folder, traits, DataOptions(data))))
    inputs = collate([first.inputs] * batch)
    return [Workload(f"batch of {batch}", "inputs", batch, partial(_forward, inputs))]


def _forward(inputs: dict[str, np.ndarray], model: Model) -> float:
    start = time.perf_counter()
    model(**inputs)
    return time.perf_counter() - start


def decoding_seconds(inputs: dict[str, np.ndarray], steps: int, model: Model) -> float:
    """The time of `steps` steps after the first token; with none, the time until that token."""
    start = time.perf_counter()
    for index, _ in enumerate(decode(model.network, model.backend, inputs, steps + 1)):
        if steps and index == 0:
            start = time.perf_counter()
    return time.perf_counter() - start


def _timed(workload: Workload, models: dict[str, Model], repeats: int, advance: progress.Advance) -> dict[str, Any]:
    rounds = []
    for _ in range(repeats + 1):
        rounds.append({side: workload.seconds(model) for side, model in models.items()})
        advance(1)
    # The first round packs the weights and warms the caches.
    speeds = {side: workload.amount / statistics.median(times[side] for times in rounds[1:]) for side in models}
    return {
        "name": workload.name,
        "unit": f"{workload.unit}/s",
        **speeds,
        "speedup": speeds["quantized"] / speeds["float"],
    }


def _profile(workload: Workload, model: Model) -> list[dict[str, Any]]:
    timed = TimedBackend(model.backend)
    watched = Model(model.network, cast(Backend, timed))
    model.network.release()
    workload.seconds(watched)
    timed.seconds.clear()
    timed.calls.clear()
    workload.seconds(watched)
    model.network.release()
    total = sum(timed.seconds.values())
    return [
        {"operation": name, "calls": timed.calls[name], "seconds": seconds, "share": seconds / total}
        for name, seconds in sorted(timed.seconds.items(), key=lambda item: -item[1])
    ]
