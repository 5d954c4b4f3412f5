"""Check that `accurate` is no worse than `plain`, and no larger, on each model of models/.

    python scripts/check_presets.py DATA [--only GLOB...] [--limit N]

It calibrates on the built-in sample and measures on real data, which is of another kind: DATA is as for
validate_models.py. Exits 1 if a model fails.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

from validate_models import DATA, ROOT, task_of

import quantkit
from quantkit.workflows.jobs import read_jobs


def measure(hub_id: str, preset: str, arguments: argparse.Namespace) -> tuple[float, int]:
    """The main error, and the size."""
    with tempfile.TemporaryDirectory() as scratch:
        small = quantkit.quantize(hub_id, Path(scratch, preset), preset=preset, threads=arguments.threads)
        _, file, options = DATA[task_of(small)]
        if arguments.limit:
            options = options | {"limit": arguments.limit}
        report = quantkit.evaluate(small, data=arguments.data / file, threads=arguments.threads, **options)
    return next(iter(report.metrics.values())).value, report.quantized["bytes"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="of hub ids")
    parser.add_argument("--limit", type=int, help="windows or rows to measure on")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", quantkit.QuantkitWarning)
    known = dict.fromkeys(str(run.model) for run in read_jobs(ROOT / "models"))
    chosen = [hub_id for hub_id in known if any(fnmatchcase(hub_id, pattern) for pattern in arguments.only)]
    if not chosen:
        parser.error("--only matches no hub id in models/")
    held = True
    print("| model | `plain` | `accurate` | size over `plain`'s | holds |\n|---|---|---|---|---|")
    for hub_id in chosen:
        (before, plain), (after, accurate) = (measure(hub_id, name, arguments) for name in ("plain", "accurate"))
        holds = after <= before and accurate <= plain
        verdict = "yes" if holds else "NO"
        print(f"| {hub_id} | {before:.2g} | {after:.2g} | {accurate / plain:.4f} | {verdict} |", flush=True)
        held &= holds
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
