"""Arrays that wait in the scratch folder, beside the file of the batch that they belong to."""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from quantkit.backends import Backend, Tensor, on_host
from quantkit.graph.interpreter import State


def scratch_file(batch: Path, stage: int, kind: str, layer: str = "") -> Path:
    """The file of a stage's input state, if `kind` is "float" or "quantized", or of other arrays of that stage."""
    return batch.with_name(f"{batch.stem}-{kind}-{stage}") / xxhash.xxh3_64_hexdigest(layer.encode(errors="replace"))


def remove_scratch(batches: Iterable[Path], stage: int, *kinds: str) -> None:
    for folder in (scratch_file(batch, stage, kind).parent for batch in batches for kind in kinds):
        shutil.rmtree(folder, ignore_errors=True)


def save_arrays(ops: Backend, file: Path, tensors: Iterable[Tensor]) -> None:
    """Write their number and then each of them, atomically, as a cluster may run a batch twice."""
    arrays, draft = [on_host(ops, tensor) for tensor in tensors], file.with_name(uuid.uuid4().hex)
    file.parent.mkdir(exist_ok=True)
    with draft.open("wb") as stream:
        for array in (np.array(len(arrays)), *arrays):
            np.save(stream, array)
    draft.replace(file)


def load_arrays(ops: Backend, file: Path) -> State:
    """Nothing, if there is no such file. An imported graph also has values of other types, which stay on the host."""
    if not file.exists():
        return ()
    with file.open("rb") as stream:
        arrays = [np.load(stream) for _ in range(np.load(stream))]
    return tuple(ops.upload(array) if array.dtype in (np.float32, np.int32) else array for array in arrays)
