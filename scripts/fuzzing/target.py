"""What the fuzzer takes: sound files to start from, and a parser that may raise InputError, and nothing else."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random

from fuzzing import mutations


@dataclass(frozen=True)
class Target:
    seeds: dict[Path, bytes]  # A case is written over one of these files.
    run: Callable[[Path], object]
    mutation: mutations.Mutation | None = None

    def mutate(self, path: Path, data: bytes, random: Random) -> bytes:
        usual = mutations.of_json if path.suffix == ".json" else mutations.of_lines
        return (self.mutation or usual)(data, random)


def existing(*paths: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in paths}


def written(folder: Path, files: dict[str, str]) -> dict[Path, bytes]:
    return {folder / name: text.encode() for name, text in files.items()}
