"""Interleaved timing, and the tables that it fills."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

_SHORT_CALL = 0.05  # seconds

Key = TypeVar("Key")
Trial = Callable[[], float]
"""Does the work once, and gives the seconds that count."""


@dataclass(frozen=True)
class Roofline:
    """The peak rates of the benchmark's threads together, per second."""

    int8_operations: float
    float_operations: float
    bytes_read: float


@dataclass(frozen=True)
class Setup:
    work: Path  # kept between runs: the peers' builds and every converted model
    threads: int
    repeats: int
    roofline: Roofline
    isa: str | None  # where both sides are held to an instruction set
    model: str  # the language model
    text: Path | None
    llama_cpp: Path | None  # programs that are already built


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: list[Sequence[str]] = field(default_factory=list)

    def markdown(self) -> str:
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def parser_with_data(description: str) -> argparse.ArgumentParser:
    """For a script that takes a work folder, and texts and images to calibrate and to test on."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the models that it makes")
    for kind in ("texts", "images"):
        parser.add_argument(f"--{kind}", nargs=2, metavar=("CALIBRATION", "TEST"), required=True)
    return parser


def timed(work: Callable[[], object]) -> Trial:
    def trial() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return trial


def settled(call: Callable[[], object]) -> Trial:
    """A trial that first lets the last engine's threads stop spinning. A short call is timed again, once warm."""

    def trial() -> float:
        time.sleep(0.02)
        seconds = timed(call)()
        return timed(call)() if seconds < _SHORT_CALL else seconds

    return trial


def interleave(trials: Mapping[Key, Trial], repeats: int, warm_up: bool = True) -> dict[Key, float]:
    """Each trial's median seconds. The trials are interleaved, so that clock drift affects all alike."""
    rounds = [{key: trial() for key, trial in trials.items()} for _ in range(warm_up + repeats)]
    return {key: statistics.median(seconds[key] for seconds in rounds[warm_up:]) for key in trials}


def run(*command: object, env: Mapping[str, str] | None = None) -> str:
    """A program's standard output. Its failure ends the benchmark."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", env=env)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """Make a file or folder once, and keep it between runs. It gets its name only when it is complete."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"partial-{path.name}")
        make(partial)
        partial.replace(path)
    return path


def measured(cells: Iterable[tuple[str, Callable[[], Any]]], work: Path, only: Sequence[str]) -> dict[str, Any]:
    """Each cell's result by its key. One that WORK lacks is measured and kept there, if it fits a glob of `only`."""
    results = {}
    for key, measure in cells:
        saved = work / "results" / f"{key}.json"
        if not saved.exists() and any(fnmatchcase(key, pattern) for pattern in only):
            text = json.dumps(measure())
            saved.parent.mkdir(parents=True, exist_ok=True)
            saved.write_text(text, encoding="utf-8")
            print(key, text, flush=True)
        if saved.exists():
            results[key] = json.loads(saved.read_text(encoding="utf-8"))
    return results


def table_parser(description: str) -> argparse.ArgumentParser:
    """For a script that fills tables of the docs."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="the keys of what to measure")
    parser.add_argument("--threads", type=int, default=2)
    return parser


def write_table(page: Path, name: str, table: Table) -> None:
    """Replace the table that follows a page's comment `name: written by scripts/THIS_SCRIPT`."""
    mark = f"<!-- {name}: written by scripts/{Path(sys.argv[0]).name} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(mark)
    page.write_text(f"{before}{mark}\n\n{table.markdown()}\n\n{rest[rest.index('<!-- end -->') :]}", encoding="utf-8")


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x"
