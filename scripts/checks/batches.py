"""`quantkit batch`, killed at moments that it does not choose."""

from __future__ import annotations

import json
import random
import shutil
import signal
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from checks.faults import MOMENTS
from checks.harness import Finding, run, seeded_llama, signalled
from support.files import contents

_JOBS = ("a", "b")


def _outputs(folder: Path) -> list[object]:
    """Each job's model and report, as they are."""
    places = [folder / job for job in _JOBS]
    return [
        *(contents(place / "model") for place in places),
        *((place / "report.json").read_bytes() for place in places),
    ]


def batch_kills(work: Path) -> Iterator[Finding]:
    seeded_llama(work / "model", 256, 4)
    output, saved = work / "out", work / "saved"
    command = ["batch", work, "-o", output, "--no-cache", "--json"]

    def write_jobs(block_size: int) -> None:
        for job in _JOBS:
            recipe = f"recipe = {{ block_size = {block_size} }}"
            (work / f"{job}.toml").write_text(f'model = "model"\nwindow = 64\nlimit = 4\n{recipe}\n', encoding="utf-8")

    write_jobs(32)
    run(*command)
    old = _outputs(shutil.copytree(output, saved))
    idle = run(*command).seconds
    write_jobs(64)
    seconds = run(*command).seconds
    new, moments, seen = _outputs(output), random.Random(0), Counter[str]()
    for _ in range(MOMENTS):
        shutil.rmtree(output)
        shutil.copytree(saved, output)
        signalled(command, moments.uniform(0.7 * idle, seconds), signal.SIGKILL)
        found = _outputs(output)
        whole = all(now in before_or_after for now, *before_or_after in zip(found, old, new, strict=True))
        seen["damaged" if not whole else "before" if found == old else "after" if found == new else "midway"] += 1
        seen["reused"] += sum(job["reused"] for job in json.loads(run(*command).out)["jobs"])
        seen["resumed"] += _outputs(output) == new and not any(output.glob("*/.*"))
    yield Finding(
        f"batch, killed {MOMENTS} times: each model and report is the old or the new, and a rerun clears up",
        ", ".join(f"{seen[kind]} {kind}" for kind in ("before", "midway", "after", "damaged", "resumed"))
        + f"; {seen['reused']} finished jobs were not run again",
        not seen["damaged"] and seen["resumed"] == MOMENTS,
    )
