"""`quantkit inspect` and `quantkit info`: what a model holds, and what this install can run."""

from __future__ import annotations

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from quantkit.architectures.build import build
from quantkit.backends import availability, get_backend
from quantkit.base.errors import InputError
from quantkit.checkpoint import open_checkpoint
from quantkit.checkpoint.format import FORMAT_VERSION, StoredQTensor, format_version
from quantkit.checkpoint.stored import StoredTensor
from quantkit.execution import available_cores
from quantkit.version import __version__


def inspect(model: str | Path, *, revision: str | None = None, config: str | Path | None = None) -> dict[str, Any]:
    """A model's tensors, schemes and sizes, from its headers. Checksums are not verified."""
    checkpoint = open_checkpoint(model, revision, config)
    record, task, roles = checkpoint.record, None, {}
    try:
        loaded = build(checkpoint)
        task, why = loaded.architecture and loaded.architecture.traits.task, loaded.why_unknown
        roles = {name: tensor.role for name, tensor in loaded.tensors.items()}
    except InputError as error:  # the tensors are worth seeing most when they do not fit their config
        why = str(error)
    return {
        "model": checkpoint.location.name,
        "task": task,
        "not_runnable": checkpoint.foreign_quantization() or why or None,
        "format_version": record
        and format_version(t.description for t in checkpoint.tensors.values() if isinstance(t, StoredQTensor)),
        "bytes": checkpoint.nbytes,
        "weights": checkpoint.weight_count,
        "bits_per_weight": checkpoint.bits_per_weight,
        "recipe": record and record.recipe,
        "source": record and asdict(record.source),
        "notes": record and record.notes,
        "tensors": [_tensor(name, tensor, roles.get(name)) for name, tensor in sorted(checkpoint.tensors.items())],
    }


def _tensor(name: str, tensor: StoredTensor | StoredQTensor, role: str | None) -> dict[str, Any]:
    kind = (
        tensor.description.to_dict() if isinstance(tensor, StoredQTensor) else {"dtype": tensor.dtype, "scheme": None}
    )
    return {
        "name": name,
        "shape": list(tensor.shape),
        "role": role,
        "stored_as": str(tensor.scheme or kind["dtype"]),
        "bytes": tensor.nbytes,
        "bits_per_weight": 8 * tensor.nbytes / max(math.prod(tensor.shape), 1),
        **kind,
    }


def info() -> dict[str, Any]:
    """The version, the thread count, and each backend's kernels or the reason why it is unavailable."""
    backends = {
        name: {"available": reason is None, "reason": reason, "kernels": None if reason else get_backend(name).kernels}
        for name, reason in availability().items()
    }
    default = next(name for name in ("cuda", "native", "reference") if backends[name]["available"])
    return {
        "version": __version__,
        "format_version": FORMAT_VERSION,
        "threads": available_cores(),
        "default_backend": default,
        "backends": backends,
    }
