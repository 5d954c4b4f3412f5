"""The native CPU backend, on C++ kernels. This package imports even if they were not built, to report why."""

from __future__ import annotations

import functools
import importlib
import os
from pathlib import Path

from quantkit.backends.protocol import Backend
from quantkit.base.errors import InputError, brief
from quantkit.quant.quantization import BlockQuantizer

_EXTENSION = "quantkit._native"


def unavailable() -> str | None:
    try:
        importlib.import_module(_EXTENSION)
    except ModuleNotFoundError:
        note = Path(__file__).with_name("not_built.txt")
        if note.exists():
            return f"{note.read_text()} when quantkit was installed; mend that and install it again"
        return 'the kernels are not built; in the quantkit checkout, run: pip install -e "."'
    except ImportError as error:
        return f"the compiled kernels do not load ({error})"
    return None


def kernel_sets() -> list[str]:
    """The names of the kernel sets that this CPU can run, slowest first."""
    return [] if unavailable() else importlib.import_module(_EXTENSION).kernel_sets()


def free_idle_buffers() -> None:
    """Return to the system the memory that the kernels keep for their next results."""
    if not unavailable():
        importlib.import_module(_EXTENSION).free_idle_buffers()


def _choose(kernels: str | None) -> str:
    """The kernel set given, the one that QUANTKIT_ISA names, or the fastest."""
    if reason := unavailable():
        raise InputError(f"The native backend cannot run: {reason}.")
    runnable = kernel_sets()
    chosen = kernels or os.environ.get("QUANTKIT_ISA", "").strip().lower() or runnable[-1]
    if chosen not in runnable:
        source = "The kernel set" if kernels else "QUANTKIT_ISA"
        raise InputError(f"{source} is {brief(chosen)}, but this CPU runs only these: {', '.join(runnable)}.")
    return chosen


def create(threads: int, kernels: str | None = None) -> Backend:
    """The shared backend for these settings."""
    return _shared(threads, _choose(kernels))


def block_quantizer(kernels: str | None = None) -> BlockQuantizer | None:
    """The native `BlockQuantizer`, or None if the kernels are not built. It gives the same bytes as the NumPy one."""
    if unavailable():
        return None
    from quantkit.backends.native.quantization import NativeBlockQuantizer

    return NativeBlockQuantizer(_choose(kernels))


@functools.cache
def _shared(threads: int, kernels: str) -> Backend:
    from quantkit.backends.native.backend import NativeBackend

    return NativeBackend(threads, kernels)
