"""`plain` beside float on each model in models/, as `quantkit bench` times them."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Setup, Table, times
from quantkit.workflows.bench import bench

JOBS = Path(__file__).parents[2] / "models"


def tables(setup: Setup) -> Iterator[Table]:
    table = Table(("model", "`plain` to float"))
    for job in sorted(JOBS.glob("*.toml"), key=lambda path: path.name.lower()):
        model = tomllib.loads(job.read_text(encoding="utf-8"))["model"]
        timed = bench(
            model,
            backend="native",
            threads=setup.threads,
            batch_size=1,
            tokens=128,
            new_tokens=16,
            repeats=setup.repeats,
        )
        table.rows.append((job.stem, ", ".join(times(result["speedup"]) for result in timed["results"])))
    yield table
