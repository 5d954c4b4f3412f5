"""`--cluster`: whose workers may share a command's work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from quantkit.backends import Backend, get_backend
from quantkit.base import progress
from quantkit.base.words import counted
from quantkit.execution import Executor
from quantkit.execution.cluster import connect
from quantkit.version import __version__


def arithmetic_identity(backend: str) -> dict[str, str]:
    """What decides the last bits of a result."""
    ops = get_backend(backend, 1)
    return {
        "quantkit version": __version__,
        "NumPy version": np.__version__,
        "backend": ops.name,
        "kernel set": ops.kernels,
    }


@contextmanager
def spread(
    cluster: str | None, backend: str | Backend = "auto", threads: int | None = None
) -> Iterator[tuple[Executor | None, int | None]]:
    """The cluster's executor, and the threads that a unit may use there. With no cluster, None and `threads`."""
    if cluster is None:
        yield None, threads
        return
    with connect(cluster, partial(arithmetic_identity, backend if isinstance(backend, str) else backend.name)) as found:
        progress.note(f"Spreading the work over {counted(found.size, 'worker')}.")
        yield found, found.threads if threads is None else threads
