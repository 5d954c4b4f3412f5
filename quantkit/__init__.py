"""Quantize safetensors models to int8, run them, and measure what it cost.

Names load when they are first used, so that the command line starts fast.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from quantkit.base.errors import InputError, QuantkitError, QuantkitWarning
from quantkit.version import __version__

if TYPE_CHECKING:
    from quantkit import nn
    from quantkit.architectures.model import Model
    from quantkit.evaluation.result import Report
    from quantkit.quant import QTensor, Scheme
    from quantkit.workflows.bench import bench
    from quantkit.workflows.evaluate import evaluate
    from quantkit.workflows.export import export_model
    from quantkit.workflows.inspect import info, inspect
    from quantkit.workflows.load import load
    from quantkit.workflows.quantize import quantize
    from quantkit.workflows.run import run

_HOMES = {
    "Model": "architectures.model",
    "QTensor": "quant",
    "Report": "evaluation.result",
    "Scheme": "quant",
    "bench": "workflows.bench",
    "evaluate": "workflows.evaluate",
    "export_model": "workflows.export",
    "info": "workflows.inspect",
    "inspect": "workflows.inspect",
    "load": "workflows.load",
    "quantize": "workflows.quantize",
    "run": "workflows.run",
}

__all__ = [
    "InputError",
    "Model",
    "QTensor",
    "QuantkitError",
    "QuantkitWarning",
    "Report",
    "Scheme",
    "__version__",
    "bench",
    "evaluate",
    "export_model",
    "info",
    "inspect",
    "load",
    "nn",
    "quantize",
    "run",
]


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module("quantkit.nn")
    if name in _HOMES:
        return getattr(importlib.import_module(f"quantkit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'quantkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
