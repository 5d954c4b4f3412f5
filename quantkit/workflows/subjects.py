"""Opening a quantized model together with the float model that it is measured against."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantkit.architectures import Architecture
from quantkit.architectures.build import Built, build
from quantkit.architectures.registry import Factory
from quantkit.base.errors import InputError
from quantkit.checkpoint import Checkpoint, open_checkpoint
from quantkit.checkpoint.origin import check_origin, find_float
from quantkit.evaluation.runners import Runner
from quantkit.execution import resolve_threads
from quantkit.workflows.outputs import the_quantized_model


@dataclass(frozen=True, eq=False)
class Pair:
    name: str
    original: Built
    content_hash: str  # of the float weights
    folder: Path  # the tokenizer and the preprocessor that both sides use
    nbytes: int  # of the quantized weights
    network: Architecture | None  # the quantized one, where our engine runs it
    checkpoint: Checkpoint | None = None  # the quantized one, where it is quantkit's own
    runner: Runner | None = None  # where another engine runs it
    recipe: dict[str, Any] = field(default_factory=dict)
    arithmetic: str = ""  # what the quantized side computes, in words


def open_pair(
    model: str | Path | None,
    against: str | Path | None = None,
    revision: str | None = None,
    config: str | Path | None = None,
    architecture: str | Factory | None = None,
    threads: int | None = None,
) -> Pair:
    """Both models, verified. `revision` is that of `against` where it is given, and else that of `model`."""
    quantized = open_checkpoint(the_quantized_model(model), None if against else revision, config)
    location = quantized.location
    if quantized.record is None:
        raise InputError(
            f"{location.weights}: not quantized. Run `quantkit quantize` on it, and name what that writes."
        )
    original = find_float(quantized) if against is None else open_checkpoint(against, revision)
    original.require_float()
    threads = resolve_threads(threads)
    quantized.verify(threads)
    if config is None and (changed := quantized.changed_sidecar()):
        raise InputError(f"{location.folder}: {changed} is missing, damaged or edited. Restore it, or quantize again.")
    # A lone file on either side borrows the other's config. One that was quantized with none stays without.
    if location.folder is None and quantized.record.files:
        quantized = quantized.with_folder(original.location.folder)
    content_hash = original.content_hash(threads)
    borrowed = config is not None or bool(quantized.record.notes.get("borrowed_config"))
    check_origin(quantized, original.with_folder(None) if borrowed else original, content_hash)
    original = original.with_folder(quantized.location.folder)
    built = build(quantized, architecture)
    return Pair(
        name=location.name,
        original=build(original, architecture),
        content_hash=content_hash,
        folder=built.folder,
        nbytes=quantized.nbytes,
        network=built.known,
        checkpoint=quantized,
        recipe=quantized.record.recipe if quantized.record else {},
        arithmetic=_arithmetic(built),
    )


def _arithmetic(built: Built) -> str:
    kinds = {
        f"{source.scheme} weights with {source.plan.activations} activations": None
        for name, tensor in built.tensors.items()
        if (source := built.checkpoint.tensors[name]).scheme and tensor.role in ("linear", "conv", "head")
    }
    return "; ".join(kinds)
