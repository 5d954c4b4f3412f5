"""Arrays that wait in the scratch folder, beside the file of the batch that they belong to.

On a GPU, writing and reading them would take longer than calibration, so they stay on the card while it has room.
"""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import xxhash

from quantkit.algorithms.calibration.context import CalibrationContext
from quantkit.backends import Backend, Tensor, cuda, on_host
from quantkit.execution import Inline
from quantkit.graph.interpreter import State
from quantkit.quant.arrays import device_of

_GPU_SHARE = 0.4  # of the memory that is free at the start

_on_gpu: ContextVar[tuple[dict[Path, State], float]] = ContextVar("on_gpu")  # the arrays, and the bytes allowed


@contextmanager
def kept_on_gpu(context: CalibrationContext) -> Iterator[None]:
    """Let arrays stay on the GPU, unless a cluster's workers need the files."""
    keeps = context.backend.device == "cuda" and isinstance(context.executor, Inline)
    token = _on_gpu.set(({}, _GPU_SHARE * cuda.free_memory() if keeps else 0))
    try:
        yield
    finally:
        _on_gpu.reset(token)


def scratch_file(batch: Path, stage: int, kind: str, layer: str = "") -> Path:
    """The file of a stage's input state, if `kind` is "float" or "quantized", or of other arrays of that stage."""
    return batch.with_name(f"{batch.stem}-{kind}-{stage}") / xxhash.xxh3_64_hexdigest(layer.encode(errors="replace"))


def remove_scratch(batches: Iterable[Path], stage: int, *kinds: str) -> None:
    folders = {scratch_file(batch, stage, kind).parent for batch in batches for kind in kinds}
    kept = _on_gpu.get(({}, 0))[0]
    for file in [file for file in kept if file.parent in folders]:
        del kept[file]
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def save_arrays(ops: Backend, file: Path, tensors: Iterable[Tensor]) -> None:
    """Write their number and then each of them, atomically, as a cluster may run a batch twice."""
    tensors, (kept, room) = tuple(tensors), _on_gpu.get(({}, 0))
    kept.pop(file, None)
    floats = room and all(device_of(each) == "cuda" and each.dtype == np.float32 for each in tensors)
    if floats and sum(each.nbytes for held in (tensors, *kept.values()) for each in held) <= room:
        kept[file] = tuple(each.copy() for each in tensors)
        return
    arrays, draft = [on_host(ops, tensor) for tensor in tensors], file.with_name(uuid.uuid4().hex)
    file.parent.mkdir(exist_ok=True)
    with draft.open("wb") as stream:
        for array in (np.array(len(arrays)), *arrays):
            np.save(stream, array)
    draft.replace(file)


def load_arrays(ops: Backend, file: Path) -> State:
    """Nothing, if there is no such file. An imported graph also has values of other types, which stay on the host."""
    if file in (kept := _on_gpu.get(({}, 0))[0]):
        return tuple(each.copy() for each in kept[file])
    if not file.exists():
        return ()
    with file.open("rb") as stream:
        arrays = [np.load(stream) for _ in range(np.load(stream))]
    return tuple(ops.upload(array) if array.dtype in (np.float32, np.int32) else array for array in arrays)
