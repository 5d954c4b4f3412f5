"""Arrays on the device. All are allocated here, so that running out of memory is always a clear error."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from quantkit.backends.protocol import Tensor
from quantkit.base.errors import InputError
from quantkit.base.units import format_size

_BUSY_SECONDS = 0.01  # longer than a step of decoding, for which waking from sleep would be too slow
_QUEUED_BYTES = 2**16  # CUDA queues copies up to this size, and waits for its stream before a larger one
_STAGED_BYTES = 2**24

_marks: deque[Any] = deque(maxlen=2)


class Indices(cupy.ndarray):
    """Uploaded integers. They keep their values on the host too, so that checking them never waits for the GPU."""

    host: np.ndarray | None = None


class Deferred(cupy.ndarray):
    """A result in a recorded step whose kernel is not yet queued, since its reader may do that work itself."""

    pending: Callable[[Tensor], None] | None = None


def materialize(x: Tensor) -> Tensor:
    """Launch a `Deferred` tensor's kernel if it is still pending, and return the tensor."""
    if isinstance(x, Deferred) and x.pending:
        compute, x.pending = x.pending, None
        compute(x)
    return x


def out_of_memory(wanted: int | None = None) -> InputError:
    free, total = cupy.cuda.runtime.memGetInfo()
    need = "" if wanted is None else f"{format_size(wanted)} more is needed, and "
    return InputError(
        f"The GPU is out of memory: {need}{format_size(free)} of {format_size(total)} is free. "
        "Use a smaller batch or window, or --backend native."
    )


def empty(shape: tuple[int, ...], dtype: Any = np.float32, kind: Any = cupy.ndarray) -> Tensor:
    try:
        return kind(shape, dtype)
    except cupy.cuda.memory.OutOfMemoryError:
        cupy.get_default_memory_pool().free_all_blocks()  # a recorded step's own pool cannot do this for itself
    try:
        return kind(shape, dtype)
    except cupy.cuda.memory.OutOfMemoryError:
        raise out_of_memory(math.prod(shape) * np.dtype(dtype).itemsize) from None


def zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> Tensor:
    x = empty(shape, dtype)
    x.data.memset_async(0, x.nbytes)
    return x


def wait(event: Any = None) -> None:
    """Wait for an event, or for all queued work, by polling. CUDA's own waits cannot be interrupted."""
    work, start = event or cupy.cuda.get_current_stream(), time.perf_counter()
    while not work.done:
        if time.perf_counter() - start > _BUSY_SECONDS:
            time.sleep(_BUSY_SECONDS / 50)


def throttle() -> None:
    """Wait for what was queued before the last call. A process cannot exit until its queue is empty."""
    _marks.append(cupy.cuda.get_current_stream().record(cupy.cuda.Event(disable_timing=True)))
    if len(_marks) > 1:
        wait(_marks[0])


def on_host(x: Tensor) -> np.ndarray:
    x, array = contiguous(x, x.dtype), np.empty(x.shape, x.dtype)
    wait()
    if array.size:
        x.data.copy_to_host(array.ctypes.data, array.nbytes)
    return array


def fill(x: Tensor, array: np.ndarray) -> Tensor:
    if array.nbytes > _QUEUED_BYTES:
        wait()
    array = np.asarray(array, x.dtype, "C")
    if array.nbytes > _STAGED_BYTES:
        _copy_through_pinned_memory(x, array.reshape(-1).view(np.uint8))
    elif array.size:
        x.data.copy_from_host_async(array.ctypes.data, array.nbytes)  # it returns once the array has been read
    if isinstance(x, Indices):
        x.host = array.copy()
    return x


def _copy_through_pinned_memory(x: Tensor, data: np.ndarray) -> None:
    """CUDA's own staging serves one thread at a time. Here each thread reads its own part of a mapped file."""
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(_STAGED_BYTES), np.uint8, _STAGED_BYTES)
    for start in range(0, len(data), _STAGED_BYTES):
        part = data[start : start + _STAGED_BYTES]
        pinned[: len(part)] = part
        (x.data + start).copy_from_host_async(pinned.ctypes.data, len(part))
        cupy.cuda.get_current_stream().synchronize()


def on_device(array: np.ndarray | None, dtype: Any = np.float32) -> Tensor:
    return None if array is None else fill(empty(array.shape, dtype), array)


def contiguous(x: Tensor, dtype: Any = np.float32) -> Tensor:
    """The tensor as kernels take it: contiguous, aligned and of `dtype`. It is copied only if needed."""
    if materialize(x) is None or (x.dtype == dtype and x.flags.c_contiguous and x.data.ptr % 16 == 0):
        return x
    copy = empty(x.shape, dtype)
    copy[...] = x
    return copy
