"""`quantkit bench`: the speed of a quantized model beside its float model, in interleaved runs."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from quantkit import nn
from quantkit.architectures import Traits
from quantkit.architectures.generation import decode
from quantkit.architectures.model import Model
from quantkit.backends import Backend, get_backend
from quantkit.backends.timing import TimedBackend
from quantkit.base import atomic, progress
from quantkit.base.errors import InputError, check_count
from quantkit.base.paths import user_path
from quantkit.data import DataOptions, collate, open_samples
from quantkit.evaluation.memory import required_bytes
from quantkit.formats.gguf.container import is_gguf
from quantkit.formats.onnx.runner import OnnxRunner
from quantkit.workflows.evaluate import environment
from quantkit.workflows.load import runnable_model
from quantkit.workflows.model_pair import ModelPair, open_pair, with_recorded_data
from quantkit.workflows.options import LoadOptions
from quantkit.workflows.outputs import find_quantized_model
from quantkit.workflows.quantize import quantize


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    amount: int
    seconds: Callable[[Any], float]  # times one run of a Model or an OnnxRunner


def bench(
    model: str | Path | None = None,
    *,
    against: str | Path | None = None,
    preset: str | None = None,
    revision: str | None = None,
    config: str | Path | None = None,
    architecture: str | None = None,
    adapter: str | Path | None = None,
    backend: str = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
    tokens: int | None = None,
    new_tokens: int = 128,
    repeats: int = 5,
    profile: bool = False,
    data: str | Path | None = None,
) -> dict[str, Any]:
    """Measure the speed of both models. A float `model` is first quantized with `preset` in a temporary folder.

    An ONNX file runs in ONNX Runtime. Every other model, the float one included, runs on quantkit's engine.
    """
    for flag, count in (
        ("--batch-size", batch_size),
        ("--tokens", tokens),
        ("--new-tokens", new_tokens),
        ("--repeats", repeats),
    ):
        check_count(flag, 1 if count is None else count, high=2**20)
    model, loading = find_quantized_model(model), LoadOptions(revision, config, architecture, adapter)
    with atomic.temporary_folder() as scratch:
        is_alone = against is None and not is_gguf(user_path(model))
        checkpoint = replace(loading, adapter=None).open(model) if is_alone else None
        if checkpoint and checkpoint.record is None and not checkpoint.foreign_quantization():
            samples: dict[str, Any] = {"data": data} if data and (checkpoint.graph or loading.torch_builder()) else {}
            name = scratch / checkpoint.location.name
            model = quantize(model, name, preset=preset, threads=threads, **vars(loading), **samples)
            loading = replace(loading, revision=None)
        elif preset is not None:
            raise InputError("--preset is for a float model, and this one is already quantized.")
        pair = open_pair(model, against, loading, threads, DataOptions(data))
        original = pair.original.network
        ops, quantized, runtime = _quantized_side(pair, backend, threads, batch_size, profile)
        models = {"float": runnable_model(pair.original, ops, threads), "quantized": quantized}
        workloads = _workloads(pair, batch_size, tokens, new_tokens, data)
        with progress.track("Timing", len(workloads) * (repeats + 1)) as advance:
            results = [_timed(workload, models, repeats, advance) for workload in workloads]
        if profile:
            for result, workload in zip(results, workloads, strict=True):
                result["profile"] = {side: _profile(workload, cast(Model, one)) for side, one in models.items()}
    facts = {"model": pair.name, "task": original.traits.task, "runtime": runtime}
    return facts | {"results": results, "environment": environment(ops)}


def _quantized_side(
    pair: ModelPair, backend: str, threads: int | None, batch_size: int | None, profile: bool
) -> tuple[Backend, Model | OnnxRunner, str]:
    """The float model's backend, the quantized model, and the name of the runtime that runs it."""
    if isinstance(pair.runner, OnnxRunner):
        if profile:
            raise InputError(f"{pair.name}: --profile times quantkit's operations, and ONNX Runtime runs this model.")
        # ONNX Runtime runs on the CPU, so the float model does too unless a backend is named.
        return get_backend("native" if backend == "auto" else backend, threads), pair.runner, "ONNX Runtime"
    if pair.quantized_network is None:
        raise InputError(f"{pair.name}: quantkit cannot run this model, so it cannot be timed.")
    layers = (layer for layer in pair.quantized_network.modules() if isinstance(layer, nn.Weighted))
    if any(layer.fake_quantize or layer.runs_dequantized for layer in layers):
        raise InputError(
            f"{pair.name}: quantkit has no kernels for some of its types, and only emulates them in float32. "
            "Time it in its own runtime."
        )
    ops = get_backend(
        backend, threads, required_bytes([pair.original.network, pair.quantized_network], batch_size, "cuda")
    )
    if pair.checkpoint is None:
        progress.note("This model is timed on quantkit's kernels. Its speed in llama.cpp or vLLM will differ.")
    return ops, Model(pair.quantized_network, ops), "quantkit"


