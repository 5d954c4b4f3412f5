"""A disk cache of the float model's outputs. For a language model it holds hidden states, not logits."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from quantkit.backends import Backend, Tensor, on_backend, on_host
from quantkit.base.errors import InputError
from quantkit.base.paths import cache_folder
from quantkit.base.units import parse_size
from quantkit.data import Inputs
from quantkit.evaluation.runners import Runner

_DEFAULT_SIZE = "2GB"
_SUFFIX = ".qkfloat"
_DIGEST_BYTES = 16
_COMPUTING_PACKAGES = ("architectures", "nn", "graph", "backends", "checkpoint", "quant", "execution")
_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".txt", ".tsv")


def _capacity() -> int:
    size = os.environ.get("QUANTKIT_CACHE_SIZE") or _DEFAULT_SIZE
    try:
        return 0 if size == "0" else parse_size(size)
    except InputError as error:
        raise InputError(f"QUANTKIT_CACHE_SIZE: {error}") from None


@functools.cache
def code_digest(*packages: str) -> str:
    """A hash of these packages' source (by default, all) and the native kernels, which invalidates cached results."""
    root = Path(__file__).parents[1]
    found = (path for package in packages or [""] for path in (root / package).rglob("*"))
    files = sorted(path for path in found if path.suffix in _SOURCE_SUFFIXES)
    extension = getattr(importlib.util.find_spec("quantkit._native"), "origin", None)
    digest = xxhash.xxh3_128(np.__version__.encode())
    for path in [*files, *map(Path, filter(None, [extension]))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


@dataclass
class FloatCache:
    """An LRU cache with one checksummed file per entry, written atomically. Any fault is a miss, never an error."""

    folder: Path = field(default_factory=cache_folder)
    capacity: int = field(default_factory=_capacity)
    _written: int = 0
    _free: int = 0

    def get(self, key: str) -> np.ndarray | None:
        path = self.folder / (key + _SUFFIX)
        try:
            raw = path.read_bytes()
        except OSError:
            return None
        if _checksum(key, raw[_DIGEST_BYTES:]) != raw[:_DIGEST_BYTES]:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return np.asarray(np.load(io.BytesIO(raw[_DIGEST_BYTES:]), allow_pickle=False))

    def put(self, key: str, array: np.ndarray) -> None:
        body = io.BytesIO()
        np.save(body, array, allow_pickle=False)
        size = body.tell() + _DIGEST_BYTES
        # Past the capacity, a run would evict its own first entries, and the next run would miss on all of them.
        if self._written + size > self.capacity:
            return
        partial = self.folder / f"{uuid.uuid4().hex}.partial{_SUFFIX}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if size > self._free:
                self._evict(size)
            partial.write_bytes(_checksum(key, body.getvalue()) + body.getvalue())
            partial.replace(self.folder / (key + _SUFFIX))
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()
        self._written += size
        self._free -= size

    def _evict(self, size: int) -> None:
        """Evict the least recently used entries. Other processes write too, so this repeats every 1/16 of capacity."""
        entries = []
        for path in self.folder.glob("*" + _SUFFIX):
            with contextlib.suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        self._free = max(size, self.capacity // 16)
        excess = sum(length for _, length, _ in entries) + self._free - self.capacity
        for _, length, path in sorted(entries):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= length


def _checksum(key: str, body: bytes) -> bytes:
    return xxhash.xxh3_128_digest(body, seed=xxhash.xxh3_64_intdigest(key.encode()))


@dataclass(eq=False)
class CachedRunner(Runner):
    """A runner that reads its outputs from the cache if it can. `model` is a hash of the model's weights and config."""

    runner: Runner
    model: str
    cache: FloatCache = field(default_factory=FloatCache)
    parts: int = 0  # the length of each output where it is a tuple, as `Traits.outputs` has it

    def outputs(self, ops: Backend, batches: Sequence[Inputs], advance: Callable[[float], None]) -> list[Tensor]:
        keys = [self._key(ops, inputs) for inputs in batches]
        outputs = [self._get(ops, key) for key in keys]
        missing = [index for index, output in enumerate(outputs) if output is None]
        computed = self.runner.outputs(ops, [batches[index] for index in missing], advance) if missing else []
        for index, output in zip(missing, computed, strict=True):
            for part, value in enumerate(output if self.parts else [output]):
                self.cache.put(f"{keys[index]}-{part}", on_host(ops, value))
            outputs[index] = output
        return outputs

    def _get(self, ops: Backend, key: str) -> Tensor | None:
        kept = [self.cache.get(f"{key}-{part}") for part in range(self.parts or 1)]
        if any(array is None for array in kept):
            return None
        return tuple(on_backend(ops, array) for array in kept) if self.parts else ops.upload(np.asarray(kept[0]))

    def logits(self, ops: Backend, hidden: Tensor) -> Tensor:
        return self.runner.logits(ops, hidden)

    def generate(self, ops: Backend, inputs: Inputs) -> list[np.ndarray]:
        return self.runner.generate(ops, inputs)

    def release(self) -> None:
        self.runner.release()

    def _key(self, ops: Backend, inputs: Inputs) -> str:
        digest = xxhash.xxh3_128(f"{self.model} {code_digest(*_COMPUTING_PACKAGES)} {ops.name} {ops.kernels}".encode())
        for name, array in sorted(inputs.items()):
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(array.tobytes())
        return digest.hexdigest()