def _workloads(
    pair: ModelPair, batch: int | None, tokens: int | None, new: int, data: str | Path | None
) -> list[Workload]:
    traits = pair.original.network.traits
    max_tokens = traits.max_tokens or 2**31

    def random_ids(rows: int, length: int) -> dict[str, np.ndarray]:
        return {"input_ids": np.random.default_rng(0).integers(traits.vocabulary or 1, size=(rows, length))}

    generates = traits.is_causal_lm
    if generates and pair.runner:  # an ONNX file is run with no KV cache, for every token's logits
        batch, tokens = batch or 1, tokens or min(512, max_tokens)
        return [
            Workload(f"prompt, {tokens} tokens", "tokens", batch * tokens, partial(_forward, random_ids(batch, tokens)))
        ]
    if generates:
        batch, tokens, new = batch or 1, tokens or min(512, max_tokens), min(new, max_tokens - 1)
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
    if traits.takes_text:
        batch, tokens = batch or 8, tokens or min(128, max_tokens)
        inputs = random_ids(batch, tokens)
        inputs["input_ids"][:, -1] = (*traits.eos_tokens, 0)[0]  # which BART's classifier reads
        return [
            Workload(f"batch of {batch}, {tokens} tokens", "texts", batch, partial(_forward, inputs)),
            *_decoding(traits, inputs, new),
        ]
    batch = batch or (1 if traits.is_speech_recognizer else min(traits.max_batch or 8, 8))
    first = next(iter(open_samples(pair.folder, traits, with_recorded_data(pair, DataOptions(data)))))
    inputs = {name: array for name, array in collate([first.inputs] * batch).items() if name in traits.inputs}
    return [Workload(f"batch of {batch}", "inputs", batch, partial(_forward, inputs)), *_decoding(traits, inputs, new)]


def _decoding(traits: Traits, inputs: dict[str, np.ndarray], new: int) -> list[Workload]:
    """An encoder-decoder's generation, after it has read `inputs`."""
    if traits.decoding is None:
        return []
    new, batch = min(new, (traits.decoding.max_tokens or 2**31) - 1), len(inputs[traits.inputs[0]])
    return [Workload(f"decode, {new} tokens", "tokens", batch * new, partial(decoding_seconds, inputs, new))]


def _forward(inputs: dict[str, np.ndarray], model: Model | OnnxRunner) -> float:
    mask = {"attention_mask": np.ones_like(inputs["input_ids"])} if "input_ids" in inputs else {}
    start = time.perf_counter()
    if isinstance(model, OnnxRunner):
        model.run(mask | inputs)
    else:
        model(**inputs)
    return time.perf_counter() - start


def decoding_seconds(inputs: dict[str, np.ndarray], steps: int, model: Model) -> float:
    """The time to decode `steps` tokens after the first. With no steps, the time to the first token."""
    start = time.perf_counter()
    for index, _ in enumerate(decode(model.network, model.backend, inputs, steps + 1)):
        if steps and index == 0:
            start = time.perf_counter()
    return time.perf_counter() - start


def _timed(
    workload: Workload, models: Mapping[str, Model | OnnxRunner], repeats: int, advance: progress.Advance
) -> dict[str, Any]:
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
    profiled = Model(model.network, cast(Backend, timed))
    model.network.release()
    workload.seconds(profiled)
    timed.seconds.clear()
    timed.calls.clear()
    workload.seconds(profiled)
    model.network.release()
    total = sum(timed.seconds.values())
    return [
        {"operation": name, "calls": timed.calls[name], "seconds": seconds, "share": seconds / total}
        for name, seconds in sorted(timed.seconds.items(), key=lambda item: -item[1])
    ]
